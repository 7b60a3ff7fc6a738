"""Saves adapters without the model, and loads them from our file or from PEFT's folder."""

import os
from pathlib import Path
from typing import TypeVar

from torch import Tensor, nn

from ep_moe._utils.modules import plain_name
from ep_moe._utils.rounding import cast_weight
from ep_moe._utils.torch_compat import children_of
from ep_moe.hf.files import check_shapes
from ep_moe.hf.origin import note_origin
from ep_moe.hf.packed_experts import packed_matrices
from ep_moe.hf.peft_format import base_of
from ep_moe.hf.routers import selection_biases
from ep_moe.moe.lora import LoRASettings
from ep_moe.parallel.collectives import all_gather_object, fail_together, is_first
from ep_moe.parallel.dtensor import fill_from
from ep_moe.sharding.split import find_experts
from ep_moe.sharding.state import adapter_names, check_can_load, full_value, group_of, logical_state
from ep_moe.training.adapters.add import (
    Ranks,
    adapter_settings,
    add_adapters,
    check_can_add,
    checked_settings,
    new_adapter,
    settings_of,
)
from ep_moe.training.adapters.base_check import BaseSample
from ep_moe.training.adapters.changes import changed_names, check_replaces_loaded, note_loaded
from ep_moe.training.adapters.from_peft import read_peft_folder
from ep_moe.training.adapters.targets import Modules
from ep_moe.training.tensor_files import read_tensors, write_tensors

_Model = TypeVar("_Model", bound=nn.Module)
# Version 1 holds only adapters. Up to version 2, those are the adapters of all experts and of nothing else.
_FORMAT, _VERSION = "ep_moe adapter file", 3


def save_adapters(path: str | os.PathLike, model: nn.Module) -> None:
    """Write the model's adapters to one safetensors file. Every rank calls it.

    The file also holds the other weights that were trained, and buffers such as the routers' selection biases.
    """
    group, tensors = group_of(model), {}
    if not (settings := adapter_settings(model)):
        raise ValueError(f"{type(model).__name__} has no adapters: call add_lora first")
    state, parameters = logical_state(model), {plain_name(name): p for name, p in model.named_parameters()}
    changed = {*adapter_names(model), *changed_names(model, all_buffers=True)}.intersection(state)
    for name in sorted(changed.union(*all_gather_object(changed, group))):
        gathered = full_value(state[name], parameters.get(name))
        if is_first(group):
            tensors[name] = gathered.to("cpu", copy=True)
    notes = {**settings, "moe_layers": len(find_experts(model)), "base": BaseSample(Modules(model))}
    with fail_together(group):
        if is_first(group):
            write_tensors(path, tensors, _FORMAT, _VERSION, **{key: str(value) for key, value in notes.items()})


def load_adapters(path: str | os.PathLike, model: _Model, *, check_base: bool = True) -> _Model:
    """Fill the model from `save_adapters`' file or a folder of PEFT's, adding adapters if it has none.

    Every rank calls it. What does not fit the model is refused before anything changes. So are adapters that were
    trained on other base weights, unless `check_base` is off. Returns the model.
    """
    with fail_together(group_of(model)):
        find_experts(model)
        check_can_load(model)
        modules, state, own = Modules(model), logical_state(model), settings_of(model)
        if Path(path).is_dir():
            (tensors, ranks, settings), (sample, base) = (
                read_peft_folder(Path(path), model, modules),
                base_of(Path(path)),
            )
        else:
            tensors, notes = read_tensors(path, _FORMAT, _VERSION)
            tensors, ranks, settings = _fit_file(path, tensors, notes, model, modules)
            sample, base = notes.get("base"), None
        if own is None:
            check_can_add(model)
        elif own != settings:
            dropout = f", with dropout {settings.dropout}" if settings.dropout else ""
            raise ValueError(
                f"'{path}' has rank {settings.rank} and alpha {settings.alpha}{dropout}, "
                f"but the model's adapters have {adapter_settings(model)}"
            )
        if packed := tensors.keys() & packed_matrices(model).keys():
            raise ValueError(
                f"'{path}' holds a trained {min(packed)}, which is packed in this model: load plain weights"
            )
        adapters = set(adapter_names(model))
        wanted = {name: tensor.shape for name, tensor in state.items() if name in tensors or name in adapters}
        for target, own_ranks in ranks.items() if own is None else ():
            lora = new_adapter(modules.by_path[target], own_ranks, settings, "meta")
            wanted |= {f"{modules.lora_prefix(target)}{name}": p.shape for name, p in lora.named_parameters()}
        check_shapes(f"'{path}'", {name: tensor.shape for name, tensor in tensors.items()}, wanted)
        check_replaces_loaded(f"'{path}'", model, tensors)
    note_origin(model)
    ours = BaseSample(modules)
    with fail_together(group_of(model)):
        if check_base:
            ours.check(f"'{path}'", sample, base, tensors)
    if own is None:
        add_adapters(model, modules, ranks, settings)
    selection_biases(model)  # makes them fp32
    state = logical_state(model)
    for name, tensor in tensors.items():
        fill_from(state[name], cast_weight(name, tensor, state[name].dtype))
    note_loaded(model, tensors)
    return model


def _fit_file(
    path: str | os.PathLike, tensors: dict[str, Tensor], notes: dict[str, str], model: nn.Module, modules: Modules
) -> tuple[dict[str, Tensor], Ranks, LoRASettings]:
    """As `read_peft_folder`, for what `save_adapters` wrote."""
    if all(name.startswith("module.") for name in tensors) and "module" not in children_of(model):
        tensors = {name.removeprefix("module."): tensor for name, tensor in tensors.items()}  # from a wrapper
    settings = checked_settings(int(notes["rank"]), float(notes["alpha"]), float(notes.get("dropout", 0)))
    if "moe_layers" not in notes:
        return tensors, dict.fromkeys(modules.experts, (settings.rank, settings.rank)), settings
    if int(notes["moe_layers"]) != len(modules.experts):
        raise ValueError(f"'{path}' is for {notes['moe_layers']} MoE layers, but the model has {len(modules.experts)}")
    ranks = {}
    for target in modules.experts | modules.by_path:
        prefix, names = modules.lora_prefix(target), ("gate_up_a", "down_a") if target in modules.experts else ("a",)
        if all(prefix + name in tensors for name in names):
            if target not in modules.experts:
                modules.check(target)
            ranks[target] = [tensors[prefix + name].shape[-2] for name in names]
    return tensors, ranks, settings
