"""Memory that every GPU of a group can read and write, from torch's symmetric memory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.torch_compat import symmetric_bytes, symmetric_memory
from ep_moe.kernels.comm.barrier import MAX_RANKS
from ep_moe.parallel.collectives import all_gather_object
from ep_moe.parallel.dispatch.transports.base import TransportUnavailableError, raise_together

_NO_MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"

_rendezvous = 0  # so far in this process


def obstacle_here(device: torch.device, ranks: int) -> str | None:
    """What rules peer memory out, as far as this rank can tell alone."""
    if os.environ.get("EP_MOE_PEER_MEMORY") == "0":
        return "EP_MOE_PEER_MEMORY is 0"
    # Administrators set these where transfers between cards hang or corrupt data.
    if (disabled := os.environ.get("NCCL_P2P_DISABLE", "")) not in ("", "0"):
        return f"NCCL_P2P_DISABLE is {disabled}"
    if (level := os.environ.get("NCCL_P2P_LEVEL", "")).upper() in ("LOC", "0"):
        return f"NCCL_P2P_LEVEL is {level}"
    if device.type != "cuda" or torch.version.hip is not None:
        return "peer memory needs NVIDIA GPUs"
    if ranks > MAX_RANKS.value:
        return f"peer memory serves at most {MAX_RANKS.value} ranks"
    if (backend := symmetric_memory().get_backend(device)) != "CUDA":
        return f"torch's symmetric memory is set to the backend {backend}, not CUDA"
    return None


def obstacle_between(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """What keeps this rank from the other ranks' cards, which are on its host."""
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    cards = all_gather_object(visible[device.index], group)
    if not set(cards) <= set(visible):
        return "a rank cannot see the others' GPUs (CUDA_VISIBLE_DEVICES)"
    if len(set(cards)) < len(cards) and os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
        return "ranks share a GPU, and TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES is not 1"
    for other in set(map(visible.index, cards)) - {device.index}:
        if not torch.cuda.can_device_access_peer(device.index, other):
            return f"GPU {device.index} has no peer access to GPU {other}"
    return None


def allocate(size: int, group: dist.ProcessGroup, device: torch.device) -> tuple[Tensor, list[int]]:
    """Allocate `size` bytes on each rank. Returns this rank's, and every rank's address in this process."""
    global _rendezvous
    if len(set(all_gather_object(size, group))) > 1:
        raise ValueError("the ranks of the expert group disagree on the size of a dispatch")
    # torch counts a process's rendezvous across all groups, and ranks whose counts differ would never meet.
    if len(set(all_gather_object(_rendezvous, group))) > 1:
        raise TransportUnavailableError("some of the ranks also use peer memory in another group")
    obstacle = None
    torch.cuda.empty_cache()  # this memory does not come from torch's allocator
    try:
        buffer = symmetric_bytes(size, device)
    except RuntimeError as error:
        obstacle = f"{size / 2**20:.0f} MiB of it could not be allocated: {_first_line(error)}"
    raise_together(obstacle, group)
    _rendezvous += 1
    try:
        with torch.cuda.device(device), _without_multicast():
            addresses = symmetric_memory().rendezvous(buffer, group).buffer_ptrs
    except RuntimeError as error:
        obstacle = f"torch could not share it: {_first_line(error)}"
    raise_together(obstacle, group)
    return buffer, addresses


@contextmanager
def _without_multicast() -> Iterator[None]:
    """No kernel of ours uses multicast, and setting it up can hang on hosts with an NVSwitch."""
    before = os.environ.get(_NO_MULTICAST)
    os.environ[_NO_MULTICAST] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_MULTICAST]
        else:
            os.environ[_NO_MULTICAST] = before


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
