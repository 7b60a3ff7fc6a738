"""Moves between a DTensor's full value and this rank's shard. Each function takes plain tensors too."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ep_moe._utils.torch_compat import local_chunk


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory, outside autograd."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """All ranks' shards, gathered on each."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_slices(tensor: Tensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the full tensor."""
    if not isinstance(tensor, DTensor):
        return tuple(slice(0, size) for size in tensor.shape)
    chunk = local_chunk(tensor)
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def fill_from(tensor: Tensor, source: Any) -> None:
    """Copy in this rank's shard of `source`: a full tensor, or anything that slices like one."""
    part = local_tensor(tensor)
    if part.numel():
        part.copy_(source[own_slices(tensor)])


def copy_from_first(tensors: Iterable[Tensor], device: torch.device, group: dist.ProcessGroup | None) -> None:
    """Move tensors that every rank holds whole to `device`, and give them the first rank's values."""
    for tensor in tensors:
        if not tensor.is_meta:
            tensor.data = tensor.data.to(device).contiguous()
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), group=group, group_src=0)


def uniform_(tensor: Tensor, bound: float) -> None:
    if isinstance(tensor, DTensor) and tensor.device.type == "cpu":
        # On the CPU each rank would draw its shard from its own generator, and equal seeds would give equal experts.
        fill_from(tensor, torch.empty(tensor.shape, dtype=tensor.dtype).uniform_(-bound, bound))
    else:
        torch.nn.init.uniform_(tensor, -bound, bound)
