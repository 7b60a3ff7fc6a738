"""Refuses our adapter on the head in TRL's trainers, which multiply by `lm_head.weight` and never call the module."""

import functools
from types import ModuleType
from typing import Any

from torch import nn

from ep_moe._utils.imports import when_imported
from ep_moe.hf.compat import is_model
from ep_moe.moe.lora import adapter_of


def is_trl(trainer: object) -> bool:
    return any(base.__module__.startswith("trl.") for base in type(trainer).__mro__)


def has_adapted_head(model: nn.Module) -> bool:
    models: list[Any] = list(filter(is_model, model.modules()))
    return any((head := each.get_output_embeddings()) is not None and adapter_of(head) for each in models)


@functools.cache
def guard_trl() -> None:
    when_imported("transformers.trainer", _guard)


def _guard(module: ModuleType) -> None:
    initialize = module.Trainer.__init__

    @functools.wraps(initialize)
    def check_and_initialize(self: Any, model: Any = None, *args: Any, **kwargs: Any) -> None:
        if is_trl(self) and isinstance(model, nn.Module) and has_adapted_head(model):
            raise ValueError("TRL reads the weight of lm_head directly, so it would skip its adapter: leave that out")
        initialize(self, model, *args, **kwargs)

    module.Trainer.__init__ = check_and_initialize
