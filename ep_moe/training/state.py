"""A model's tensors as the unsharded model has them: under its own keys, and with experts in logical order."""

import re
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ep_moe.integrations.deepspeed import LOCAL_EXPERTS
from ep_moe.parallel.agreement import Group, everyone

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


def plain_name(name: str) -> str:
    """Without the steps that torch.compile and the checkpoint wrapper add."""
    return _WRAPPERS.sub("", name)


def group_of(model: nn.Module) -> Group:
    """The ranks that hold `model` between them."""
    return getattr(model, "_training_group", everyone())


def logical_state(model: nn.Module) -> dict[str, Any]:
    """Split tensors are DTensors. All share their memory with the model."""
    state = {key: value for key, value in model.state_dict().items() if LOCAL_EXPERTS not in key}
    for path, module in deepspeed_experts(model).items():
        mesh = DeviceMesh.from_group(module.dispatcher.group, module.down_proj.device.type)
        for name, parameter in module.named_parameters(path):
            split = getattr(parameter, "allreduce", True) is False
            state[name] = DTensor.from_local(parameter.detach(), mesh, [Shard(0) if split else Replicate()])
    return {plain_name(key): value for key, value in state.items()}


def deepspeed_experts(model: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in model.named_modules() if hasattr(module, "expert_group_name")}


def check_can_load(model: nn.Module) -> None:
    if deepspeed_experts(model):
        raise ValueError("DeepSpeed keeps its own copy of the weights: load them before deepspeed.initialize")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device: call model.to_empty(device=...) before loading")
