"""Catches an optimizer that was built too early, and so would step without training what it should."""

import functools
import gc
from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

# Each is keyed weakly, and so keeps nothing alive.
_replaced = WeakIdKeyDictionary()
_added_beside = WeakIdKeyDictionary()  # for a frozen parameter, those that train in its place
_passed = WeakIdKeyDictionary()  # optimizers whose adapters were found to be trained


def refuse_optimizers_of(parameters: list[nn.Parameter]) -> None:
    _check_every_step()
    _replaced.update(dict.fromkeys(parameters).items())


def refuse_optimizers_without(model: nn.Module, adapters: list[nn.Parameter]) -> None:
    """Make an optimizer of the model's other parameters raise, unless `adapters` are trained too."""
    _check_every_step()
    added = WeakIdKeyDictionary(dict.fromkeys(adapters))
    _added_beside.update((parameter, added) for parameter in model.parameters() if parameter not in added)


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


@functools.cache
def _check_every_step() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *unused: object) -> None:
    if _replaced and any(parameter in _replaced for parameter in parameters_of(optimizer)):
        raise RuntimeError("this optimizer holds parameters that parallelize has replaced: build it after parallelize")
    if _added_beside and optimizer not in _passed:
        held = list(parameters_of(optimizer))
        for adapters in {id(added): added for added in map(_added_beside.get, held) if added}.values():
            if not any(parameter.requires_grad for parameter in held) or not _are_trained(adapters, optimizer):
                raise RuntimeError(
                    "this optimizer holds the model's old parameters and none of its adapters: build it after "
                    "add_lora, or whatever else added them"
                )
            _passed[optimizer] = None


def _are_trained(adapters: WeakIdKeyDictionary, optimizer: Optimizer) -> bool:
    def holds_one(optimizer: Optimizer) -> bool:
        return hasattr(optimizer, "param_groups") and any(p in adapters for p in parameters_of(optimizer))

    # They may have an optimizer of their own, and torch keeps no list of optimizers.
    return (
        holds_one(optimizer)
        or not any(adapter.requires_grad for adapter in adapters)
        or any(holds_one(other) for other in gc.get_objects() if issubclass(type(other), Optimizer))
    )
