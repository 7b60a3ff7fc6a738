"""Random numbers, and draws in proportion to mass.

A row's numbers are the SplitMix64 sequence that starts from a hash of its seed and position.
"""

import triton
import triton.language as tl

from ep_moe.kernels.sampling.tokens import NO_KEY, load_chunks, weight_of

STEP = tl.constexpr(0x9E3779B97F4A7C15)
MIX_A = tl.constexpr(0xBF58476D1CE4E5B9)
MIX_B = tl.constexpr(0x94D049BB133111EB)


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 30)) * MIX_A
    bits = (bits ^ (bits >> 27)) * MIX_B
    return bits ^ (bits >> 31)


@triton.jit
def stream_of(seed, position):
    return _mix(_mix(seed.to(tl.uint64) + STEP) + position.to(tl.int64).to(tl.uint64)).to(tl.int64)


@triton.jit
def uniform(stream, index):
    """fp64, and never 0 or 1."""
    bits = _mix(stream.to(tl.uint64) + (index + 1).to(tl.uint64) * STEP)
    return ((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52


@triton.jit
def _first_past(masses, running, target):
    """Along the last axis, where the running sum passes `target`. Never at a mass of 0."""
    AXIS: tl.constexpr = len(masses.shape) - 1
    END: tl.constexpr = 2 * masses.shape[AXIS] - 1
    index = tl.arange(0, masses.shape[AXIS])
    # If rounding lets none pass, the last with any mass is next in line.
    turn = tl.min(tl.where(masses > 0, tl.where(running > target, index, END - index), END), AXIS)
    return tl.minimum(turn, tl.sub(END, turn))  # in Triton 3.8's interpreter, `END - turn` would be a constexpr


@triton.jit
def pick(masses, stream):
    """One index, in proportion to `masses`."""
    return _first_past(masses, tl.cumsum(masses), uniform(stream, tl.full((), 0, tl.int32)) * tl.sum(masses))


@triton.jit
def draw(row, masses, total, floor, stream, first, COUNT: tl.constexpr, PLAN: tl.constexpr):
    """The keys of draws `first` to `first + COUNT`: a chunk by `masses`, then one of its tokens from `floor` up."""
    turn, running = tl.arange(0, COUNT), tl.cumsum(masses)
    chunk = tl.zeros((COUNT,), tl.int32)
    # One at a time, because Triton would copy all of `running` to every warp of a [COUNT, chunks] tile.
    for i in range(COUNT):
        chunk = tl.where(turn == i, _first_past(masses, running, uniform(stream, 2 * (first + i)) * total), chunk)
    score, key = load_chunks(row, chunk, PLAN)
    weights = tl.where(key >= floor, weight_of(row, score, PLAN), 0.0)
    target = uniform(stream, 2 * (first + turn) + 1) * tl.sum(weights, 1)
    place = _first_past(weights, tl.cumsum(weights, 1), target[:, None])
    return tl.max(tl.where(tl.arange(0, PLAN.width)[None, :] == place[:, None], key, NO_KEY), 1)
