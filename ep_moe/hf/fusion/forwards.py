"""Puts a fused function in place of one module's `forward`. The class's own runs wherever ours might differ."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from ep_moe.hf.compat import checkpointed_like, own_forward
from ep_moe.moe.module_state import own_state


class FusedForward(NamedTuple):
    probed: Callable  # the class's `forward` at the time
    ours: Callable  # takes the module, the settings, and then the call's arguments
    settings: tuple


def replace_forward(module: nn.Module, ours: Callable, *settings: Any) -> None:
    own_state(module).forward = FusedForward(own_forward(type(module)), ours, settings)
    # A method, because torch.compile guards on the identity of any other callable, and would compile each layer anew.
    vars(module)["forward"] = MethodType(forward, module)


def fused_forward_of(module: nn.Module) -> FusedForward | None:
    """What a call of the module would run, if that is ours."""
    return _current(module) if getattr(vars(module).get("forward"), "__func__", None) is forward else None


def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    state = own_state(module)
    if torch.compiler.is_compiling() and args and _suits_graph(state.graph_tokens, args[0]):
        return _uncompiled_forward(module, *args, **kwargs)
    if (fused := _current(module)) is None:
        return type(module).forward(module, *args, **kwargs)

    def eager(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return fused.ours(module, *fused.settings, *args, **kwargs)

    ours = eager if state.graphs is None else functools.partial(state.graphs.run, eager)
    return checkpointed_like(type(module), ours)(module, *args, **kwargs)


_uncompiled_forward = torch.compiler.disable(forward)


def _suits_graph(max_tokens: int, x: Any) -> bool:
    """Compiled code is launched from Python too, so it would lose to the layer's CUDA graph."""
    return max_tokens > 0 and torch.is_grad_enabled() and x.numel() <= max_tokens * x.shape[-1]


def _current(module: nn.Module) -> FusedForward | None:
    """None while the module is being compiled, or once its class has another `forward` than the one that was probed."""
    if torch.compiler.is_compiling():
        return None
    fused = own_state(module).forward
    return fused if fused is not None and fused.probed is own_forward(type(module)) else None
