"""An optimizer's state, keyed by parameter name so that it fits the same model split in any other way.

torch's own helper takes a step to create missing state, which advances a fresh optimizer's step count.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ep_moe._utils.modules import plain_name
from ep_moe.sharding.state import deepspeed_experts

PREFIX = "optimizer/"


def describe_optimizer(model: nn.Module, optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The optimizer's tensors, keyed `optimizer/<parameter>/<entry>`, and a description of the rest."""
    groups = _named_groups(model, optimizer)
    tensors: dict[str, Tensor] = {}
    values: dict[str, Any] = {}
    for group in groups:
        for name, parameter in group.items():
            for entry, value in optimizer.state.get(parameter, {}).items():
                (tensors if isinstance(value, Tensor) else values)[f"{PREFIX}{name}/{entry}"] = value
    settings = [own | {"params": list(group)} for own, group in zip(optimizer.param_groups, groups, strict=True)]
    return tensors, {"kind": type(optimizer).__name__, "groups": settings, "values": values}


def empty_state(
    source: str, model: nn.Module, optimizer: Optimizer, description: dict[str, Any] | None, stored: dict[str, Any]
) -> dict[str, Tensor]:
    """Tensors to load the `stored` entries into, split as their parameters are."""
    groups = _named_groups(model, optimizer)
    if description is None:
        raise ValueError(f"{source} holds no optimizer")
    if description["kind"] != type(optimizer).__name__:
        raise ValueError(f"{source} holds the state of {description['kind']}, not of {type(optimizer).__name__}")
    if len(description["groups"]) != len(groups):
        raise ValueError(f"{source} has {len(description['groups'])} parameter groups, not {len(groups)}")
    for index, (saved, group) in enumerate(zip(description["groups"], groups, strict=True)):
        if differing := group.keys() ^ saved["params"]:
            raise ValueError(f"only one of {source} and the optimizer has {min(differing)} in its group {index}")

    parameters = {name: parameter.detach() for group in groups for name, parameter in group.items()}
    tensors = {}
    for key, entry in stored.items():
        if key.startswith(PREFIX):
            parameter, dtype = parameters[_split_key(key)[0]], entry.properties.dtype
            if not entry.size:
                tensors[key] = torch.empty((), dtype=dtype, device="cpu")
            elif entry.size == parameter.shape:
                tensors[key] = torch.empty_like(parameter, dtype=dtype)
            else:
                tensors[key] = parameter.new_empty(entry.size, dtype=dtype)
    return tensors


def restore_optimizer(
    model: nn.Module, optimizer: Optimizer, description: dict[str, Any], tensors: dict[str, Tensor]
) -> None:
    state: dict[str, dict[str, Any]] = {}
    for key, value in (tensors | description["values"]).items():
        name, entry = _split_key(key)
        state.setdefault(name, {})[entry] = value
    groups, named = [], _named_groups(model, optimizer)
    for saved, own, group in zip(description["groups"], optimizer.param_groups, named, strict=True):
        # These choose an implementation for this machine, so the new optimizer keeps its own.
        machine = {key: own[key] for key in ("foreach", "fused", "capturable", "param_names") if key in own}
        groups.append(saved | machine | {"params": list(group)})
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _split_key(key: str) -> tuple[str, str]:
    name, _, entry = key.removeprefix(PREFIX).rpartition("/")
    return name, entry


def _named_groups(model: nn.Module, optimizer: Optimizer) -> list[dict[str, nn.Parameter]]:
    if deepspeed_experts(model):
        raise ValueError("DeepSpeed holds this optimizer's state: use its engine's save_checkpoint and load_checkpoint")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}, expected a torch optimizer")
    names = {parameter: plain_name(name) for name, parameter in model.named_parameters()}
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise ValueError("the optimizer holds a parameter that the model does not: build it after parallelize")
    return [{names[parameter]: parameter for parameter in group["params"]} for group in optimizer.param_groups]
