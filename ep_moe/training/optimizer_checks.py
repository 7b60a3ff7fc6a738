"""Checks before each `optimizer.step()`, by torch's global hook, for mistakes that would train silently wrong.

One is an optimizer that was built too early, and so misses parameters. The other is a plain parameter beside those of a
parallelized model, whose gradient nothing averages. The tables here are keyed weakly, and keep no model alive.
"""

import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe.parallel.cpu_group import CpuGroup

_RULE = (
    "a parameter outside the parallelized model would drift apart between the ranks, as nothing averages its gradient. "
    "Make it part of the model, or pass parallelize the module that holds both"
)
_replaced = WeakIdKeyDictionary()  # parameters that `parallelize` has replaced
_added_beside = WeakIdKeyDictionary()  # for a frozen parameter, the adapters that train in its place
_passed = WeakIdKeyDictionary()  # optimizers whose adapters were found to be trained
_models: WeakKeyDictionary[nn.Module, CpuGroup] = WeakKeyDictionary()  # the parallelized ones, with their ranks
_wrappers: WeakKeyDictionary[nn.Module, WeakSet[nn.Module]] = WeakKeyDictionary()  # the modules around each
_averaged = WeakIdKeyDictionary()  # plain parameters whose gradients are known to be averaged


def watch_optimizers(model: nn.Module, cpus: CpuGroup, replaced: list[nn.Parameter]) -> None:
    """For a model that was just parallelized. An optimizer that holds any of `replaced` raises."""
    register_once(register_optimizer_step_pre_hook, _before_step)
    register_once(register_module_module_registration_hook, _note_wrapper)
    _models[model], _wrappers[model] = cpus, WeakSet([model])
    _replaced.update(dict.fromkeys(replaced).items())


def refuse_optimizers_without(model: nn.Module, adapters: list[nn.Parameter]) -> None:
    """Make an optimizer of the model's other parameters raise, unless `adapters` are trained too."""
    register_once(register_optimizer_step_pre_hook, _before_step)
    added = WeakIdKeyDictionary(dict.fromkeys(adapters))
    _added_beside.update((parameter, added) for parameter in model.parameters() if parameter not in added)


def note_averaged(parameters: list[Tensor]) -> None:
    _averaged.update(dict.fromkeys(parameters).items())


@functools.cache
def register_once(register: Callable, hook: Callable) -> None:
    register(hook)


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if torch.compiler.is_compiling():  # a forward pass that slices a ModuleList comes here
        return
    for wrappers in _wrappers.values():
        if child in wrappers:
            wrappers.add(parent)


def _before_step(optimizer: Optimizer, *unused: object) -> None:
    if _replaced and any(parameter in _replaced for parameter in _parameters_of(optimizer)):
        raise RuntimeError("this optimizer holds parameters that parallelize has replaced: build it after parallelize")
    if _added_beside and optimizer not in _passed:
        _check_adapters(optimizer)
    if _models:
        for group in optimizer.param_groups:
            if len({isinstance(p, DTensor) for p in group["params"] if p.requires_grad and p.grad is not None}) > 1:
                _turn_foreach_off(group)
        plain = [p for p in _parameters_of(optimizer) if not isinstance(p, DTensor) and p.requires_grad]
        if unknown := [parameter for parameter in plain if parameter not in _averaged]:
            _check_averaged(unknown, set(_parameters_of(optimizer)))


def _parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _check_adapters(optimizer: Optimizer) -> None:
    held = list(_parameters_of(optimizer))
    for adapters in {id(added): added for added in map(_added_beside.get, held) if added}.values():
        if not any(parameter.requires_grad for parameter in held) or not _are_trained(adapters, optimizer):
            raise RuntimeError(
                "this optimizer holds the model's old parameters and none of its adapters: build it after "
                "add_lora, or whatever else added them"
            )
        _passed[optimizer] = None


def _are_trained(adapters: WeakIdKeyDictionary, optimizer: Optimizer) -> bool:
    def holds_one(optimizer: Optimizer) -> bool:
        return hasattr(optimizer, "param_groups") and any(p in adapters for p in _parameters_of(optimizer))

    # They may have an optimizer of their own, and torch keeps no list of optimizers.
    return (
        holds_one(optimizer)
        or not any(adapter.requires_grad for adapter in adapters)
        or any(holds_one(other) for other in gc.get_objects() if issubclass(type(other), Optimizer))
    )


def _turn_foreach_off(group: dict[str, Any]) -> None:
    if group.get("foreach") or group.get("fused"):
        raise RuntimeError(
            "foreach and fused optimizers cannot take split and plain parameters in one group: give those that were "
            "added after parallelize a group of their own"
        )
    if "foreach" in group:
        group["foreach"] = False  # on a GPU it is the default


def _check_averaged(unknown: list[Tensor], held: set[Any]) -> None:
    """The user may average these gradients, so the test is whether the first ones agree between the ranks."""
    waiting: set[Any] = set()
    for model, cpus in list(_models.items()):
        # The outermost wrapper gives the longest names.
        named = [pair for wrapper in _wrappers[model] for pair in wrapper.named_parameters()]
        names: dict[Any, str] = {
            parameter: name for name, parameter in sorted(named, key=lambda pair: (len(pair[0]), pair[0]))
        }
        related = unknown if not held.isdisjoint(model.parameters()) else [p for p in unknown if p in names]
        if related:
            cpus.check_same({_RULE: [_describe(p, names.get(p, "a parameter")) for p in related]})
            waiting.update(parameter for parameter in related if parameter.grad is None)
    note_averaged([parameter for parameter in unknown if parameter not in waiting])


def _describe(parameter: Tensor, name: str) -> str:
    if parameter.grad is None:
        return f"{name} {list(parameter.shape)} without a gradient"
    value, gradient = (torch.linalg.vector_norm(t.detach().cpu().double()).item() for t in (parameter, parameter.grad))
    return f"{name} {list(parameter.shape)} of norm {value:.8g}, with a gradient of norm {gradient:.8g}"
