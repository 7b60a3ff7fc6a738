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

from ep_moe.parallel.agreement import Group, everyone, gather
from ep_moe.parallel.timeouts import timeout_of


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
        highest = self._start_maximum(flags)
        if all(flags):
            return list(flags)
        self.flush()
        return highest.bool().tolist()

    def check_same(self, facts: dict[str, Sequence[str]], complaint: str | None = None) -> None:
        """Raise on all ranks if one has a complaint, or if they differ in a list. Its key opens the message."""
        if self.alone:
            if complaint is not None:
                raise ValueError(complaint)
            return
        checksum = zlib.crc32(repr(facts).encode())
        highest = self._start_maximum([checksum, -checksum, complaint is not None])
        self.flush()
        if highest.tolist() != [checksum, -checksum, 0]:
            raise _difference(gather((facts, complaint), self._group))

    def flush(self) -> None:
        while self._sending:
            self._sending.pop(0).wait()

    def __deepcopy__(self, memo: dict) -> "HostGroup":
        return self  # a process group cannot be copied

    def _start_maximum(self, values: Sequence[int]) -> Tensor:
        with torch.inference_mode(False):  # gloo's own thread writes to it
            highest = torch.tensor(values, dtype=torch.int64, device="cpu")
        self._sending.append(dist.all_reduce(highest, dist.ReduceOp.MAX, self._group, async_op=True))
        return highest


def host_group(group: Group) -> HostGroup:
    """For the ranks of `group`. Every rank of the job calls it, each with its own group."""
    groups = gather(tuple(dist.get_process_group_ranks(group)), everyone())
    return _host_group(tuple(sorted(set(groups))), everyone())


@functools.cache  # process groups are slow to make, and are never freed
def _host_group(groups: tuple[tuple[int, ...], ...], world: dist.ProcessGroup) -> HostGroup:
    if len(groups[0]) == 1:
        return HostGroup(None)
    timeout = timedelta(seconds=timeout_of(world))
    try:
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
