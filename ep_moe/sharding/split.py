"""Finds a model's experts modules, ours or transformers', plans how each is split, and gives it its dispatcher."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from ep_moe.hf.experts import is_experts, per_expert_tensors, use_our_kernels
from ep_moe.moe import Experts, QuantizedExperts
from ep_moe.parallel import Dispatcher, Placements


class Split(NamedTuple):
    module: Any
    names: list[str]  # of its tensors whose first axis is the expert
    dispatcher: Dispatcher


def holds_experts(module: nn.Module) -> bool:
    """Whether it is an experts module, ours or transformers'."""
    return isinstance(module, Experts) or is_experts(module)


def find_experts(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected an nn.Module")
    for name, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            raise ValueError(
                f"{name or 'model'} is quantised: it cannot train, and is split by its `dispatcher` argument"
            )
    found = {name: module for name, module in model.named_modules() if holds_experts(module)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts: expected ep_moe.Experts, or a transformers model whose experts "
            "support `experts_implementation`"
        )
    return found


def plan_splits(
    model: nn.Module, dispatcher_for: Callable[[int], Dispatcher], placements: Placements | None = None
) -> list[Split]:
    """Changes nothing, so a model that cannot be split stays whole. `placements` are in the order of the modules."""
    dispatcher_for = functools.cache(dispatcher_for)
    splits, found = [], find_experts(model)
    if placements is not None and len(placements.layers) != len(found):
        raise ValueError(
            f"the placements are for {len(placements.layers)} layers, but the model routes in {len(found)}"
        )
    for layer, (path, module) in enumerate(found.items()):
        if getattr(module, "dispatcher", None) is not None:
            raise ValueError(f"the experts in {path or type(model).__name__} are already split")
        names = per_expert_tensors(module) if is_experts(module) else [name for name, _ in module.named_parameters()]
        num_experts = len(module.get_parameter("down_proj"))
        if placements is not None and placements.num_experts != num_experts:
            raise ValueError(
                f"the placements are for {placements.num_experts} experts, but the model has {num_experts}"
            )
        placement = None if placements is None else placements.layers[layer]
        dispatcher = dispatcher_for(num_experts).for_layer(f"{type(model).__name__}.{path}", placement)
        splits.append(Split(module, names, dispatcher))
    return splits


def plan_even_splits(model: nn.Module, group: dist.ProcessGroup, **options: Any) -> list[Split]:
    """For training, where each rank of `group` holds equally many experts. `options` are those of `Dispatcher`."""

    def dispatcher_for(num_experts: int) -> Dispatcher:
        check_even(num_experts, group.size())
        return Dispatcher(num_experts, group, **options)

    return plan_splits(model, dispatcher_for)


def check_even(num_experts: int, ep_size: int) -> None:
    if num_experts % ep_size:
        raise ValueError(f"ep_size is {ep_size}, expected a divisor of num_experts ({num_experts})")


def check_untied(model: nn.Module, splits: list[Split]) -> None:
    """Each experts module is split on its own, which would untie what it shares with another."""
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    of_experts = {parameter for split in splits for parameter in split.module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter in of_experts and owners[parameter] > 1:
            raise ValueError(f"{name} is tied to another module's: share the whole experts module instead")


def attach_dispatcher(module: Any, dispatcher: Dispatcher) -> None:
    use_our_kernels(module)
    module.dispatcher = dispatcher


def forbid_save_pretrained(model: nn.Module) -> None:
    """transformers would write one rank's experts, or adapters that it later ignores."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            vars(module).setdefault("save_pretrained", _refuse_to_save)


def _refuse_to_save(*args: object, **kwargs: object) -> None:
    raise RuntimeError("save_pretrained would lose experts or adapters: call ep_moe.export_pretrained on every rank")
