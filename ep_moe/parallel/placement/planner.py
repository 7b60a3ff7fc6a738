"""Turns measured load into placements. A copy of an expert takes an equal share of its tokens.

For each layer, spare slots go to the experts with the most tokens a copy, the copies are dealt heaviest first to the
lightest rank, and busy ranks then swap copies with lighter ones. Ties go to the lowest index, so every rank
computes the same plan.

Shapes: E experts, R ranks, S slots of all ranks, in rank order. `held` [S] is the expert in each slot.
"""

import heapq
import math
from collections.abc import Sequence

import numpy as np

from ep_moe._utils.checks import MAX_EXPERTS, check_expert_count, check_range
from ep_moe.kernels.routing.expert_map import owned_experts
from ep_moe.parallel.placement.relabel import keep_in_place
from ep_moe.parallel.placement.table import Load, Placements, checked_load

_BALANCED = 1.002  # times the mean: the counts' own noise is larger
_WORTH_MOVING = 1.01  # weights move only to take more than this off the busiest rank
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
        self.copies = self._count_copies()
        self.shares = tokens / self.copies

    def plan(self) -> list[list[int]]:
        return [sorted(held) for held in self._by_rank(self._fresh())]

    def replan(self, current: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
        before, fresh = np.array([expert for held in current for expert in held]), self._fresh()
        goal = self._busiest(fresh) * _WORTH_MOVING
        if self._busiest(before) <= goal:
            return current
        # A few swaps from where the experts are often do as well as a fresh plan, which moves most of them.
        near = self._swap_down(self._separate(self._recopy(before)), goal)
        return keep_in_place(self._by_rank(near if self._busiest(near) <= goal else fresh), current)

    def _fresh(self) -> np.ndarray:
        return self._swap_down(self._separate(self._deal()), math.fsum(self.tokens) / len(self.slots) * _BALANCED)

    def _count_copies(self) -> np.ndarray:
        """An expert gets more copies than there are ranks only after every expert has that many."""
        tokens, ranks = self.tokens.tolist(), len(self.ranks)
        copies = [1] * len(tokens)
        queue = sorted((1 // ranks, -count, 1, expert) for expert, count in enumerate(tokens))
        for _ in range(len(self.rank_of) - len(tokens)):
            expert = queue[0][-1]
            copies[expert] = count = copies[expert] + 1
            heapq.heapreplace(queue, (count // ranks, -tokens[expert] / count, count, expert))
        return np.array(copies)

    def _deal(self) -> np.ndarray:
        held = np.empty_like(self.rank_of)
        # Among equal ranks, the one with the fewest slots comes first: it suits a heavy expert.
        queue = sorted((0.0, 0, size, rank) for rank, size in enumerate(self.slots) if size)
        shares, copies = self.shares.tolist(), self.copies.tolist()
        for expert in np.argsort(-self.shares, kind="stable").tolist():
            left = copies[expert]
            while left:
                for total, filled, size, rank in [heapq.heappop(queue) for _ in range(min(left, len(queue)))]:
                    held[self.starts[rank] + filled] = expert
                    left -= 1
                    if filled + 1 < size:
                        heapq.heappush(queue, (total + shares[expert], filled + 1, size, rank))
        return held

    def _recopy(self, before: np.ndarray) -> np.ndarray:
        """Give the slots of surplus copies to the experts that lack some: the heaviest to the lightest rank."""
        kept, free = [0] * len(self.copies), []
        for slot, expert in enumerate(before.tolist()):
            if kept[expert] < self.copies[expert]:
                kept[expert] += 1
            else:
                free.append(slot)
        weights = self.shares[before]
        weights[free] = 0
        lacking = np.repeat(np.arange(len(kept)), self.copies - kept)
        lightest_first = np.argsort(self._totals(weights)[self.rank_of[free]], kind="stable")
        held = before.copy()
        held[np.array(free, dtype=int)[lightest_first]] = lacking[np.argsort(-self.shares[lacking], kind="stable")]
        return held

    def _separate(self, held: np.ndarray) -> np.ndarray:
        """Swap each second copy on one rank for the copy that is nearest in weight and may come there."""
        present = self._present(held)
        for slot in np.flatnonzero(present[self.rank_of, held] > 1):
            rank, expert = self.rank_of[slot], held[slot]
            allowed = np.flatnonzero((present[self.rank_of, expert] == 0) & (present[rank, held] == 0))
            if present[rank, expert] > 1 and len(allowed):
                self._swap(held, present, slot, allowed[abs(self.shares[held[allowed]] - self.shares[expert]).argmin()])
        return held

    def _swap_down(self, held: np.ndarray, goal: float) -> np.ndarray:
        """Swaps between many pairs of ranks do the bulk. The busiest rank then looks at all the others."""
        present = self._present(held)
        for turn in range(_PAIRED_ROUNDS + _LAST_SWAPS):
            totals = self._totals(self.shares[held])[self.ranks]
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
        # An expert that the other rank has already gets a weight that makes its swaps a loss.
        out = np.where(present[self.ranks[light, None], going], -np.inf, self.shares[going])
        back = np.where(present[self.ranks[heavy, None], coming], np.inf, self.shares[coming])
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
        """The copies of each expert on each rank [R, E]."""
        present = np.zeros((len(self.slots), len(self.tokens)), np.int32)
        np.add.at(present, (self.rank_of, held), 1)
        return present

    def _totals(self, weights: np.ndarray) -> np.ndarray:
        return np.bincount(self.rank_of, weights, len(self.slots))

    def _busiest(self, held: np.ndarray) -> float:
        return self._totals((self.tokens / np.bincount(held))[held]).max()

    def _by_rank(self, held: np.ndarray) -> list[list[int]]:
        experts = held.tolist()
        return [experts[start : start + size] for start, size in zip(self.starts, self.slots, strict=False)]
