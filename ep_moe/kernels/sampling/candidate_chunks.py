"""Passes of one program over its row. They read only the candidate chunks: those that reach a floor.

The program's threads share lists through global memory, with a barrier between a write and any other use.
"""

import triton
import triton.language as tl

from ep_moe.kernels.sampling.tokens import load_chunks, reaches, weight_of


@triton.jit
def list_candidates(row, scratch, maxima, floor, PLAN: tl.constexpr):
    """Return how many chunks reach `floor`. The passes below then visit those."""
    reached = reaches(maxima, floor, PLAN)
    place = tl.cumsum(reached.to(tl.int32)) - 1
    tl.debug_barrier()
    tl.store(scratch.candidates + row.number * PLAN.chunks + place, tl.arange(0, PLAN.chunks), reached)
    tl.debug_barrier()
    return tl.sum(reached.to(tl.int32))


@triton.jit
def _candidate_tile(row, scratch, start, listed, PLAN: tl.constexpr):
    """Past the end of the list comes a chunk past the end of the row."""
    place = start + tl.arange(0, PLAN.finish_tile)
    return tl.load(scratch.candidates + row.number * PLAN.chunks + place, place < listed, other=PLAN.chunks)


@triton.jit
def count_from(row, scratch, listed, floor, PLAN: tl.constexpr):
    TILE: tl.constexpr = PLAN.finish_tile
    WIDTH: tl.constexpr = PLAN.width
    counts = tl.zeros((TILE, WIDTH), tl.int32)
    for start in range(0, listed, PLAN.finish_tile):
        key = load_chunks(row, _candidate_tile(row, scratch, start, listed, PLAN), PLAN)[1]
        counts += (key >= floor).to(tl.int32)
    return tl.sum(tl.sum(counts, 1))


@triton.jit
def shortlist_between(row, scratch, listed, low, high, PLAN: tl.constexpr):
    """Count the keys in [low, high), and put as many as fit on the shortlist."""
    shortlist = scratch.shortlist + row.number * 2 * PLAN.shortlist
    count = tl.full((), 0, tl.int32)
    for start in range(0, listed, PLAN.finish_tile):
        key = load_chunks(row, _candidate_tile(row, scratch, start, listed, PLAN), PLAN)[1]
        inside = (key >= low) & (key < high)
        counts = tl.sum(inside.to(tl.int32), 1)
        place = (count + tl.cumsum(counts) - counts)[:, None] + tl.cumsum(inside.to(tl.int32), 1) - 1
        tl.store(shortlist + place, key, inside & (place < PLAN.shortlist))
        count += tl.sum(counts)
    tl.debug_barrier()
    return count


@triton.jit
def weigh_from(row, scratch, maxima, floor, PLAN: tl.constexpr):
    """Each chunk's mass at or above `floor` [chunks]."""
    masses = scratch.masses + row.number * PLAN.chunks
    listed = list_candidates(row, scratch, maxima, floor, PLAN)
    for start in range(0, listed, PLAN.finish_tile):
        chunk = _candidate_tile(row, scratch, start, listed, PLAN)
        score, key = load_chunks(row, chunk, PLAN)
        mass = tl.sum(tl.where(key >= floor, weight_of(row, score, PLAN), 0.0), 1)
        tl.store(masses + chunk, mass, chunk < PLAN.chunks)
    tl.debug_barrier()
    return tl.load(masses + tl.arange(0, PLAN.chunks), reaches(maxima, floor, PLAN), other=0.0)
