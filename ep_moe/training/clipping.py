"""Gradient clipping by the norm over all ranks, for gradients that live on different meshes."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ep_moe._utils.torch_compat import foreach
from ep_moe.parallel.dtensor import compute_device, local_tensor
from ep_moe.parallel.host_memory import CHUNK, Staging

_CPU_CHUNK = 2**18  # torch's CPU norm adds one value after another, and is 0.4% too low on 50 million


@torch.no_grad()
def clip_grad_norm_(parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0) -> Tensor:
    """Scale the gradients to a norm of at most `max_norm`, and return the norm they had, the same on every rank.

    Every rank calls it. A plain tensor's gradient is taken to be the same on all of them.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"max_norm is {max_norm}, expected at least 0")
    if not norm_type > 0:
        raise ValueError(f"norm_type is {norm_type}, expected a positive number or inf")
    if any(getattr(parameter, "allreduce", True) is False for parameter in parameters):
        raise ValueError("DeepSpeed holds these gradients: set `gradient_clipping` in its config instead")
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not grads:
        return torch.zeros(())

    by_place: dict[tuple[tuple[dist.ProcessGroup, ...], torch.device, torch.device], list[Tensor]] = defaultdict(list)
    for grad in grads:
        by_place[_spread_over(grad), compute_device(grad), grad.device].append(local_tensor(grad))
    norms = [_norm(parts, groups, device, norm_type) for (groups, device, _), parts in by_place.items()]
    norm = torch.linalg.vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), norm_type)
    if max_norm < math.inf:
        scale = (max_norm / (norm + 1e-6)).clamp(max=1)
        for (_, device, kept_on), parts in by_place.items():
            if kept_on == device:
                foreach("mul_", parts, scale.to(device))
            elif scale != 1:
                with Staging() as staging:
                    for chunk in _chunks(parts):
                        staging.run(Tensor.mul_, device, [chunk], scale)
    return norm


def _chunks(parts: list[Tensor]) -> list[Tensor]:
    """Offloaded gradients pass through the GPU, which is faster than the one thread that torchrun gives a rank."""
    return [chunk for part in parts for chunk in part.view(-1).split(CHUNK)]


def _spread_over(grad: Tensor) -> tuple[dist.ProcessGroup, ...]:
    if not isinstance(grad, DTensor):
        return ()
    if any(placement.is_partial() for placement in grad.placements):
        raise ValueError(f"a gradient has the placements {grad.placements}, expected one that is already reduced")
    mesh = grad.device_mesh
    axes = [axis for axis, placement in enumerate(grad.placements) if not placement.is_replicate()]
    return tuple(mesh.get_group(axis) for axis in axes if mesh.size(axis) > 1)


def _norm(parts: list[Tensor], groups: tuple[dist.ProcessGroup, ...], device: torch.device, norm_type: float) -> Tensor:
    dtype = torch.float64 if any(part.dtype == torch.float64 for part in parts) else torch.float32
    filled = [part for part in parts if part.numel()] or [parts[0].new_zeros(1)]
    if device.type == "cpu":
        filled = [chunk for part in filled for chunk in part.reshape(-1).split(_CPU_CHUNK)]
    if parts[0].device == device:
        norms = foreach("norm", filled, norm_type, dtype=dtype)
    else:
        uploads = (chunk.to(device, non_blocking=True) for chunk in _chunks(filled))
        norms = [torch.linalg.vector_norm(chunk, norm_type, dtype=dtype) for chunk in uploads]
        torch.cuda.current_stream(device).synchronize()  # the host may then change the gradients
    norm = torch.linalg.vector_norm(torch.stack(norms), norm_type, keepdim=True)
    for group in groups:  # gathered, because a reduction by maximum may lose a NaN
        gathered = [torch.empty_like(norm) for _ in range(group.size())]
        dist.all_gather(gathered, norm, group)
        norm = torch.linalg.vector_norm(torch.cat(gathered), norm_type, keepdim=True)
    return norm[0]
