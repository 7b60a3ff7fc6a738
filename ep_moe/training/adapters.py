"""Adds LoRA to a model's experts, and saves and loads the adapters without the model."""

import math
import os
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe._utils.checks import check_range
from ep_moe._utils.modules import plain_name
from ep_moe._utils.rounding import cast_weight
from ep_moe._utils.torch_compat import children_of
from ep_moe.hf.experts import matrix_layout, use_our_kernels
from ep_moe.hf.files import check_shapes
from ep_moe.hf.origin import note_origin
from ep_moe.hf.routers import selection_biases
from ep_moe.moe.lora import LoRA
from ep_moe.moe.module_state import state_of
from ep_moe.parallel.collectives import all_gather_object, fail_together, is_first
from ep_moe.parallel.dtensor import fill_from
from ep_moe.sharding.split import find_experts, forbid_save_pretrained
from ep_moe.sharding.state import adapter_names, check_can_load, deepspeed_masters, full_value, group_of, logical_state
from ep_moe.training.fsdp.parameters import as_dtensor
from ep_moe.training.optimizer_checks import refuse_optimizers_without, register_once
from ep_moe.training.tensor_files import read_tensors, write_tensors

_Model = TypeVar("_Model", bound=nn.Module)
_FORMAT, _VERSION = "ep_moe adapter file", 2  # version 1 holds only adapters
_changed = WeakIdKeyDictionary()  # parameters that were stepped or loaded since `add_lora`, even if frozen again


def add_lora(model: _Model, rank: int, *, alpha: float | None = None) -> _Model:
    """Freeze `model`, give both matrices of every expert an adapter scaled by `alpha / rank`, and return the model.

    `alpha` defaults to `rank`. Call it before or after `parallelize`, but before the first forward pass.
    """
    check_range("rank", rank, 1)
    alpha = float(rank if alpha is None else alpha)
    if not 0 < alpha < math.inf:
        raise ValueError(f"alpha is {alpha}, expected a positive number")
    found = find_experts(model)
    if adapter_settings(model):
        raise ValueError(f"{type(model).__name__} already has adapters")
    if any(getattr(m, "dispatcher", None) is not None and state_of(m).expert_mesh is None for m in found.values()):
        raise ValueError("the experts are already split: add adapters before shard_experts or deepspeed.initialize")
    note_origin(model)
    model.requires_grad_(False)
    register_once(register_optimizer_step_post_hook, _note_step)
    for parameter in model.parameters():
        _changed.pop(parameter, None)
    for module in found.values():
        use_our_kernels(module)
        module.lora = _adapter_for(module, rank, alpha)
    forbid_save_pretrained(model)
    refuse_optimizers_without(model, [parameter for module in found.values() for parameter in module.lora.parameters()])
    return model


def save_adapters(path: str | os.PathLike, model: nn.Module) -> None:
    """Write the adapters of all experts to one safetensors file. Every rank calls it.

    The file also holds the other weights that were trained, and buffers such as the routers' selection biases.
    """
    group, tensors = group_of(model), {}
    if not (settings := adapter_settings(model)):
        raise ValueError(f"{type(model).__name__} has no adapters: call add_lora first")
    state, parameters = logical_state(model), {plain_name(name): p for name, p in model.named_parameters()}
    changed = {*adapter_names(model), *_changed_names(model)}.intersection(state)
    for name in sorted(changed.union(*all_gather_object(changed, group))):
        gathered = full_value(state[name], parameters.get(name))
        if is_first(group):
            tensors[name] = gathered.to("cpu", copy=True)
    with fail_together(group):
        if is_first(group):
            write_tensors(path, tensors, _FORMAT, _VERSION, **{key: str(value) for key, value in settings.items()})


def load_adapters(path: str | os.PathLike, model: _Model) -> _Model:
    """Fill the model from `save_adapters`' file, adding adapters if it has none. Returns the model."""
    with fail_together(group_of(model)):
        check_can_load(model)
        tensors, notes = read_tensors(path, _FORMAT, _VERSION)
        if all(name.startswith("module.") for name in tensors) and "module" not in children_of(model):
            tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}  # from a wrapper
        rank, alpha = int(notes["rank"]), float(notes["alpha"])
        settings = adapter_settings(model)
        if settings not in (None, {"rank": rank, "alpha": alpha}):
            raise ValueError(f"'{path}' has rank {rank} and alpha {alpha}, but the model's adapters have {settings}")
        wanted = {name: tensor.shape for name, tensor in logical_state(model).items() if name in tensors} | {
            plain_name(name): parameter.shape
            for prefix, module in find_experts(model).items()
            for name, parameter in LoRA(*_sizes(module), rank, alpha, "meta").named_parameters(_lora_path(prefix))
        }
        check_shapes(f"'{path}'", {name: tensor.shape for name, tensor in tensors.items()}, wanted)
    if settings is None:
        add_lora(model, rank, alpha=alpha)
    selection_biases(model)  # makes them fp32
    state = logical_state(model)
    for name, tensor in tensors.items():
        fill_from(state[name], cast_weight(name, tensor, state[name].dtype))
    _note_changed(parameter for name, parameter in model.named_parameters() if plain_name(name) in tensors)
    return model


def adapter_settings(model: nn.Module) -> dict[str, float] | None:
    return next(({"rank": m.rank, "alpha": m.alpha} for m in model.modules() if isinstance(m, LoRA)), None)


def _lora_path(experts_path: str) -> str:
    return f"{experts_path}.lora".lstrip(".")


def _sizes(module: Any) -> tuple[int, int, int, int]:
    *names, transposed = matrix_layout(module)
    first, down = (getattr(module, name).shape for name in names)
    inputs, outputs = (1, 2) if transposed else (2, 1)
    return down[0], first[inputs], first[outputs], down[inputs]


def _adapter_for(module: Any, rank: int, alpha: float) -> LoRA:
    device = module.down_proj.device
    # Drawn whole on the CPU, so that one seed gives the same adapters on any device and at any world size.
    lora = LoRA(*_sizes(module), rank, alpha, "meta" if device.type == "meta" else "cpu")
    if (mesh := state_of(module).expert_mesh) is None:
        return lora.to(device)
    for name, parameter in list(lora.named_parameters()):
        setattr(lora, name, as_dtensor(parameter, mesh, device, by_expert=True))
    return lora


def _changed_names(model: nn.Module) -> list[str]:
    """What training may have changed. Buffers and selection biases change without an optimizer, so all count."""
    biases = set(selection_biases(model).values())
    parameters = [
        name
        for name, p in model.named_parameters()
        if p.requires_grad or p in _changed or p in deepspeed_masters or p in biases
    ]
    return [plain_name(name) for name in (*parameters, *dict(model.named_buffers()))]


def _note_step(optimizer: Optimizer, *unused: object) -> None:
    _note_changed(p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)


def _note_changed(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        _changed[parameter] = None
