"""Which head and which queries a program of a prefill kernel takes."""

import triton
import triton.language as tl

_HEADS_TOGETHER = tl.constexpr(4)  # heads that run together, few enough that their keys stay in L2


def count_programs(tokens: int, batch: int, heads: int, rows: int) -> int:
    """For any lengths: request b owns the tiles from `query_starts[b] // rows + b` on, and may leave one idle."""
    return heads * (tokens // rows + batch)


@triton.jit
def find_tile(query_starts, key_starts, batch, heads, ROWS: tl.constexpr):
    """Return the head, the tile's first row in its request, and the request's queries and keys as (start, count).

    Late rows see the most keys, so they go first, and the short tiles fill the gaps at the end.
    """
    tiles = tl.num_programs(0) // heads
    first_head = tl.program_id(0) // (tiles * _HEADS_TOGETHER) * _HEADS_TOGETHER
    together, index = tl.minimum(heads - first_head, _HEADS_TOGETHER), tl.program_id(0) - first_head * tiles
    tile = tiles - 1 - index // together
    request, end = 0, batch
    while end - request > 1:
        middle = (request + end) // 2
        reached = tl.load(query_starts + middle) // ROWS + middle <= tile
        request, end = tl.where(reached, middle, request), tl.where(reached, end, middle)
    query_start, key_start = tl.load(query_starts + request), tl.load(key_starts + request)
    queries = query_start, tl.load(query_starts + request + 1) - query_start
    keys = key_start, tl.load(key_starts + request + 1) - key_start
    return first_head + index % together, (tile - query_start // ROWS - request) * ROWS, queries, keys
