"""A gloo group beside NCCL's, over which ranks on any hosts compare small facts without waiting for their GPUs."""

import ctypes
import functools
import itertools
import os
import re
import socket
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.torch_compat import timeout_of
from ep_moe.parallel.collectives import Group, all_gather_object, world_group

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo")  # NCCL takes the first rule that matches
_RUNNING = 0x40  # IFF_RUNNING
_ADDRESS_BYTES = {socket.AF_INET: 8, socket.AF_INET6: 24}  # of a sockaddr, up to the end of its address


class CpuGroup:
    """All its ranks must make the same calls, in the same order."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._sending: list[Any] = []

    @property
    def alone(self) -> bool:
        return self._group is None

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some rank has it set. A rank that has set them all does not wait for the others."""
        if self.alone:
            return list(flags)
        rows = self._start_gather(flags)
        if all(flags):
            return list(flags)
        self.flush()
        return rows.any(0).tolist()

    def check_same(self, facts: dict[str, Sequence[str]], complaint: str | None = None, flag: bool = False) -> bool:
        """Raise on all ranks if one has a `complaint`, or if their lists in `facts` differ.

        A list's key is the rule that the error quotes. Returns whether some rank has `flag` set.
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

    def __deepcopy__(self, memo: dict) -> "CpuGroup":
        return self  # a process group cannot be copied

    def _start_gather(self, values: Sequence[int]) -> Tensor:
        """[ranks, values], valid after `flush`. An all-to-all takes one hop, where gloo's all-gather takes a ring."""
        with torch.inference_mode(False):  # gloo's own thread writes to it
            ours = torch.tensor(values, dtype=torch.int64, device="cpu").repeat(dist.get_world_size(self._group), 1)
            rows = torch.empty_like(ours)
        self._sending.append(dist.all_to_all_single(rows, ours, group=self._group, async_op=True))
        return rows


def cpu_group(group: Group) -> CpuGroup:
    """The CPU group with the ranks of `group`. Every rank of the job calls it, each with its own group."""
    groups = all_gather_object(tuple(dist.get_process_group_ranks(group)), world_group())
    return _cpu_group(tuple(sorted(set(groups))), world_group())


@functools.cache  # process groups are slow to make, and are never freed
def _cpu_group(groups: tuple[tuple[int, ...], ...], world: dist.ProcessGroup) -> CpuGroup:
    if len(groups[0]) == 1:
        return CpuGroup(None)
    timeout = timedelta(seconds=timeout_of(world))
    try:
        with _gloo_interface(world):
            own, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups], timeout, backend="gloo")
    except RuntimeError as error:
        raise RuntimeError(
            f"the ranks' CPUs cannot reach each other: set GLOO_SOCKET_IFNAME to the nodes' network interface ({error})"
        ) from error
    return CpuGroup(own)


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


@contextmanager
def _gloo_interface(world: dist.ProcessGroup) -> Iterator[None]:
    """Make the gloo groups of this block listen on a network interface that reaches all ranks. Every rank enters it.

    By default gloo listens on the address of the host's name, which is often a loopback address, or missing. NCCL
    bootstraps over TCP between all ranks, so in a job that has started, its interface is known to reach them.
    """
    addresses = _addresses()
    one_host = len(set(all_gather_object((socket.gethostname(), *addresses), world))) == 1
    name = None
    if not (os.environ.get(_GLOO) or "gloo" in dist.get_backend_config(world)):  # else gloo is already set up
        name = "lo" if one_host else _nccl_interface([name for name, _ in addresses])
    if name is not None:
        os.environ[_GLOO] = name
    try:
        yield
    finally:
        if name is not None:
            del os.environ[_GLOO]


def _nccl_interface(names: list[str]) -> str | None:
    rules = [rule] if (rule := _nccl_setting()) else _NCCL_DEFAULTS
    return next((name for rule in rules for name in names if _matches(name, rule)), None)


def _nccl_setting() -> str | None:
    if _NCCL in os.environ:
        return os.environ[_NCCL]
    for path in (os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf"), "/etc/nccl.conf"):
        if os.access(path, os.R_OK) and (line := re.search(rf"^{_NCCL}=(\S+)", Path(path).read_text("latin-1"), re.M)):
            return line[1]
    return None


def _matches(name: str, rule: str) -> bool:
    """A rule lists prefixes, or after "=" whole names. A "^" before it excludes them."""
    listed = tuple(filter(None, rule.lstrip("^=").split(",")))
    found = name in listed if rule.lstrip("^").startswith("=") else name.startswith(listed)
    return found != rule.startswith("^")


class _Entry(ctypes.Structure):
    """The start of a `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.POINTER(ctypes.c_ushort)),  # it starts with its family
    )


def _addresses() -> list[tuple[str, bytes]]:
    """Each IP address of a running interface, with its name, in the order in which NCCL and gloo see them."""
    libc, first, found = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p(), []
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), "cannot list the network interfaces")
    place = first.value
    while place:
        entry = _Entry.from_address(place)
        if entry.flags & _RUNNING and entry.address and (size := _ADDRESS_BYTES.get(entry.address[0])):
            found.append((os.fsdecode(entry.name), ctypes.string_at(entry.address, size)))
        place = entry.next
    libc.freeifaddrs(first)
    return found
