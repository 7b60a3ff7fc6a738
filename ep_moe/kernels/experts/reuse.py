"""Lets a caller give up a tensor [N, H] that the fused experts read, so that they free it or write over it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from ep_moe._utils.torch_compat import running_node
from ep_moe.kernels.common.ops import needs_custom_op

_OWNS_ROWS = "ep_moe owns its rows"
_given: ContextVar[Tensor | None] = ContextVar("the experts' input", default=None)


@contextmanager
def giving_input(x: Tensor) -> Iterator[None]:
    """Promise that one call of the experts reads x in this block, and that nothing keeps it, not even autograd."""
    token = _given.set(None if needs_custom_op(x) else x)  # a registered operator must not return its input
    try:
        yield
    finally:
        _given.reset(token)


def may_overwrite(x: Tensor) -> bool:
    """Only if x is all of its memory. An empty x may share its version with the saved routing."""
    is_given = not torch.compiler.is_compiling() and x is _given.get()
    return is_given and x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes > 0


def give_rows_to(out: Tensor) -> Tensor:
    """Promise that in backward nothing but the node that made `out` reads its gradient, or the tokens that it saved."""
    if out.grad_fn is not None:
        out.grad_fn.metadata[_OWNS_ROWS] = True  # type: ignore[index]
    return out


def owns_rows(d_out: Tensor) -> bool:
    return (node := running_node()) is not None and _OWNS_ROWS in node.metadata and d_out.is_contiguous()
