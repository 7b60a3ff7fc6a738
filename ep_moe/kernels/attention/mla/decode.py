"""Absorbed attention of a few queries for each request over a paged KV cache of latents.

All heads and query tokens of a request read the same keys, so they are the rows of one matrix product, and a latent
that is loaded once serves as both key and value.
"""

from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.tensors import widen
from ep_moe.kernels.attention.limits import check_scale
from ep_moe.kernels.attention.mla import decode_portable
from ep_moe.kernels.attention.mla.operands import Pages, check_fp8_cache, check_queries, checked_pages
from ep_moe.kernels.common.ops import contiguous, custom_op
from ep_moe.kernels.common.runtime import suits_hopper_kernels, use_kernel


def mla_decode(
    q_latent: Tensor,
    q_rope: Tensor | None,
    latent_cache: Tensor,
    rope_cache: Tensor | None,
    block_table: Tensor | None,
    seq_lens: Tensor,
    scale: float,
    *,
    latent_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the softmax-weighted latents, shaped as `q_latent`, and the fp32 log-sum-exp of the scores. No backward.

    Queries are [B, N, ·], or [B, Q, N, ·], where token i sees `seq_len - Q + i + 1` keys. Caches are
    [blocks, block_size, 1, ·], or [capacity, ·] with no `block_table`. A query without keys gives 0 and -inf.
    A length or block id that is out of range gives NaN for that request on a GPU, and raises on the CPU.
    """
    check_queries(q_latent, q_rope)
    check_scale(scale)
    if q_rope is not None and q_rope.shape[-1] == 0:
        q_rope = None
    pages = checked_pages(q_latent, q_rope, latent_cache, rope_cache, latent_scales, block_table, seq_lens)
    rope_rows = None if q_rope is None else q_rope.flatten(1, -2)
    out, lse = attend_pages(q_latent.flatten(1, -2), rope_rows, *pages, q_latent.shape[-2], float(scale))
    return out.view(q_latent.shape), lse.view(q_latent.shape[:-1])


def _empty_results(q_latent: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(q_latent.dtype, torch.float32)
    return q_latent.new_empty(q_latent.shape), q_latent.new_empty(q_latent.shape[:-1], dtype=wide)


@custom_op("mla_decode", _empty_results)
def attend_pages(
    q_latent: Tensor,
    q_rope: Tensor | None,
    latent: Tensor,
    rope: Tensor | None,
    scales: Tensor | None,
    table: Tensor | None,
    seq_lens: Tensor,
    by_slot: bool,
    heads: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Queries are [B, rows, ·], with the heads of each token together."""
    out, lse = _empty_results(q_latent)
    if scales is not None:
        check_fp8_cache(latent.device)
    if out.numel():
        table = contiguous(table)
        pages = Pages(latent, rope, scales, table, seq_lens.contiguous(), by_slot)
        if not (use_kernel(q_latent) and use_kernel(latent)):
            attend = _attend_reference
        elif _suits_hopper(q_latent, q_rope, pages):
            from ep_moe.kernels.attention.mla import decode_hopper

            attend = decode_hopper.attend
        else:
            attend = decode_portable.attend
        attend(out, lse, q_latent, q_rope, pages, heads, scale)
    return out, lse


def _suits_hopper(q_latent: Tensor, q_rope: Tensor | None, pages: Pages) -> bool:
    widths = q_latent.shape[2] == 512 and (q_rope is None or q_rope.shape[2] == 64)
    # With few rows and small 16-bit blocks, the portable kernel keeps more loads in flight.
    faster = pages.loads_by_tma or pages.by_slot or pages.scales is not None or q_latent.shape[1] > 16
    return widths and faster and suits_hopper_kernels(q_latent, q_rope, pages.latent, pages.rope)


def _attend_reference(
    out: Tensor, lse: Tensor, q_latent: Tensor, q_rope: Tensor | None, pages: Pages, heads: int, scale: float
) -> None:
    blocks, block_size, _ = pages.latent.shape
    tokens_after = torch.arange(out.shape[1] - 1, -1, -1, device=out.device)[:, None] // heads
    for request, length in enumerate(pages.seq_lens.tolist()):
        if not 0 <= length <= pages.capacity:
            raise ValueError(f"seq_lens[{request}] is {length}, expected 0 to {pages.capacity}, the most that fit")
        key = torch.arange(length, device=out.device)
        if pages.table is None:
            block, offset = key * 0, key
        elif pages.by_slot:
            block, offset = pages.table[request, key] // block_size, pages.table[request, key] % block_size
        else:
            block, offset = pages.table[request, key // block_size], key % block_size
        if len(wrong := block[(block < 0) | (block >= blocks)]):
            raise ValueError(f"block_table[{request}] holds {int(wrong[0])}, expected 0 to {blocks - 1}")
        slot = block, offset
        latents = widen(pages.latent[slot])
        if pages.scales is not None:
            latents = (latents * pages.scales[slot][:, None]).to(lse.dtype)
        with torch.autocast("cpu", enabled=False):
            scores = widen(q_latent[request]) @ latents.T
            if q_rope is not None and pages.rope is not None:
                scores += widen(q_rope[request]) @ widen(pages.rope[slot]).T
            visible = key < length - tokens_after
            scores = (scores * scale).where(visible, -torch.inf)
            lse[request] = scores.logsumexp(1)
            out[request] = scores.softmax(1).where(visible, 0.0) @ latents
