"""Which rank holds which experts, and in which slots. Counts may be uneven, and an expert may have copies."""

import operator
import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from ep_moe.kernels._checks import check_expert_count, check_range
from ep_moe.kernels.expert_map import owned_experts


class Placement:
    def __init__(self, num_experts: int, world: int, by_rank: Iterable[Iterable[int]] | None = None) -> None:
        check_expert_count("num_experts", num_experts)
        if by_rank is None:
            by_rank = [owned_experts(world, rank, num_experts) for rank in range(world)]
        try:
            self.by_rank = [[operator.index(expert) for expert in held] for held in by_rank]
        except TypeError as error:
            raise TypeError(f"placement is {by_rank!r}, expected a list of expert ids for each rank") from error
        if len(self.by_rank) != world:
            raise ValueError(f"placement lists {len(self.by_rank)} ranks, expected the group's {world}")

        homes: list[list[tuple[int, int]]] = [[] for _ in range(num_experts)]
        for rank, held in enumerate(self.by_rank):
            for slot, expert in enumerate(held):
                check_range(f"an expert in placement[{rank}]", expert, 0, num_experts - 1)
                homes[expert].append((rank, slot))
        if missing := [expert for expert, copies in enumerate(homes) if not copies]:
            raise ValueError(f"placement leaves out experts {missing}: each of the {num_experts} needs a rank")

        self.num_experts = num_experts
        self.is_identity = self.by_rank == [list(range(num_experts))]
        self.fingerprint = zlib.crc32(repr(self.by_rank).encode())
        self._homes = [*homes, [(-1, -1)]]  # the last stands for ids that are out of range
        self._has_copies = any(len(copies) > 1 for copies in homes)
        self._tables: dict[torch.device, tuple[Tensor, ...]] = {}

    def locate(self, ids: Tensor, sender: int) -> tuple[Tensor, Tensor]:
        """The rank and slot [T, K] that serve each id, or -1. Consecutive tokens take an expert's copies in turn."""
        homes, first, copies = self._tables_on(ids.device)
        home = ids.where((ids >= 0) & (ids < self.num_experts), self.num_experts)
        if self._has_copies:
            turn = torch.arange(sender, sender + ids.shape[0], device=ids.device)[:, None]
            home = first[home] + turn % copies[home]
        rank, slot = homes[:, home]
        return rank, slot

    def _tables_on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._tables:
            homes = torch.tensor([home for copies in self._homes for home in copies], device=device).T
            counts = torch.tensor([len(copies) for copies in self._homes], device=device)
            self._tables[device] = homes, counts.cumsum(0) - counts, counts
        return self._tables[device]
