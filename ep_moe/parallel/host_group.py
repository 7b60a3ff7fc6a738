"""Lets the ranks' CPUs compare small facts during a step, over gloo, so that none waits for a GPU."""

import functools
import itertools
import zlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.torch_compat import timeout_of
from ep_moe.parallel.collectives import Group, all_gather_object, world_group
from ep_moe.parallel.interfaces import gloo_interface


class HostGroup:
    """All its ranks make the same calls, in the same order."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sending: list[Any] = []

    @property
    def alone(self) -> bool:
        return self._group is None

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some rank has it set. A rank that has all of them set knows, and does not wait."""
        if self.alone:
            return list(flags)
        rows = self._start_gather(flags)
        if all(flags):
            return list(flags)
        self.flush()
        return rows.any(0).tolist()

    def check_same(self, facts: dict[str, Sequence[str]], complaint: str | None = None, flag: bool = False) -> bool:
        """Raise on all ranks if one has a complaint, or if they differ in a list. Its key opens the message.

        Returns whether some rank has `flag` set.
        """
        if self.alone:
            if complaint is not None:
                raise ValueError(complaint)
            return flag
        checksum = zlib.crc32(repr(facts).encode())
        rows = self._start_gather([checksum, complaint is not None, flag])
        self.flush()
        checksums, complaints, flags = rows.T.tolist()
        if len(set(checksums)) > 1 or any(complaints):
            raise _difference(all_gather_object((facts, complaint), self._group))
        return any(flags)

    def flush(self) -> None:
        while self._sending:
            self._sending.pop(0).wait()

    def __deepcopy__(self, memo: dict) -> "HostGroup":
        return self  # a process group cannot be copied

    def _start_gather(self, values: Sequence[int]) -> Tensor:
        """[ranks, values] after `flush`. It takes one hop, where gloo's all-gather goes around a ring of all ranks."""
        with torch.inference_mode(False):  # gloo's own thread writes to it
            ours = torch.tensor(values, dtype=torch.int64, device="cpu").repeat(dist.get_world_size(self._group), 1)
            rows = torch.empty_like(ours)
        self._sending.append(dist.all_to_all_single(rows, ours, group=self._group, async_op=True))
        return rows


def host_group(group: Group) -> HostGroup:
    """For the ranks of `group`. Every rank of the job calls it, each with its own group."""
    groups = all_gather_object(tuple(dist.get_process_group_ranks(group)), world_group())
    return _host_group(tuple(sorted(set(groups))), world_group())


@functools.cache  # process groups are slow to make, and are never freed
def _host_group(groups: tuple[tuple[int, ...], ...], world: dist.ProcessGroup) -> HostGroup:
    if len(groups[0]) == 1:
        return HostGroup(None)
    timeout = timedelta(seconds=timeout_of(world))
    try:
        with gloo_interface(world):
            own, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups], timeout, backend="gloo")
    except RuntimeError as error:
        raise RuntimeError(
            f"the ranks' CPUs cannot reach each other: set GLOO_SOCKET_IFNAME to the nodes' network interface ({error})"
        ) from error
    return HostGroup(own)


def _difference(reports: list[tuple[dict[str, Sequence[str]], str | None]]) -> Exception:
    for rank, (_, complaint) in enumerate(reports):
        if complaint is not None:
            return ValueError(f"{complaint} (on rank {rank})")
    first = reports[0][0]
    for rank, (facts, _) in enumerate(reports):
        for rule, names in first.items():
            for ours, theirs in itertools.zip_longest(names, facts.get(rule, ()), fillvalue="nothing"):
                if ours != theirs:
                    return RuntimeError(f"{rule}: where rank 0 has {ours}, rank {rank} has {theirs}")
    return RuntimeError("every rank must run the same forward and backward passes")
