"""The expert-parallel load balancer (EPLB): it turns measured load into placements.

An expert's replicas split its tokens equally. For each layer, spare slots go to the experts with the most tokens per
replica, the replicas are dealt heaviest first to the lightest rank, and busy ranks then swap replicas with lighter
ones. Ties go to the lowest index, so every rank computes the same plan.

Shapes: E experts, R ranks, S slots of all ranks, in rank order. `held` [S] is the expert in each slot.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from ep_moe._utils.checks import MAX_EXPERTS, check_expert_count, check_range
from ep_moe.kernels.routing.expert_map import owned_experts
from ep_moe.parallel.placement.table import Load, Placements, checked_load

_ByRank = Sequence[Sequence[int]]

_BALANCED = 1.002  # times the mean load is good enough, since the counts' own noise is larger
_WORTH_MOVING = 1.01  # weights move only if that lightens the busiest rank by more than this factor
_PAIRED_ROUNDS, _LAST_SWAPS = 12, 24  # they bound a plan's time


def plan_placements(load: Load, ranks: int, *, spare_slots: int = 0, current: Placements | None = None) -> Placements:
    """Balance `load` [layers, E] over `ranks`, each with its usual number of slots plus `spare_slots`.

    With `current`, the ranks keep their numbers of slots, few experts move, and a layer stays as it is unless a new
    plan takes more than 1% off its busiest rank.
    """
    check_range("ranks", ranks, 1, MAX_EXPERTS)
    check_range("spare_slots", spare_slots, 0, MAX_EXPERTS, "the limit on experts")
    if current is not None and not isinstance(current, Placements):
        raise TypeError(f"current is a {type(current).__name__}, expected Placements")
    counts = checked_load(load, len(current.layers), current.num_experts) if current else checked_load(load)
    experts = counts.shape[1]
    check_expert_count("the number of experts in load", experts)
    slots = [len(owned_experts(ranks, rank, experts)) + spare_slots for rank in range(ranks)]
    if current is None:
        return Placements(experts, [_Layer(tokens, slots).plan() for tokens in counts])

    if len(current.layers[0]) != ranks:
        raise ValueError(f"ranks is {ranks}, but current has {len(current.layers[0])}")
    sizes = [[len(held) for held in layer] for layer in current.layers]
    if spare_slots and any(size != slots for size in sizes):
        raise ValueError(
            f"spare_slots is {spare_slots}, but current has other numbers of slots, and a plan keeps those"
        )
    layers = zip(counts, sizes, current.layers, strict=True)
    return Placements(experts, [_Layer(tokens, size).replan(layer) for tokens, size, layer in layers])


class _Layer:
    def __init__(self, tokens: np.ndarray, slots: list[int]) -> None:
        self.tokens, self.slots = tokens, slots
        self.starts = np.cumsum([0, *slots]).tolist()
        self.rank_of = np.repeat(np.arange(len(slots)), slots)  # [S]
        self.ranks = np.flatnonzero(slots)
        # The slots of each rank that has any. A short row repeats its last.
        self.table = np.minimum(np.arange(max(slots)), np.array(slots)[self.ranks, None] - 1)
        self.table += np.array(self.starts)[self.ranks, None]
        self.replicas = self._count_replicas()
        self.load = tokens / self.replicas  # [E]: of one replica

    def plan(self) -> list[list[int]]:
        return [sorted(held) for held in self._by_rank(self._fresh())]

    def replan(self, current: _ByRank) -> _ByRank:
        before, fresh = np.array([expert for held in current for expert in held]), self._fresh()
        goal = self._busiest(fresh) * _WORTH_MOVING
        if self._busiest(before) <= goal:
            return current
        # A few swaps from where the experts are often do as well as a fresh plan, which moves most of them.
        near = self._swap_down(self._separate(self._reassign_spares(before)), goal)
        return keep_in_place(self._by_rank(near if self._busiest(near) <= goal else fresh), current)

    def _fresh(self) -> np.ndarray:
        return self._swap_down(self._separate(self._deal()), math.fsum(self.tokens) / len(self.slots) * _BALANCED)

    def _count_replicas(self) -> np.ndarray:
        """An expert gets more replicas than there are ranks only after every expert has that many."""
        tokens, ranks = self.tokens.tolist(), len(self.ranks)
        replicas = [1] * len(tokens)
        queue = sorted((1 // ranks, -count, 1, expert) for expert, count in enumerate(tokens))
        for _ in range(len(self.rank_of) - len(tokens)):
            expert = queue[0][-1]
            replicas[expert] = count = replicas[expert] + 1
            heapq.heapreplace(queue, (count // ranks, -tokens[expert] / count, count, expert))
        return np.array(replicas)

    def _deal(self) -> np.ndarray:
        held = np.empty_like(self.rank_of)
        # Among equal ranks, the one with the fewest slots comes first: it suits a heavy expert.
        queue = sorted((0.0, 0, size, rank) for rank, size in enumerate(self.slots) if size)
        load, replicas = self.load.tolist(), self.replicas.tolist()
        for expert in np.argsort(-self.load, kind="stable").tolist():
            left = replicas[expert]
            while left:
                for total, filled, size, rank in [heapq.heappop(queue) for _ in range(min(left, len(queue)))]:
                    held[self.starts[rank] + filled] = expert
                    left -= 1
                    if filled + 1 < size:
                        heapq.heappush(queue, (total + load[expert], filled + 1, size, rank))
        return held

    def _reassign_spares(self, before: np.ndarray) -> np.ndarray:
        """Give the slots of surplus replicas to the experts that lack some: the heaviest to the lightest rank."""
        kept, free = [0] * len(self.replicas), []
        for slot, expert in enumerate(before.tolist()):
            if kept[expert] < self.replicas[expert]:
                kept[expert] += 1
            else:
                free.append(slot)
        loads = self.load[before]
        loads[free] = 0
        lacking = np.repeat(np.arange(len(kept)), self.replicas - kept)
        lightest_first = np.argsort(self._totals(loads)[self.rank_of[free]], kind="stable")
        held = before.copy()
        held[np.array(free, dtype=int)[lightest_first]] = lacking[np.argsort(-self.load[lacking], kind="stable")]
        return held

    def _separate(self, held: np.ndarray) -> np.ndarray:
        """Swap each duplicate within a rank for the replica of nearest load that causes no new duplicate."""
        present = self._present(held)
        for slot in np.flatnonzero(present[self.rank_of, held] > 1):
            rank, expert = self.rank_of[slot], held[slot]
            allowed = np.flatnonzero((present[self.rank_of, expert] == 0) & (present[rank, held] == 0))
            if present[rank, expert] > 1 and len(allowed):
                self._swap(held, present, slot, allowed[abs(self.load[held[allowed]] - self.load[expert]).argmin()])
        return held

    def _swap_down(self, held: np.ndarray, goal: float) -> np.ndarray:
        """Swaps between many pairs of ranks do the bulk. The busiest rank then looks at all the others."""
        present = self._present(held)
        for turn in range(_PAIRED_ROUNDS + _LAST_SWAPS):
            totals = self._totals(self.load[held])[self.ranks]
            order = np.argsort(-totals, kind="stable")
            pairs = min(int(np.count_nonzero(totals > goal)), len(order) // 2)
            if not pairs:
                break
            paired = turn < _PAIRED_ROUNDS and pairs > 1
            if paired:
                heavy, light = order[:pairs], order[-1 - (np.arange(pairs) + turn) % pairs]
            else:
                heavy, light = order[:1], order[1:]
            one, other, gain = self._best_swaps(held, present, heavy, light, totals[heavy] - totals[light])
            chosen = np.arange(pairs) if paired else gain.argmax(0, keepdims=True)
            chosen = chosen[gain[chosen] > 1e-9 * goal]
            if not paired and not len(chosen):
                break
            self._swap(held, present, one[chosen], other[chosen])
        return held

    def _best_swaps(
        self, held: np.ndarray, present: np.ndarray, heavy: np.ndarray, light: np.ndarray, gap: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pair of ranks, the two slots whose swap takes the most off the busier one, and how much."""
        ones, others = self.table[heavy], self.table[light]
        going, coming = held[ones], held[others]
        # An expert that the other rank already holds gets an infinite load, so that its swaps are never chosen.
        out = np.where(present[self.ranks[light, None], going], -np.inf, self.load[going])
        back = np.where(present[self.ranks[heavy, None], coming], np.inf, self.load[coming])
        relief = (out[:, :, None] - back[:, None]).reshape(len(light), -1)
        gain = np.minimum(relief, gap[:, None] - relief)
        pair, (one, other) = np.arange(len(light)), np.divmod(gain.argmax(1), ones.shape[1])
        return ones[pair % len(heavy), one], others[pair, other], gain.max(1)

    def _swap(self, held: np.ndarray, present: np.ndarray, one: np.ndarray, other: np.ndarray) -> None:
        for slot, expert in (one, held[other]), (other, held[one]):
            present[self.rank_of[slot], held[slot]] -= 1
            present[self.rank_of[slot], expert] += 1
            held[slot] = expert

    def _present(self, held: np.ndarray) -> np.ndarray:
        """The replicas of each expert on each rank [R, E]."""
        present = np.zeros((len(self.slots), len(self.tokens)), np.int32)
        np.add.at(present, (self.rank_of, held), 1)
        return present

    def _totals(self, loads: np.ndarray) -> np.ndarray:
        return np.bincount(self.rank_of, loads, len(self.slots))

    def _busiest(self, held: np.ndarray) -> float:
        return self._totals((self.tokens / np.bincount(held))[held]).max()

    def _by_rank(self, held: np.ndarray) -> list[list[int]]:
        experts = held.tolist()
        return [experts[start : start + size] for start, size in zip(self.starts, self.slots, strict=False)]


def keep_in_place(planned: _ByRank, current: _ByRank) -> list[list[int]]:
    """Permute the ranks and slots of `planned` so that most experts stay put. Both give a rank equally many slots."""
    result: list[list[int]] = [[] for _ in current]
    for size in {len(held) for held in current}:
        ranks = [rank for rank, held in enumerate(current) if len(held) == size]
        shared = _shared([planned[rank] for rank in ranks], [current[rank] for rank in ranks])
        for rank, source in zip(ranks, _best_rows(shared), strict=True):
            result[rank] = _same_slots(planned[ranks[source]], current[rank])
    return result


def _shared(planned: _ByRank, current: _ByRank) -> np.ndarray:
    """How many replicas each planned list has in common with each current one."""
    holders: defaultdict[tuple[int, int], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, lists in enumerate([planned, current]):
        for index, held in enumerate(lists):
            seen: dict[int, int] = {}
            for expert in held:
                seen[expert] = replica = seen.get(expert, 0) + 1
                holders[expert, replica][side].append(index)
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
