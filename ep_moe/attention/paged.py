"""Attention of a step's queries q [T, N, dn + dr] over the cache, which already holds the step's own tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_moe._utils.tensors import widen
from ep_moe.attention.cache import LatentCache
from ep_moe.attention.metadata import DecodeMetadata, PrefillMetadata
from ep_moe.kernels import merge_attention, mla_decode
from ep_moe.kernels.attention.mla.prefill import mla_prefill


def attend_decodes(
    q: Tensor, slots: Tensor, cache: LatentCache, decode: DecodeMetadata, absorbed: tuple[Tensor, Tensor], scale: float
) -> Tensor:
    """In absorbed form: the few queries move into the latents' space, and the many keys stay as they are."""
    w_uk_t, w_uv = absorbed
    if decode._token_of_place is not None:
        q = q[decode._token_of_place.flatten()]
    q_nope, q_rope = q.tensor_split([w_uk_t.shape[1]], 2)
    q_latent = torch.bmm(q_nope.transpose(0, 1), w_uk_t).transpose(0, 1)
    by_request = len(decode.seq_lens), len(q) // len(decode.seq_lens)
    latents, _ = mla_decode(
        q_latent.unflatten(0, by_request), q_rope.unflatten(0, by_request), cache.latent, cache.rope,
        decode.block_table, decode.seq_lens, scale, latent_scales=cache.scales,
    )  # fmt: skip
    out = torch.bmm(latents.flatten(0, 1).transpose(0, 1), w_uv).transpose(0, 1)
    if decode._place_of_token is None:
        return out
    return out[decode._place_of_token].masked_fill_(slots[:, None, None] < 0, 0)


def attend_prefills(
    q: Tensor,
    slots: Tensor,
    cache: LatentCache,
    prefill: PrefillMetadata,
    expand: Callable[[Tensor], Tensor],
    scale: float,
) -> Tensor:
    """In expanded form, which takes a third of the arithmetic for each pair of query and key."""

    def attend(key_slots: Tensor, key_starts: Tensor | None) -> tuple[Tensor, Tensor]:
        latents, k_rope = cache._read(key_slots)
        return mla_prefill(q, expand(latents), k_rope, prefill.query_start_loc, key_starts, float(scale))

    # New tokens too are read back from the cache, so that an FP8 cache rounds alike however a prompt is cut.
    out, lse = attend(slots, None)
    if (context := prefill.chunked_context) is not None:
        if len(context.seq_tot) > 1:
            out = widen(out)  # rounding after every chunk would add up
        for chunk_slots, key_starts in zip(context._slots.split(context.seq_tot), context.cu_seq_lens, strict=True):
            out, lse = merge_attention(out, lse, *attend(chunk_slots, key_starts))
    return out.to(q.dtype)
