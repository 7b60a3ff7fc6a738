"""Tells a layer that runs twice in one forward pass from a layer that runs in two passes.

Any module may be the model, and we first hear of it when a loss is asked for, which is too late for a hook. So a router
notes which module calls are on the stack.
"""

import itertools

import torch
from torch import Tensor

from ep_moe._utils.torch_compat import notes_of_trace, running_module_calls

_numbers = itertools.count()

# The module calls that are running, outermost first: each module's id, and a number that is higher for a later call.
Stack = tuple[tuple[int, int], ...]


def running_calls() -> Stack:
    # The number lives in the frame, whose address is reused and which we must not keep alive.
    calls = [(id(module), names.setdefault("_ep_moe_call", next(_numbers))) for module, names in running_module_calls()]
    return tuple(reversed(calls))


def with_call_of(owner: object, stack: Stack) -> Stack:
    """`stack` and a new call inside it."""
    return *stack, (id(owner), next(_numbers))


@torch.compiler.assume_constant_result
def seen_in_graph(state: Tensor, add: bool) -> bool:
    """Whether the graph that torch.compile is tracing has added this tensor before."""
    seen = notes_of_trace().setdefault("_ep_moe_seen", {})
    found = id(state) in seen
    if add:
        seen[id(state)] = state
    return found
