"""Exact mode's router and gated activation. The Engine and training both call them."""

import torch
from torch import Tensor

from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.common.runtime import use_kernel
from ep_moe.kernels.dense.gated import gated_activation
from ep_moe.kernels.dense.linear import exact_linear
from ep_moe.kernels.routing.topk import choose_experts
from ep_moe.moe.router import RouterConfig


def exact_routing(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    top_k: int,
    config: RouterConfig,
    id_dtype: torch.dtype,
    forced: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """For x [T, H]: fp32 logits [T, E], fp32 weights [T, K], and ids [T, K]."""
    logits = exact_linear(x, weight, bias, wide=True)
    weights, ids = choose_experts(_for_reference(logits), None, forced, top_k, *config, id_dtype)
    return logits, weights.float(), ids


def exact_gate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return gated_activation(_for_reference(gate), _for_reference(up), activation).to(gate.dtype)


def _for_reference(x: Tensor) -> Tensor:
    """A CPU's vector and scalar exponentials differ in their last bit, and a value's place decides between them."""
    return x if use_kernel(x) else x.double()
