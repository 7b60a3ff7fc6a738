"""Absorbed attention of each query [T, N, ·] over its own list of cache slots [T, S].

One pass moves the slots that exist to the front of each list and counts them. Each query is then a decode of that many
keys: an empty slot costs nothing more, and split-KV spreads a few queries over the card.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils import checks
from ep_moe.kernels.attention.limits import MAX_KEYS, check_scale
from ep_moe.kernels.attention.mla.decode import attend_pages
from ep_moe.kernels.attention.mla.operands import check_queries, check_work, checked_caches
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import launch, use_kernel

_CHUNK = tl.constexpr(1024)


def sparse_mla(
    q_latent: Tensor,
    q_rope: Tensor | None,
    latent_cache: Tensor,
    rope_cache: Tensor | None,
    slots: Tensor,
    scale: float,
    *,
    latent_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the softmax-weighted latents [T, N, r] and the fp32 log-sum-exp [T, N] of the scores. No backward.

    Caches are [blocks, block_size, 1, ·] or [capacity, ·]. A slot is `block · block_size + row`, or the row of a
    compact cache. One that is negative or past the cache's end is ignored. A query without keys gives 0 and -inf.
    """
    checks.check_shape("q_latent", q_latent, "tokens", "heads", "rank")
    check_queries(q_latent, q_rope)
    check_scale(scale)
    if q_rope is not None and q_rope.shape[-1] == 0:
        q_rope = None
    latent, rope, scales = checked_caches(q_latent, q_rope, latent_cache, rope_cache, latent_scales)
    tokens, capacity = q_latent.shape[0], latent.shape[0] * latent.shape[1]
    checks.check_range("the number of slots in latent_cache", capacity, 1, 2**31 - 1, "slots are int32")
    checks.check_shape("slots", slots, tokens, "selected")
    checks.check_dtype("slots", slots, checks.INDEX_DTYPES)
    checks.check_range("the width of slots", slots.shape[1], 0, MAX_KEYS)
    checks.check_operands(q_latent=q_latent, slots=slots)
    check_work(*slots.shape)
    if latent_cache.ndim == 2:  # as blocks of one row, so that no kernel depends on the capacity
        latent = latent_cache[:, None]
        rope, scales = (None if part is None else part[0][:, None] for part in (rope, scales))
    packed, counts = slots.new_empty(slots.shape, dtype=torch.int32), slots.new_empty(tokens, dtype=torch.int32)
    pack_slots(packed, counts, slots.contiguous(), capacity)
    return attend_pages(q_latent, q_rope, latent, rope, scales, packed, counts, True, q_latent.shape[1], float(scale))


@writes_into("packed", "counts")
def pack_slots(packed: Tensor, counts: Tensor, slots: Tensor, capacity: int) -> None:
    """The slots keep their order. What follows a row's count is unspecified."""
    if use_kernel(slots):
        launch(_pack_kernel, len(slots), slots, packed, counts, slots, slots.shape[1], capacity)
    else:
        missing = (slots < 0) | (slots >= capacity)
        packed.copy_(slots.gather(1, missing.argsort(dim=1, stable=True)))
        counts.copy_((~missing).sum(1))


@triton.jit(do_not_specialize=["width", "capacity"], do_not_specialize_on_alignment=["slots"])
def _pack_kernel(packed, counts, slots, width, capacity):
    row, count = tl.program_id(0).to(tl.int64) * width, 0
    for start in range(0, width, _CHUNK):
        column = start + tl.arange(0, _CHUNK)
        slot = tl.load(slots + row + column, column < width, other=-1)
        exists = (slot >= 0) & (slot < capacity)
        tl.store(packed + row + count + tl.cumsum(exists.to(tl.int32), 0) - 1, slot, exists)
        count += tl.sum(exists.to(tl.int32))
    tl.store(counts + tl.program_id(0), count)
