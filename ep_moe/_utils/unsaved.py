"""Keeps one tensor out of what autograd saves, for a caller that can get its values again in backward."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ep_moe._utils.torch_compat import checkpoint_takes_saved_tensors, current_saved_tensor_hooks, version_of

Restore = Callable[[Tensor], None]


def saves_for_backward() -> bool:
    """False without gradients, and under activation checkpointing, which keeps nothing."""
    return torch.is_grad_enabled() and not checkpoint_takes_saved_tensors()


def without_saving(function: Callable[[], Tensor], tensor: Tensor | None = None) -> tuple[Tensor, Restore | None]:
    """Run `function`, but do not keep `tensor`, or by default its result. The rest goes through any hooks around us.

    Returns the result, and if its backward pass needs the tensor, a function to give the values to before, contiguous.
    """
    pack, unpack = current_saved_tensor_hooks() or (with_version, unchanged)
    pending: list[_Saved] = []

    def hold(tensor: Tensor) -> _Saved:
        pending.append(_Saved(tensor.detach()))
        return pending[-1]

    def release(saved: _Saved) -> Tensor:
        if saved.view is None:
            return unpack(saved.value)
        value, saved.value = saved.value, None  # the graph may outlive its backward pass
        return saved.view(value)

    with saved_tensors_hooks(hold, release):
        result = function()
    dropped = []
    for saved in pending:
        saved.view = _view_of(result if tensor is None else tensor, saved.value)
        if saved.view is None:
            saved.value = pack(saved.value)
        else:
            saved.value = None
            dropped.append(saved)
    pending.clear()

    def restore(values: Tensor) -> None:
        for saved in dropped:
            saved.value = values

    return result, restore if dropped else None


@dataclass
class _Saved:
    value: Any
    view: Callable[[Tensor], Tensor] | None = None  # makes it from the restored values


def _view_of(base: Tensor, tensor: Tensor) -> Callable[[Tensor], Tensor] | None:
    if type(tensor) is not Tensor or tensor.untyped_storage() is not base.untyped_storage():
        return None
    shape, strides, offset = tensor.shape, tensor.stride(), tensor.storage_offset()
    if (tensor.dtype, shape, strides, offset) == (base.dtype, base.shape, base.stride(), base.storage_offset()):
        return lambda values: values
    if tensor.dtype == base.dtype and base.is_contiguous() and base.untyped_storage().nbytes() == base.nbytes:
        return lambda values: values.as_strided(shape, strides, values.storage_offset() + offset)
    return None


def with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor, version_of(tensor)


def unchanged(saved: tuple[Tensor, int]) -> Tensor:
    """Autograd leaves this check out for a tensor that a hook has packed."""
    if version_of(saved[0]) != saved[1]:
        raise RuntimeError("a tensor that backward needs has been modified by an inplace operation")
    return saved[0]
