"""Expert-parallel load balancing (EPLB): an Engine's placements, and the in-place move of experts to new ones."""

import os
import zlib
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.checks import check_range
from ep_moe.models.decoder import Decoder
from ep_moe.parallel import Placements, plan_placements
from ep_moe.parallel.collectives import Group, all_gather_object, check_same, fail_together, is_first
from ep_moe.parallel.placement.layer import Placement

PlacementsOrPath = Placements | str | os.PathLike
_ByRank = list[list[int]]


def first_placements(model: Decoder, ranks: int, given: PlacementsOrPath | None, spare_slots: int) -> Placements:
    """Without any `given`, contiguous ranges of experts. Spare slots start with replicas of other ranks' experts."""
    check_range("spare_slots", spare_slots, 0)
    experts = model.routed_experts
    count = experts[0].num_experts
    if given is not None:
        if spare_slots:
            raise ValueError(f"spare_slots is {spare_slots}, but placements already give each rank its slots")
        return _read(given, len(experts), count, ranks)
    check_range("spare_slots", spare_slots, 0, count, "the number of experts")
    runs = Placement(count, ranks).by_rank
    for run in runs:
        run += [(max(run, default=-1) + 1 + spare) % count for spare in range(spare_slots * (ranks > 1))]
    return Placements(count, [runs] * len(experts))


def check_same_placements(placements: Placements, group: Group) -> None:
    check_same("the checksum of the placements", zlib.crc32(repr(placements).encode()), group)


class Rebalancer:
    def __init__(self, model: Decoder, group: Group, own_load: Tensor, every: int | None) -> None:
        self._experts, self._group, self._own_load = model.routed_experts, group, own_load
        self._every, self._steps = every, 0
        self._ranks = 1 if group is None else group.size()

    @property
    def placements(self) -> Placements:
        count = self._experts[0].num_experts
        alone = [list(range(count))]
        return Placements(count, [e.dispatcher.placement.by_rank if e.dispatcher else alone for e in self._experts])

    def load(self) -> Tensor:
        total = self._own_load.clone()
        if self._group is not None:
            dist.all_reduce(total, group=self._group)
        return total.cpu()

    def plan(self) -> Placements:
        """All ranks take the first rank's plan, so that nothing depends on all hosts computing alike."""
        load = self.load()
        own = plan_placements(load, self._ranks, current=self.placements) if is_first(self._group) else self.placements
        return all_gather_object(own, self._group)[0]

    def before_step(self) -> None:
        if self._steps == self._every and self._group is not None:
            self.move_to(self.plan())
        self._steps += 1

    def checked(self, given: PlacementsOrPath) -> Placements:
        with fail_together(self._group):
            now = self.placements
            new = _read(given, len(now.layers), now.num_experts, self._ranks)
            for layer, pair in enumerate(zip(now.layers, new.layers, strict=True)):
                held, wanted = ([len(slots) for slots in by_rank] for by_rank in pair)
                if held != wanted:
                    raise ValueError(f"layers[{layer}] gives the ranks {wanted} slots, but they have {held}")
        check_same_placements(new, self._group)
        return new

    @torch.inference_mode()
    def move_to(self, placements: Placements) -> None:
        """Experts move a layer at a time, after the steps that are already launched."""
        self._own_load.zero_()
        self._steps = 0
        if self._group is None:
            return
        for experts, by_rank in zip(self._experts, placements.layers, strict=True):
            old, new = experts.dispatcher.placement, Placement(placements.num_experts, self._ranks, by_rank)
            if new.by_rank != old.by_rank:
                tensors = [tensor.detach() for tensor in chain(experts.parameters(), experts.buffers())]
                _move(tensors, _moves(old.by_rank, new.by_rank), self._group)
                old.copy_(new)


def _read(given: PlacementsOrPath, layers: int, experts: int, ranks: int) -> Placements:
    if not isinstance(given, PlacementsOrPath):
        raise TypeError(f"placements is a {type(given).__name__}, expected Placements or the path of their file")
    placements = given if isinstance(given, Placements) else Placements.load(given)
    found = len(placements.layers), placements.num_experts, len(placements.layers[0])
    for name, theirs, ours in zip(("routed layers", "experts", "ranks"), found, (layers, experts, ranks), strict=True):
        if theirs != ours:
            raise ValueError(f"the placements are for {theirs} {name}, but the Engine has {ours}")
    return placements


def _moves(old: _ByRank, new: _ByRank) -> list[tuple[int, int, int, int]]:
    """For each slot that changes: the rank and slot that have its expert now, then its own."""
    holders: dict[int, dict[int, int]] = {}
    for rank, held in enumerate(old):
        for slot, expert in enumerate(held):
            holders.setdefault(expert, {})[rank] = slot
    moves = []
    for rank, held in enumerate(new):
        for slot, expert in enumerate(held):
            if old[rank][slot] != expert:
                source = rank if rank in holders[expert] else list(holders[expert])[rank % len(holders[expert])]
                moves.append((source, holders[expert][source], rank, slot))
    return moves


def _move(tensors: list[Tensor], moves: list[tuple[int, int, int, int]], group: dist.ProcessGroup) -> None:
    """An expert is sent as one row of bytes, whatever its format. All are read before any is overwritten."""
    rank, world = group.rank(), group.size()
    parts = [tensor.view(len(tensor), tensor.shape[1:].numel()).view(torch.uint8) for tensor in tensors]
    widths = [part.shape[1] for part in parts]
    leaving = [(target, slot) for source, slot, target, _ in moves if source == rank]
    coming = sorted(((source, slot) for source, _, target, slot in moves if target == rank), key=lambda move: move[0])
    sent, received = (parts[0].new_empty(len(these), sum(widths)) for these in (leaving, coming))
    for row, (_, slot) in zip(sent, leaving, strict=True):
        torch.cat([part[slot] for part in parts], out=row)
    sizes = [[sum(widths) * sum(r == each for each, _ in rows) for r in range(world)] for rows in (coming, leaving)]
    dist.all_to_all_single(received.view(-1), sent.view(-1), sizes[0], sizes[1], group)
    for row, (_, slot) in zip(received, coming, strict=True):
        for part, piece in zip(parts, row.split(widths), strict=True):
            part[slot] = piece
