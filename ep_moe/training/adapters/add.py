"""`add_lora`: freezes a model, whole or split, and gives its modules adapters."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ep_moe._utils.checks import check_range
from ep_moe.hf.compat import turn_hub_kernels_off
from ep_moe.hf.experts import matrix_layout, matrix_shape, use_our_kernels
from ep_moe.hf.origin import note_origin
from ep_moe.hf.peft import has_peft, keep_adapters_training
from ep_moe.moe.lora import BaseLoRA, DenseLoRA, LoRA, LoRASettings, MatrixShape
from ep_moe.moe.module_state import state_of, training_group
from ep_moe.parallel.collectives import check_same, fail_together
from ep_moe.sharding.split import find_experts, forbid_save_pretrained
from ep_moe.training.adapters.changes import watch_changes
from ep_moe.training.adapters.targets import Modules, Targets
from ep_moe.training.adapters.trl_head import guard_trl, has_adapted_head
from ep_moe.training.fsdp.parameters import distribute_adapter
from ep_moe.training.optimizer_checks import refuse_optimizers_without, register_once

_Model = TypeVar("_Model", bound=nn.Module)
Ranks = Mapping[str, Sequence[int]]  # by the path of each module to adapt: one rank, or two for experts


def add_lora(model: _Model, rank: int, *, alpha: float | None = None, targets: Targets = "experts") -> _Model:
    """Freeze `model`, give its `targets` adapters that are scaled by `alpha / rank`, and return the model.

    `alpha` defaults to `rank`. "experts" adapts both matrices of every expert, and "all" also attention, shared experts
    and dense MLPs. A list names modules by the ends of their paths. Call it before or after `parallelize`, but before
    the first forward pass.
    """
    find_experts(model)
    with fail_together(training_group(model)):
        settings = checked_settings(rank, rank if alpha is None else alpha)
        check_can_add(model)
        modules = Modules(model)
        ranks = {path: [rank] * (1 + (path in modules.experts)) for path in modules.select(targets)}
    add_adapters(model, modules, ranks, settings)
    return model


def checked_settings(rank: int, alpha: float, dropout: float = 0.0) -> LoRASettings:
    check_range("rank", rank, 1)
    if not 0 < float(alpha) < math.inf:
        raise ValueError(f"alpha is {float(alpha)}, expected a positive number")
    return LoRASettings(rank, float(alpha), float(dropout))


def check_can_add(model: nn.Module) -> None:
    found = find_experts(model)
    if adapter_settings(model):
        raise ValueError(f"{type(model).__name__} already has adapters")
    if any(getattr(m, "dispatcher", None) is not None and state_of(m).expert_mesh is None for m in found.values()):
        raise ValueError("the experts are already split: add adapters before shard_experts or deepspeed.initialize")


def add_adapters(model: nn.Module, modules: Modules, ranks: Ranks, settings: LoRASettings) -> None:
    layout = zlib.crc32(repr((ranks, settings)).encode())
    check_same("the checksum of the adapters' targets, ranks and alpha", layout, training_group(model))
    note_origin(model)
    turn_hub_kernels_off(model)
    if not has_peft(model):  # PEFT has frozen all but what it trains
        model.requires_grad_(False)
    watch_changes(model)
    register_once(register_module_module_registration_hook, keep_adapters_training)
    added: list[nn.Parameter] = []
    for path, own_ranks in ranks.items():
        module = modules.by_path[path]
        weight = module.down_proj if path in modules.experts else module.weight
        # Drawn whole on the CPU, so that one seed gives the same adapters on any device and at any world size.
        lora = new_adapter(module, own_ranks, settings, "meta" if weight.is_meta else "cpu")
        distribute_adapter(lora, module, weight)
        if isinstance(lora, DenseLoRA):
            lora.attach(module)
        else:
            use_our_kernels(module)
            module.lora = lora
        added += lora.parameters()
    if has_adapted_head(model):
        guard_trl()
    forbid_save_pretrained(model)
    refuse_optimizers_without(model, added)


def new_adapter(module: Any, ranks: Sequence[int], settings: LoRASettings, device: str) -> BaseLoRA:
    if len(ranks) == 1:
        return DenseLoRA(MatrixShape(module.weight.shape[0], module.weight.shape[1], ranks[0]), settings, device)
    shapes = [matrix_shape(module, name) for name in matrix_layout(module)[:2]]
    first, down = (MatrixShape(shape[1], shape[2], rank) for shape, rank in zip(shapes, ranks, strict=True))
    return LoRA(shapes[0][0], first, down, settings, device)


def settings_of(model: nn.Module) -> LoRASettings | None:
    return next((LoRASettings(m.rank, m.alpha, m.dropout) for m in model.modules() if isinstance(m, BaseLoRA)), None)


def adapter_settings(model: nn.Module) -> dict[str, float] | None:
    """As checkpoints and adapter files record them. None if the model has no adapters."""
    settings = settings_of(model)
    return None if settings is None else {key: value for key, value in settings._asdict().items() if value}
