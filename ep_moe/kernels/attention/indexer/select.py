"""The k best of each row's visible scores [T, pools] -> their indices [T, k], ascending, then -1.

A long row is read twice. The first pass keeps a running maximum in each of about 4k lanes. The k-th best of those is a
floor that at least k scores reach, and usually few more. The second pass shortlists these scores, and the exact
threshold is found among them in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import next_power_of_2
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import launch, use_kernel

MAX_SELECTED = 8192  # a program holds one value for each in registers

# Scores are compared as int32 keys in the same order.
_HIDDEN = tl.constexpr(-(2**31))
_BELOW_ALL = tl.constexpr(1 - 2**31)
_NAN = tl.constexpr(0x7FC00000)  # above +inf, as torch sorts it


def _choose_lanes(k: int) -> tuple[int, int]:
    """The lanes, and the warps that hold them."""
    lanes = min(max(4 * next_power_of_2(k), 256), MAX_SELECTED)
    return lanes, min(max(lanes // 256, 4), 16)


@writes_into("best")
def write_best(best: Tensor, scores: Tensor, lengths: Tensor, pool: int) -> None:
    """Row t has `lengths[t] // pool` visible scores. The lower index wins a tie. All tensors are contiguous."""
    (tokens, width), k = scores.shape, best.shape[1]
    if use_kernel(scores):
        lanes, warps = _choose_lanes(k)
        shortlists = best.new_empty(tokens if width > lanes else 1, lanes)
        launch(
            _select_kernel, tokens, best, best, shortlists, scores, lengths, width,
            POOL=pool, K=k, LANES=lanes, num_warps=warps,
        )  # fmt: skip
        return
    counts = (lengths // pool)[:, None]
    visible = scores.where(torch.arange(width, device=scores.device) < counts, -torch.inf)
    chosen = visible.argsort(dim=1, descending=True, stable=True)[:, :k].sort(1).values
    best.fill_(-1)[:, :width] = chosen.where(chosen < counts, -1)


@triton.jit
def _keys_at(row, index, visible):
    score = tl.load(row + index, visible, other=0.0)
    bits = score.to(tl.int32, bitcast=True)
    key = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # -0 equals 0
    return tl.where(visible, tl.where(score != score, _NAN, key), _HIDDEN)


@triton.jit
def _count_from(source, low, LANES: tl.constexpr):
    """How many keys reach `low`. The source is keys in registers, or with `LANES`, a whole row and its length."""
    if LANES is None:
        return tl.sum((source >= low).to(tl.int32))
    else:
        row, count = source
        found = tl.zeros((LANES,), tl.int32)
        for start in range(0, count, LANES):
            index = start + tl.arange(0, LANES)
            found += (_keys_at(row, index, index < count) >= low).to(tl.int32)
        return tl.sum(found)


@triton.jit
def _raise_floor(source, low, high, reached, k, most, LANES: tl.constexpr):
    """Bisect for a floor that k to `most` keys reach, or the k-th key. `reached` keys reach `low`, under k `high`."""
    while (reached > most) & (low + 1 < high):
        middle = (low & high) + ((low ^ high) >> 1)  # low + high may overflow
        found = _count_from(source, middle, LANES)
        enough = found >= k
        low, reached = tl.where(enough, middle, low), tl.where(enough, found, reached)
        high = tl.where(enough, high, middle)
    return low


@triton.jit
def _append(out, size, keys, index, floor, placed, ties_left):
    """Append the indices of the keys above the floor, and of the first `ties_left` on it. Return both counters."""
    flags = (keys > floor).to(tl.int32) + ((keys == floor).to(tl.int32) << 16)  # one scan counts both
    running, total = tl.cumsum(flags, 0), tl.sum(flags)
    place = placed + (running & 0xFFFF) + tl.minimum(running >> 16, ties_left) - 1
    tl.store(out + place, index, ((keys > floor) | ((keys == floor) & (running >> 16 <= ties_left))) & (place < size))
    ties = tl.minimum(total >> 16, ties_left)
    return placed + (total & 0xFFFF) + ties, ties_left - ties


@triton.jit
def _append_row(out, size, row, count, floor, ties_left, LANES: tl.constexpr):
    lane, placed = tl.arange(0, LANES), 0
    keys = _keys_at(row, lane, lane < count)
    for start in range(0, count, LANES):
        following = _keys_at(row, start + LANES + lane, start + LANES + lane < count)  # in flight during the scan
        placed, ties_left = _append(out, size, keys, start + lane, floor, placed, ties_left)
        keys = following
    return placed


@triton.jit(do_not_specialize_on_alignment=["best", "lengths"])
def _select_kernel(best, shortlists, scores, lengths, width, POOL: tl.constexpr, K: tl.constexpr, LANES: tl.constexpr):
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    out, row, shortlist = best + token * K, scores + token * width, shortlists + token * LANES
    count = tl.minimum(tl.maximum(tl.load(lengths + token) // POOL, 0), width).to(tl.int32)
    floor, index, listed = tl.full((), _BELOW_ALL, tl.int32), lane, count
    if count > LANES:
        maxima = tl.full((LANES,), _HIDDEN, tl.int32)
        for start in tl.range(0, count, LANES, loop_unroll_factor=2):
            maxima = tl.maximum(maxima, _keys_at(row, start + lane, start + lane < count))
        floor = _raise_floor(maxima, tl.min(maxima), tl.max(maxima) + 1, count, K, K + K // 2, None)
        listed = _append_row(shortlist, LANES, row, count, floor, count, LANES)
        tl.debug_barrier()
        index = tl.load(shortlist + lane, lane < listed, other=0)
    if listed <= LANES:
        keys = _keys_at(row, index, lane < listed)
        floor = _raise_floor(keys, floor, tl.max(keys) + 1, listed, K, K, None)
        _append(out, K, keys, index, floor, 0, K - _count_from(keys, floor + 1, None))
        tl.store(out + lane, -1, (lane >= count) & (lane < K))
    else:  # many ties, or the best scores crowd into few lanes
        floor = _raise_floor((row, count), floor, tl.full((), _NAN + 1, tl.int32), listed, K, K, LANES)
        _append_row(out, K, row, count, floor, K - _count_from((row, count), floor + 1, LANES), LANES)
