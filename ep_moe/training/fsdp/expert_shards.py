"""Holds an experts module's parameters as DTensors of their whole shape, and runs it on this rank's part.

An expert's local gradient sums over the tokens of every rank that sends to it, so it is divided by their number. FSDP2
then only takes its usual mean over the ranks that shard that expert: its own divide factor is right for some meshes
and silently wrong for others. With one such rank FSDP2 would just copy the weights back and forth, and is left out.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

from ep_moe._utils.modules import owner_of
from ep_moe.moe.module_state import own_state
from ep_moe.parallel.meshes import Meshes
from ep_moe.sharding.split import Split, attach_dispatcher


def distribute_experts(split: Split, meshes: Meshes, policy: MixedPrecisionPolicy) -> None:
    module, names, dispatcher = split
    mesh, held = meshes.experts, len(dispatcher.local_experts)
    shards = mesh["shard"].size()
    sharded = set()
    for name, parameter in list(module.named_parameters()):
        divides = held % shards == 0 or (parameter.ndim > 1 and parameter.shape[1] % shards == 0)
        # Adapters are small, and may be added when FSDP2 is already running. They stay whole in either case.
        by_fsdp = shards > 1 and divides and name in names and not name.startswith("lora.")
        spread = as_dtensor(parameter, mesh["ep"] if by_fsdp else mesh, meshes.device, by_expert=name in names)
        setattr(*owner_of(module, name), spread)
        if by_fsdp:
            sharded.add(spread)
    attach_dispatcher(module, dispatcher)
    own_state(module).expert_mesh = mesh
    module.forward = functools.partial(_forward_on_parts, module, module.forward, policy)
    if sharded:
        fully_shard(
            module,
            mesh=mesh[tuple(mesh.mesh_dim_names or ())[:-1]],
            shard_placement_fn=lambda _: Shard(0 if held % shards == 0 else 1),
            mp_policy=replace(policy, cast_forward_inputs=False, output_dtype=None),  # routing weights stay fp32
            reshard_after_forward=True,
            ignored_params=set(module.parameters()) - sharded,
        )


def as_dtensor(parameter: Tensor, mesh: DeviceMesh, device: torch.device, *, by_expert: bool) -> nn.Parameter:
    """Split along the mesh's last dimension if `by_expert`. Copies along the others start as the first rank's."""
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0) if by_expert else Replicate()]
    part = parameter.detach()
    if by_expert:
        part = part.chunk(mesh.shape[-1])[mesh.get_local_rank(mesh.ndim - 1)]
    if not part.is_meta:  # a copy, so that the other experts' memory is freed
        part = part.to(device, memory_format=torch.contiguous_format, copy=part.shape != parameter.shape)
        for group in _copies(mesh, placements):
            dist.broadcast(part, group=group, group_src=0)
    return nn.Parameter(DTensor.from_local(part, mesh, placements), parameter.requires_grad)


def _copies(mesh: DeviceMesh, placements: Any) -> list[dist.ProcessGroup]:
    return [mesh.get_group(axis) for axis, how in enumerate(placements) if how.is_replicate() and mesh.size(axis) > 1]


@torch.compiler.disable  # the dispatch breaks the graph in any case, and leaves nothing to fuse
def _forward_on_parts(
    module: nn.Module, forward: Callable[..., Tensor], policy: MixedPrecisionPolicy, *args: Any, **kwargs: Any
) -> Tensor:
    held = [(owner, dict(owner._parameters)) for owner in module.modules()]
    try:
        for owner, parameters in held:
            for name, parameter in parameters.items():
                if isinstance(parameter, DTensor):
                    owner._parameters[name] = _part(parameter, policy.param_dtype)
        if policy.param_dtype is not None and args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            args = (args[0].to(policy.param_dtype), *args[1:])
        return forward(*args, **kwargs)
    finally:
        for owner, parameters in held:
            owner._parameters.update(parameters)


def _part(parameter: DTensor, dtype: torch.dtype | None) -> Any:
    part, mesh = parameter.to_local(), parameter.device_mesh
    if torch.is_grad_enabled() and part.requires_grad and mesh.size() > 1:
        part.register_hook(functools.partial(_mean, mesh.size(), _copies(mesh, parameter.placements)))
    return part.to(dtype or part.dtype)


def _mean(ranks: int, copies: list[dist.ProcessGroup], grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return None
    grad = (grad / ranks).contiguous()
    for group in copies:
        dist.all_reduce(grad, group=group)
    return grad
