"""Catches an optimizer that was built before `parallelize`, and so would step without ever changing the model."""

import functools

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

_replaced = WeakIdKeyDictionary()  # empties itself, unless something still holds the parameters


def refuse_optimizers_of(parameters: list[nn.Parameter]) -> None:
    _check_every_step()
    _replaced.update(dict.fromkeys(parameters).items())


@functools.cache
def _check_every_step() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *unused: object) -> None:
    if _replaced and any(p in _replaced for group in optimizer.param_groups for p in group["params"]):
        raise RuntimeError("this optimizer holds parameters that parallelize has replaced: build it after parallelize")
