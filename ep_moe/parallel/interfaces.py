"""Chooses the network interface for a gloo group that is made beside NCCL.

gloo listens on the address of the host's name, which often is a loopback address, or none. NCCL sets itself up over TCP
between all ranks, so in a job that has started, its interface is known to reach them.
"""

import ctypes
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from ep_moe.parallel.collectives import all_gather_object

_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo")  # it takes the first rule that matches
_RUNNING = 0x40  # IFF_RUNNING
_ADDRESS_BYTES = {socket.AF_INET: 8, socket.AF_INET6: 24}  # of a sockaddr, up to the end of its address


@contextmanager
def gloo_interface(world: dist.ProcessGroup) -> Iterator[None]:
    """Every rank enters it. gloo groups that are made inside reach all ranks."""
    addresses = _addresses()
    one_host = len(set(all_gather_object((socket.gethostname(), *addresses), world))) == 1
    name = None
    if not (os.environ.get(_GLOO) or "gloo" in dist.get_backend_config(world)):  # or gloo already has its way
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
    """Each IP address of a running interface, with that one's name, in the order in which NCCL and gloo see them."""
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
