"""A model's tensors as the unsharded model has them: under its own keys, and with experts in logical order."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ep_moe._utils.modules import plain_name
from ep_moe.integrations._deepspeed_saving import master_of
from ep_moe.integrations.deepspeed import LOCAL_EXPERTS
from ep_moe.parallel.collectives import Group, world_group
from ep_moe.parallel.dtensor import full_tensor


def group_of(model: nn.Module) -> Group:
    """The ranks that hold `model` between them."""
    inside = (vars(module)["_training_group"] for module in model.modules() if "_training_group" in vars(module))
    return next(inside, world_group())


def logical_state(model: nn.Module) -> dict[str, Any]:
    """Split tensors are DTensors. All share their memory with the model."""
    state = {key: value for key, value in model.state_dict().items() if LOCAL_EXPERTS not in key}
    for path, module in deepspeed_experts(model).items():
        mesh = DeviceMesh.from_group(module.dispatcher.group, module.down_proj.device.type)
        for name, parameter in module.named_parameters(path):
            split = getattr(parameter, "allreduce", True) is False
            state[name] = DTensor.from_local(parameter.detach(), mesh, [Shard(0) if split else Replicate()])
    return {plain_name(key): value for key, value in state.items()}


def whole_value(tensor: Tensor, parameter: Tensor | None) -> Tensor:
    """Gather `parameter`'s entry in `logical_state`, in fp32 if DeepSpeed trains such a copy. Every rank calls it."""
    if parameter is None or (master := master_of(parameter)) is None:
        return full_tensor(tensor)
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
