"""The whole layer: route, run the chosen experts, and add the shared one."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils import checks
from ep_moe._utils.torch_compat import reshape_without_view
from ep_moe.moe.experts import Experts
from ep_moe.moe.quantized import QuantizedExperts
from ep_moe.moe.router import Router


class MoE(nn.Module):
    """A drop-in for a transformer's feed-forward block. `shared` is any module [T, H] -> [T, H] that all tokens use."""

    def __init__(self, router: Router, experts: Experts | QuantizedExperts, *, shared: nn.Module | None = None) -> None:
        super().__init__()
        if not isinstance(experts, (Experts, QuantizedExperts)):
            raise TypeError(f"experts is a {type(experts).__name__}, expected an ep_moe.Experts")
        for size in ("hidden_size", "num_experts"):
            if getattr(router, size) != getattr(experts, size):
                raise ValueError(f"{size} is {getattr(router, size)} in router but {getattr(experts, size)} in experts")
        self.router, self.experts, self.shared = router, experts, shared

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x [..., H] -> [..., H]. Where `mask` [...] is False or 0, a token is padding: not routed, and zero out."""
        dispatcher = self.experts.dispatcher
        with nullcontext() if dispatcher is None else dispatcher.checking_input(self.experts.device):
            checks.check_last_size("x", x, self.experts.hidden_size)
            tokens = x.reshape(-1, x.shape[-1])
            padding = None if mask is None else _padding(mask, x)
            if padding is not None:  # it may hold NaN, which would reach the weights' gradients
                tokens = tokens.masked_fill(padding, 0)
            if isinstance(self.router, Router):
                self.router._tracker.expect(x.shape[:-1], padding)
            ids, weights, _ = self.router(tokens)
        ids = ids if padding is None else ids.masked_fill(padding, -1)
        out, shared = with_shared(self.experts, self.shared, tokens, ids, weights)
        if self.shared is not None:
            checks.check_shape("the shared expert's output", shared, *out.shape)
            out = out + (shared if padding is None else shared.masked_fill(padding, 0))
        # Not a view: writing to one in place would drop the hook that FSDP puts on a module's output.
        return reshape_without_view(out, x.shape)


def with_shared(
    experts: nn.Module, shared: Callable[[Tensor], Tensor] | None, x: Tensor, ids: Tensor, weights: Tensor
) -> tuple[Tensor, Any]:
    """The outputs of the routed experts and of the shared one, which overlaps with the dispatch."""
    if shared is None:
        return experts(x, ids, weights), None
    # No overlap inside a wrapper, which may turn gradients off, or under torch.compile, which cannot trace a dispatch.
    dispatcher = experts.dispatcher if isinstance(experts, (Experts, QuantizedExperts)) else None
    if dispatcher is None or dispatcher.world == 1 or torch.compiler.is_compiling():
        return experts(x, ids, weights), shared(x)
    outputs: list[Tensor] = []
    out = experts(x, ids, weights, meanwhile=lambda: outputs.append(shared(x)))
    return out, outputs.pop()


def _padding(mask: Tensor, x: Tensor) -> Tensor:
    checks.check_shape("mask", mask, *x.shape[:-1])
    checks.check_operands(x=x, mask=mask)
    if mask.is_floating_point():  # an additive attention mask has 0 for real tokens, and would be read inverted
        checks.check_values(((mask == 0) | (mask == 1)).all(), "mask must be 1 for real tokens and 0 for padding")
    return torch.logical_not(mask).reshape(-1, 1)
