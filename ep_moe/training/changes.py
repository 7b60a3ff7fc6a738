"""Knows which tensors training may have changed since `add_lora` froze the model, even if they are frozen again."""

import functools
from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe._utils.modules import plain_name
from ep_moe.hf.routers import selection_biases
from ep_moe.sharding.master_weights import is_optimized

_changed = WeakIdKeyDictionary()


def watch_changes(model: nn.Module) -> None:
    _note_every_step()
    for parameter in model.parameters():
        _changed.pop(parameter, None)


def note_changed(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        _changed[parameter] = None


def changed_names(model: nn.Module) -> list[str]:
    """Buffers and selection biases change without an optimizer, so all of them count."""
    biases = set(selection_biases(model).values())
    parameters = [
        name
        for name, p in model.named_parameters()
        if p.requires_grad or p in _changed or is_optimized(p) or p in biases
    ]
    return [plain_name(name) for name in (*parameters, *dict(model.named_buffers()))]


@functools.cache
def _note_every_step() -> None:
    register_optimizer_step_post_hook(_note_step)


def _note_step(optimizer: Optimizer, *unused: object) -> None:
    note_changed(p for group in optimizer.param_groups for p in group["params"] if p.grad is not None)
