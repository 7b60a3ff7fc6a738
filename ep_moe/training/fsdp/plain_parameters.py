"""Looks after the plain parameters that an optimizer holds beside those of a parallelized model."""

import functools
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
from ep_moe.training.stale_optimizers import parameters_of

_RULE = (
    "a parameter outside the parallelized model would drift apart between the ranks, as nothing averages its gradient. "
    "Make it part of the model, or pass parallelize the module that holds both"
)
_hosts: WeakKeyDictionary[nn.Module, CpuGroup] = WeakKeyDictionary()  # of the parallelized models
_wrappers: WeakKeyDictionary[nn.Module, WeakSet[nn.Module]] = WeakKeyDictionary()  # the modules around each
_cleared = WeakIdKeyDictionary()  # plain parameters that need no further look


def watch_optimizers(model: nn.Module, host: CpuGroup) -> None:
    _register_hooks()
    _hosts[model], _wrappers[model] = host, WeakSet([model])


def clear(parameters: list[Tensor]) -> None:
    """Their gradients are averaged."""
    _cleared.update(dict.fromkeys(parameters).items())


@functools.cache
def _register_hooks() -> None:
    register_module_module_registration_hook(_note_wrapper)
    register_optimizer_step_pre_hook(_before_step)


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if torch.compiler.is_compiling():  # a forward pass that slices a ModuleList comes here
        return
    for wrappers in _wrappers.values():
        if child in wrappers:
            wrappers.add(parent)


def _before_step(optimizer: Optimizer, *unused: object) -> None:
    if not _hosts:
        return
    for group in optimizer.param_groups:
        if len({isinstance(p, DTensor) for p in group["params"] if p.requires_grad and p.grad is not None}) > 1:
            _step_one_by_one(group)
    plain = [p for p in parameters_of(optimizer) if not isinstance(p, DTensor) and p.requires_grad]
    if unknown := [parameter for parameter in plain if parameter not in _cleared]:
        _compare(unknown, set(parameters_of(optimizer)))


def _step_one_by_one(group: dict[str, Any]) -> None:
    if group.get("foreach") or group.get("fused"):
        raise RuntimeError(
            "foreach and fused optimizers cannot take split and plain parameters in one group: give those that were "
            "added after parallelize a group of their own"
        )
    if "foreach" in group:
        group["foreach"] = False  # on a GPU it is the default


def _compare(unknown: list[Tensor], held: set[Any]) -> None:
    """Their owner may average them itself, so what decides is whether their first gradients agree."""
    waiting: set[Any] = set()
    for model, host in list(_hosts.items()):
        # The outermost wrapper gives the longest names.
        named = [pair for wrapper in _wrappers[model] for pair in wrapper.named_parameters()]
        names: dict[Any, str] = {
            parameter: name for name, parameter in sorted(named, key=lambda pair: (len(pair[0]), pair[0]))
        }
        related = unknown if not held.isdisjoint(model.parameters()) else [p for p in unknown if p in names]
        if related:
            host.check_same({_RULE: [_describe(p, names.get(p, "a parameter")) for p in related]})
            waiting.update(parameter for parameter in related if parameter.grad is None)
    clear([parameter for parameter in unknown if parameter not in waiting])


def _describe(parameter: Tensor, name: str) -> str:
    if parameter.grad is None:
        return f"{name} {list(parameter.shape)} without a gradient"
    value, gradient = (torch.linalg.vector_norm(t.detach().cpu().double()).item() for t in (parameter, parameter.grad))
    return f"{name} {list(parameter.shape)} of norm {value:.8g}, with a gradient of norm {gradient:.8g}"
