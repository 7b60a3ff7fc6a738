"""Registers functions as torch custom operators, and calls them directly where nothing needs the operator.

torch's dispatcher takes longer than a small batch's kernels. Only torch.compile, transforms and tensor subclasses must
go through it.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ep_moe._utils.checks import check_no_tangent
from ep_moe._utils.tensors import needs_grad
from ep_moe._utils.torch_compat import has_pending_values, in_dispatch_mode, in_func_transform
from ep_moe.kernels.common.runtime import backend

_P = ParamSpec("_P")
_T = TypeVar("_T")

_PLAIN = (Tensor, torch.nn.Parameter)


def needs_custom_op(*tensors: Tensor | None) -> bool:
    """True if a compiler, a transform or a special kind of tensor must see the call as one operator."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or in_func_transform()
        or in_dispatch_mode()
        or any(t is not None and (type(t) not in _PLAIN or _is_fake(t) or has_pending_values(t)) for t in tensors)
    )


def _is_fake(tensor: Tensor) -> bool:
    return tensor.is_meta and not backend().takes_meta


def custom_op(
    name: str, fake: Callable, backward: Callable | None = None, save: Callable = lambda ctx, inputs, output: None
) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """`torch.library.custom_op`, with its fake and its autograd formula, for a function of positional arguments.

    Eager calls on plain tensors skip the registered operator, and call the function or its `autograd.Function`.
    """

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        registered = torch.library.custom_op(f"ep_moe::{name}", function, mutates_args=())
        registered.register_fake(fake)
        with_grad: Callable = registered  # which refuses a backward pass that it has no formula for
        if backward:
            formula = refuse_tangents(backward)
            registered.register_autograd(formula, setup_context=save)
            with_grad = _autograd_function(name, function, save, formula).apply

        @functools.wraps(function)
        def call(*args: Any) -> Any:
            tensors = [argument for argument in args if isinstance(argument, Tensor)]
            if needs_custom_op(*tensors):
                return registered(*args)
            return with_grad(*args) if needs_grad(*tensors) else function(*args)  # type: ignore[call-arg]

        return call  # type: ignore[return-value]

    return decorate


def writes_into(*buffers: str) -> Callable[[Callable[_P, None]], Callable[_P, None]]:
    """Hide a function that fills `buffers`, its first arguments, from torch.compile. Eager calls stay direct."""

    def decorate(function: Callable[_P, None]) -> Callable[_P, None]:
        operator = torch.library.custom_op(f"ep_moe::{function.__name__}", function, mutates_args=buffers)

        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> None:
            if torch.compiler.is_compiling():
                operator(*args, **kwargs)
                return
            function(*args, **kwargs)
            # Autograd cannot see a kernel's writes, and would use a saved tensor that has since been overwritten.
            increment_version([buffer for buffer in args[: len(buffers)] if isinstance(buffer, Tensor)])

        return call

    return decorate


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """`Tensor.contiguous` for an optional operand."""
    return None if tensor is None else tensor.contiguous()


def refuse_tangents(backward: Callable) -> Callable:
    def formula(ctx: Any, *gradients: Any) -> Any:
        if isinstance(gradients[0], list):  # from a registered operator that returns a list
            gradients = tuple(gradients[0])
        for gradient in gradients:
            check_no_tangent("gradient", gradient)
        return backward(ctx, *gradients)

    return formula


def _autograd_function(name: str, function: Callable, save: Callable, backward: Callable) -> Any:
    def forward(ctx: Any, *args: Any) -> Any:
        output = function(*args)
        save(ctx, args, output)
        return tuple(output) if isinstance(output, list) else output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name.title().replace("_", ""), (torch.autograd.Function,), methods)
