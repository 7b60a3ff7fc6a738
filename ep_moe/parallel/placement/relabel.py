"""Orders a new placement's ranks and slots so that as many experts as possible stay where they are."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

ByRank = Sequence[Sequence[int]]


def keep_in_place(planned: ByRank, current: ByRank) -> list[list[int]]:
    """`planned` with its ranks' lists exchanged and reordered. Both give each rank the same number of slots."""
    result: list[list[int]] = [[] for _ in current]
    for size in {len(held) for held in current}:
        ranks = [rank for rank, held in enumerate(current) if len(held) == size]
        shared = _shared([planned[rank] for rank in ranks], [current[rank] for rank in ranks])
        for rank, source in zip(ranks, _best_rows(shared), strict=True):
            result[rank] = _same_slots(planned[ranks[source]], current[rank])
    return result


def _shared(planned: ByRank, current: ByRank) -> np.ndarray:
    """How many copies each planned list has in common with each current one."""
    holders: defaultdict[tuple[int, int], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, lists in enumerate([planned, current]):
        for index, held in enumerate(lists):
            seen: dict[int, int] = {}
            for expert in held:
                seen[expert] = copy = seen.get(expert, 0) + 1
                holders[expert, copy][side].append(index)
    size = len(current)
    pairs = [row * size + column for rows, columns in holders.values() for row in rows for column in columns]
    return np.bincount(np.array(pairs, dtype=int), minlength=size * size).reshape(size, size)


def _best_rows(gain: np.ndarray) -> list[int]:
    """A different row for each column, with the largest sum: the Hungarian method, by shortest augmenting paths."""
    size = len(gain)
    cost = gain.max(1, keepdims=True) - gain  # kept at 0 or more, and at 0 for matched pairs
    row_of, column_of = np.full(size, -1), np.full(size, -1)
    for start in range(size):
        distance, came_from, reached = cost[start].copy(), np.full(size, start), np.zeros(size, bool)
        while True:
            nearest = distance[~reached].min()
            front = np.flatnonzero((distance == nearest) & ~reached)
            if len(free := front[row_of[front] < 0]):
                break
            reached[front] = True
            rows = row_of[front]
            onward = nearest + cost[rows].min(0)
            closer = np.flatnonzero(onward < distance)
            distance[closer], came_from[closer] = onward[closer], rows[cost[rows][:, closer].argmin(0)]
        if nearest:
            slack = nearest - distance[reached]
            cost[:, reached] += slack
            cost[row_of[reached]] -= slack[:, None]
            cost[start] -= nearest
        column = free[0]
        while column >= 0:
            row = row_of[column] = came_from[column]
            column_of[row], column = column, column_of[row]
    return row_of.tolist()


def _same_slots(planned: Sequence[int], current: Sequence[int]) -> list[int]:
    left, kept = Counter(planned), []
    for expert in current:
        kept.append(left[expert] > 0)
        left[expert] -= 1
    arrivals = left.elements()
    return [expert if stays else next(arrivals) for expert, stays in zip(current, kept, strict=True)]
