"""Tells a layer that runs twice in one forward pass from a layer that runs in two passes.

Any module may be the model, and we first hear of it when a loss is asked for, which is too late for a hook. So a router
notes which module calls are on the stack.
"""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor, nn

_numbers = itertools.count()
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__

# The module calls that are running, outermost first: each module's id, and a number that is higher for a later call.
Stack = tuple[tuple[int, int], ...]


def running_calls() -> Stack:
    calls = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code is _MODULE_CALL:
            # The number lives in the frame, whose address is reused and which we must not keep alive.
            names = frame.f_locals
            module = names["self"]._modules.get("_orig_mod", names["self"])  # inside torch.compile's wrapper
            calls.append((id(module), names.setdefault("_ep_moe_call", next(_numbers))))
    return tuple(reversed(calls))


def with_call_of(owner: object, stack: Stack) -> Stack:
    """`stack` and a new call inside it."""
    return *stack, (id(owner), next(_numbers))


@torch.compiler.assume_constant_result
def seen_in_graph(state: Tensor, add: bool) -> bool:
    """Whether the graph that torch.compile is tracing has added this tensor before."""
    seen = vars(torch._guards.TracingContext.get()).setdefault("_ep_moe_seen", {})
    found = id(state) in seen
    if add:
        seen[id(state)] = state
    return found
