"""A model's tensors as the unsharded model has them: under its own keys, and with experts in logical order."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe._utils.modules import plain_name
from ep_moe.moe.module_state import training_group
from ep_moe.parallel.collectives import Group, world_group
from ep_moe.parallel.dtensor import full_tensor

LOCAL_EXPERTS = "deepspeed_moe.experts.deepspeed_experts."  # in a state dict, DeepSpeed wants this and the slot
# Each parameter that DeepSpeed trains, with its fp32 master weights. Those are None under ZeRO, which shards them.
deepspeed_masters = WeakIdKeyDictionary()


def group_of(model: nn.Module) -> Group:
    """The ranks that hold `model` between them."""
    return training_group(model) or world_group()


def logical_state(model: nn.Module) -> dict[str, Any]:
    """Split tensors are DTensors. All share their memory with the model."""
    state = {key: value for key, value in model.state_dict().items() if LOCAL_EXPERTS not in key}
    for path, module in deepspeed_experts(model).items():
        mesh = DeviceMesh.from_group(module.dispatcher.group, module.down_proj.device.type)
        for name, parameter in module.named_parameters(path):
            split = getattr(parameter, "allreduce", True) is False
            state[name] = DTensor.from_local(parameter.detach(), mesh, [Shard(0) if split else Replicate()])
    return {plain_name(key): value for key, value in state.items()}


def full_value(tensor: Tensor, parameter: Any) -> Tensor:
    """Gather `parameter`'s entry in `logical_state`, from its master weights if it has any. Every rank calls it."""
    if parameter is None or parameter.itemsize > 2:
        return full_tensor(tensor)
    under_zero = hasattr(parameter, "get_full_hp_param")
    if (master := parameter.get_full_hp_param() if under_zero else deepspeed_masters.get(parameter)) is None:
        return full_tensor(tensor)
    # Where the caller has since written into the parameter, its own value counts.
    master, parameter = master.detach().view(parameter.shape), parameter.detach()
    master = torch.where(master.to(parameter.dtype) == parameter, master, parameter)
    return full_tensor(
        DTensor.from_local(master, tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else master
    )


def deepspeed_experts(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if hasattr(module, "expert_group_name")}


def check_can_load(model: nn.Module) -> None:
    if deepspeed_experts(model):
        raise ValueError("DeepSpeed keeps its own copy of the weights: load them before deepspeed.initialize")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device: call model.to_empty(device=...) before loading")
