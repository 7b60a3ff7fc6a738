"""One layer's placement: the expert in each slot of each rank. Counts may be uneven, and experts may have replicas."""

import itertools
import operator
import zlib
from collections.abc import Iterable

import torch

from ep_moe._utils.checks import check_expert_count, check_range
from ep_moe.kernels.comm.address import ReplicaTable
from ep_moe.kernels.routing.expert_map import owned_experts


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

        replicas: list[list[tuple[int, int]]] = [[] for _ in range(num_experts)]
        for rank, held in enumerate(self.by_rank):
            for slot, expert in enumerate(held):
                check_range(f"an expert in placement[{rank}]", expert, 0, num_experts - 1)
                replicas[expert].append((rank, slot))
        if missing := [expert for expert, found in enumerate(replicas) if not found]:
            raise ValueError(f"placement leaves out experts {missing}: each of the {num_experts} needs a rank")

        self.num_experts = num_experts
        self.is_identity = self.by_rank == [list(range(num_experts))]
        self.fingerprint = zlib.crc32(repr(self.by_rank).encode())
        # Each rank's fraction of the pairs, if all experts are chosen equally often.
        self.fractions = [sum(1 / len(replicas[expert]) for expert in held) / num_experts for held in self.by_rank]
        self._replicas = replicas
        self._tables: dict[torch.device, ReplicaTable] = {}

    def replica_table(self, device: torch.device) -> ReplicaTable:
        if device not in self._tables:
            with torch.inference_mode(False):
                self._tables[device] = ReplicaTable(*(table.to(device) for table in self._host_tables()))
        return self._tables[device]

    def copy_(self, other: "Placement") -> None:
        """Take another placement with as many slots. The tables change in place, so CUDA graphs follow."""
        for tables in self._tables.values():
            for table, new in zip(tables, other._host_tables(), strict=True):
                table.copy_(new)
        vars(self).update(vars(other), _tables=self._tables)

    def _host_tables(self) -> ReplicaTable:
        offsets = [0, *itertools.accumulate(map(len, self._replicas))]
        locations = [replica for replicas in self._replicas for replica in replicas]
        return ReplicaTable(*(torch.tensor(table, dtype=torch.int32, device="cpu") for table in (offsets, locations)))
