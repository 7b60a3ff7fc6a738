"""Moves between a DTensor's full value and this rank's shard. Each function takes plain tensors too."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ep_moe._utils.torch_compat import dtensor_like, dtensor_parts, local_chunk
from ep_moe.parallel.devices import own_gpu


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard, sharing its memory, outside autograd."""
    return (dtensor_parts(tensor)[0] if isinstance(tensor, DTensor) else tensor).detach()


def full_tensor(tensor: Tensor) -> Tensor:
    """All ranks' shards, gathered on each. Those of an offloaded tensor are gathered on the GPU."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor
    if (device := compute_device(tensor)) != tensor.device:
        tensor = dtensor_like(tensor, tensor.to_local().to(device))
    return tensor.full_tensor()


def compute_device(tensor: Tensor) -> torch.device:
    """Its own, unless it is offloaded: a DTensor of GPUs whose shard is in host memory."""
    is_offloaded = isinstance(tensor, DTensor) and tensor.is_cpu and tensor.device_mesh.device_type == "cuda"
    return own_gpu() if is_offloaded else tensor.device


def with_local(tensor: Tensor, local: Tensor) -> Tensor:
    """A tensor that is split as `tensor` is, with this contiguous shard."""
    return dtensor_like(tensor, local) if isinstance(tensor, DTensor) else local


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
            copy_shards_from_first([tensor.data], device, group)


def copy_shards_from_first(shards: Iterable[Tensor], device: torch.device, group: dist.ProcessGroup | None) -> None:
    """In place. Those in host memory pass through `device`, one at a time."""
    for shard in shards:
        if not shard.is_meta:
            dist.broadcast((moved := shard.to(device)).view(-1).view(torch.uint8), group=group, group_src=0)
            shard.copy_(moved)


def replica_groups(mesh: DeviceMesh, placements: Any) -> list[dist.ProcessGroup]:
    return [mesh.get_group(axis) for axis, how in enumerate(placements) if how.is_replicate() and mesh.size(axis) > 1]


def uniform_(tensor: Tensor, bound: float) -> None:
    if isinstance(tensor, DTensor) and tensor.device.type == "cpu":
        # On the CPU each rank would draw its shard from its own generator, and equal seeds would give equal experts.
        fill_from(tensor, torch.empty(tensor.shape, dtype=tensor.dtype).uniform_(-bound, bound))
    else:
        torch.nn.init.uniform_(tensor, -bound, bound)
