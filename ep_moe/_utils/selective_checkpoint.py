"""Selective activation checkpointing: recomputation takes the costly results from the forward pass.

torch's own watches every operator through a dispatch mode, which is slow, and cannot skip a transfer between ranks.
Here attention and the dispatch ask for their results instead.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ep_moe._utils.torch_compat import version_of
from ep_moe._utils.unsaved import unchanged, with_version

_T = TypeVar("_T")


def selective_checkpoint_contexts() -> tuple[AbstractContextManager, AbstractContextManager]:
    """A `context_fn` for torch's `checkpoint`. It keeps the results of attention, the dispatch and the combine."""
    results: list[Any] = []
    return _Pass(results, recomputes=False), _Pass(results, recomputes=True)


class _Pass(AbstractContextManager):
    """A recomputation can be entered again, by a second backward pass."""

    def __init__(self, results: list[Any], recomputes: bool) -> None:
        self.results, self.recomputes = results, recomputes

    def __enter__(self) -> None:
        self.indices, self._token = itertools.count(), _running.set(self)

    def __exit__(self, *unused: object) -> None:
        _running.reset(self._token)


_running: ContextVar[_Pass | None] = ContextVar("selective checkpoint", default=None)


def keeps_results() -> bool:
    return not torch.compiler.is_compiling() and _running.get() is not None and torch.is_grad_enabled()


def recomputes() -> bool:
    return (running := _running.get()) is not None and running.recomputes


def kept(compute: Callable[[], _T]) -> _T:
    """`compute()`, or in a recomputation what that gave in the forward pass. It must save nothing for backward."""
    if not keeps_results() or (running := _running.get()) is None:
        return compute()
    if not running.recomputes:
        running.results.append(compute())
    return running.results[next(running.indices)]


def kept_output(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`function(*inputs)`, which a recomputation skips. Of what it saves for backward, only the inputs are freed."""
    if not (keeps_results() and any(tensor.requires_grad for tensor in inputs)):
        return function(*inputs)
    inputs, computed = _SaveInputs.apply(*inputs), []

    def compute() -> tuple[Tensor, int]:
        with _saving_all_but(inputs):
            computed.append(output := function(*inputs))
        return output.detach(), version_of(output)

    output, version = kept(compute)
    if computed:
        return computed[0]
    if version_of(output) != version:  # the layer went on to change it in place
        with torch.no_grad():
            output = function(*inputs)
    # It needs a gradient, so that what follows saves its tensors again, and is a copy, which that may change.
    return output.detach().requires_grad_().clone()


def _saving_all_but(inputs: Sequence[Tensor]) -> AbstractContextManager:
    """Hides what autograd saves from the checkpoint. Views of `inputs` are made again from the recomputed ones."""
    node: Any = next(tensor.grad_fn for tensor in inputs if tensor.requires_grad)
    recomputed = functools.cache(lambda: node.saved_tensors)  # a checkpoint hands each out only once
    places = {(tensor.untyped_storage().data_ptr(), tensor.dtype): index for index, tensor in enumerate(inputs)}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        index = places.get((tensor.untyped_storage().data_ptr(), tensor.dtype))
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        if index is not None:
            return lambda: recomputed()[index].as_strided(*view)
        return functools.partial(unchanged, with_version(tensor.detach()))

    return saved_tensors_hooks(pack, lambda unpack: unpack())


class _SaveInputs(torch.autograd.Function):
    """The identity. It saves the same tensors in the forward pass and in the recomputation, as a checkpoint demands."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        outputs = [tensor.detach() for tensor in inputs]
        ctx.mark_non_differentiable(*itertools.compress(outputs, [not need for need in ctx.needs_input_grad]))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads
