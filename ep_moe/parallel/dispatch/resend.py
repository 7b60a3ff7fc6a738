"""For long sequences: backward sends the tokens again, so that a layer need not save the rows that arrived.

A token goes to several ranks, so those rows are several times a rank's own tokens, which the router saves in any case.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.torch_compat import checkpoint_takes_saved_tensors
from ep_moe._utils.unsaved import Restore, saves_for_backward, without_saving
from ep_moe.kernels.experts.reuse import give_rows_to, giving_input
from ep_moe.parallel.dispatch.autograd import save_now
from ep_moe.parallel.dispatch.types import Dispatched, Exchange, Handle, SavedRouting


def run_in_less_memory(
    experts: Callable[[Dispatched], Tensor], here: Dispatched, sent: Tensor
) -> tuple[Tensor, Handle | None]:
    """`experts(here)`, and the handle for the combine, which alone may read it. `sent` [T, H] are our own tokens."""
    handle = here.handle
    assert handle is not None
    if here.expected_pairs is not None and handle.may_wait:  # room for the worst case would be as on one rank
        here = replace(here, max_pairs=int((here.ids >= 0).sum()), expected_pairs=None)
    if torch.is_grad_enabled() and checkpoint_takes_saved_tensors():
        # A recomputation ends at the last saved tensor. So it skips the experts' second GEMM, and the combine.
        handle = handle._replace(saved_routing=save_now(handle.routing))
    if not (handle.exchange.differentiable and saves_for_backward()) or here.scales is not None:
        return give_rows_to(experts(here)), handle
    with giving_input(here.x):
        out, restore = without_saving(lambda: experts(here), here.x)
    return _Resend.apply(handle.exchange, restore, give_rows_to(out), sent.detach(), *handle.routing), handle


class _Resend(torch.autograd.Function):
    """The identity. Every rank sends, whatever its own experts need."""

    @staticmethod
    def forward(ctx: Any, exchange: Exchange, restore: Restore | None, out: Tensor, *saved: Tensor) -> Tensor:
        ctx.exchange, ctx.restore = exchange, restore
        ctx.save_for_backward(*saved)
        return out.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        sent, *routing = (saved.contiguous() for saved in ctx.saved_tensors)  # a hook may have repacked them
        rows = ctx.exchange.dispatch_grad(SavedRouting(*routing), sent).wait()
        if ctx.restore is not None:
            ctx.restore(rows.contiguous())
        return None, None, d_out, *[None] * (1 + len(routing))
