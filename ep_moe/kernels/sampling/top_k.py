"""Top-k: find the k-th best token while reading about k chunks.

k chunks that reach a floor hold at least k tokens above it, and usually few more. Those are shortlisted and sorted.
If they are too many, the range of keys is halved until the part around the k-th fits.
"""

import triton
import triton.language as tl

from ep_moe.kernels.sampling.candidate_chunks import count_from, list_candidates, shortlist_between
from ep_moe.kernels.sampling.tokens import INF, LAST_ID, NO_KEY, key_of, lowest_key

_SORT_BLOCK = tl.constexpr(64)


@triton.jit
def _middle(low, high):
    return (low & high) + ((low ^ high) >> 1)  # low + high may overflow


@triton.jit
def _floor_from_maxima(maxima, k, high, PLAN: tl.constexpr):
    """A floor that k chunks or slightly more are sure to reach, or the lowest one if there are not so many."""
    sure = key_of(maxima, tl.arange(0, PLAN.chunks) * PLAN.width + PLAN.width - 1)
    low = lowest_key(PLAN)
    count = tl.sum((sure >= low).to(tl.int32))
    if count >= k:
        low = key_of(tl.min(tl.where(sure >= low, maxima, INF)), LAST_ID)
    while count > k + k // 8:
        middle = _middle(low, high)
        found = tl.sum((sure >= middle).to(tl.int32))
        if found >= k:
            low, count = middle, found
        else:
            high = middle
    return low


@triton.jit
def _sort(keys, ranked, count):
    """Best first. A key's place is the number of keys above it."""
    lane = tl.arange(0, _SORT_BLOCK)
    for start in range(0, count, _SORT_BLOCK):
        own = tl.load(keys + start + lane, start + lane < count, other=NO_KEY)
        above = tl.zeros((_SORT_BLOCK, _SORT_BLOCK), tl.int32)
        for other_start in range(0, count, _SORT_BLOCK):
            others = tl.load(keys + other_start + lane, other_start + lane < count, other=NO_KEY)
            above += (others[:, None] > own[None, :]).to(tl.int32)
        tl.store(ranked + tl.sum(above, 0), own, start + lane < count)
    tl.debug_barrier()


@triton.jit
def select(row, scratch, maxima, k, PLAN: tl.constexpr):
    """Return `(ranked, skipped, k)`: ranked[i] is the key of rank skipped + i, up to rank k - 1.

    k comes back lower if fewer tokens can be drawn.
    """
    high = key_of(row.top, 0) + 1
    low = _floor_from_maxima(maxima, k, high, PLAN)
    listed = list_candidates(row, scratch, maxima, low, PLAN)
    likely_fits = k <= PLAN.shortlist // 2  # else the tokens will hardly fit, and counting them is much cheaper
    if likely_fits:
        count = shortlist_between(row, scratch, listed, low, high, PLAN)
    else:
        count = count_from(row, scratch, listed, low, PLAN)
    k, skipped = tl.minimum(k, count), tl.full((), 0, tl.int32)
    if count > tl.where(likely_fits, PLAN.shortlist, 0):
        while count - skipped > PLAN.shortlist:
            middle = _middle(low, high)
            found = count_from(row, scratch, listed, middle, PLAN)
            if found >= k:
                low, count = middle, found
            else:
                high, skipped = middle, found
        shortlist_between(row, scratch, listed, low, high, PLAN)
    keys = scratch.shortlist + row.number * 2 * PLAN.shortlist
    _sort(keys, keys + PLAN.shortlist, count - skipped)
    return keys + PLAN.shortlist, skipped, k
