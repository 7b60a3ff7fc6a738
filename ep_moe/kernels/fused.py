"""The forward and backward operators behind `fused_experts`.

Forward keeps only its inputs, the sort and the pre-activations [R, 2F]. Nothing of size [R, H] outlives a pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe.kernels._checks import check_values
from ep_moe.kernels.activations import Activation
from ep_moe.kernels.gemm.activation import linear_activation
from ep_moe.kernels.gemm.activation_grad import linear_activation_grad
from ep_moe.kernels.gemm.linear import linear
from ep_moe.kernels.gemm.product import Product
from ep_moe.kernels.gemm.tiles import copy_beats_gather
from ep_moe.kernels.gemm.weight_grad import bias_grad, empty_weight_grad, weight_grad
from ep_moe.kernels.rows import combine_into, spread_into
from ep_moe.kernels.sort import empty_order, sort_pairs


@torch.library.custom_op("ep_moe::fused_experts", mutates_args=())
def fused_forward(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    name: str,
    limit: float | None,
    interleaved: bool,
    num_rows: int,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the output, then what backward needs: the pre-activations and the sort."""
    offsets, positions, pairs = sort_pairs(ids, len(down))
    if num_rows < len(pairs):
        check_values(offsets[-1] <= num_rows, "more ids are in range than max_pairs allows")
    pre = x.new_empty(num_rows if training else 0, gate_up.shape[1])
    first = Product(x, gate_up, offsets, pairs[:num_rows], ids.shape[1])
    if copy_beats_gather(gate_up, num_rows):
        first = Product(x.new_empty(num_rows, x.shape[1]), gate_up, offsets)
        spread_into(first.x, x, positions, offsets)
    hidden = linear_activation(first, gate_up_bias, Activation(name, limit, interleaved), pre if training else None)
    del first
    out = x.new_empty(x.shape)
    combine_into(out, linear(Product(hidden, down, offsets), down_bias), positions, offsets, weights)
    return out, pre, offsets, positions, pairs


@fused_forward.register_fake
def _(x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, ids, _name, _limit, _interleaved, num_rows, training = rest
    pre = x.new_empty(num_rows if training else 0, gate_up.shape[1])
    return x.new_empty(x.shape), pre, *empty_order(ids, down.shape[0])


@torch.library.custom_op("ep_moe::fused_experts_backward", mutates_args=())
def _fused_backward(
    d_out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    pre: Tensor,
    offsets: Tensor,
    positions: Tensor,
    pairs: Tensor,
    name: str,
    limit: float | None,
    interleaved: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The wanted gradients among those of x, gate_up, down, gate_up_bias, down_bias and weights."""
    want_x, want_gate_up, want_down, want_gate_up_bias, want_down_bias, want_weights = wanted
    d_x = d_gate_up = d_down = d_gate_up_bias = d_down_bias = None
    pairs = pairs[: len(pre)]

    # The weight gradients sum over rows, and TMA cannot gather along that axis, so their operand is copied into
    # sorted order. One buffer of this size is live at a time, as it is in forward.
    rows = x.new_empty(len(pre), x.shape[1])
    spread_into(rows, d_out, positions, offsets)
    activation = Activation(name, limit, interleaved)
    d_pre, weighted, d_weights = linear_activation_grad(
        Product(rows, down.mT, offsets), pre, activation, weights, pairs
    )
    if want_down:
        d_down = weight_grad(rows, weighted, offsets, down)
    del weighted
    if want_down_bias:
        d_down_bias = bias_grad(rows, offsets, weights.flatten()[pairs.clamp(max=ids.numel() - 1)])
    if want_weights and down_bias is not None:
        here = (ids >= 0) & (ids < len(down))
        with torch.autocast(x.device.type, enabled=False):
            d_weights += (d_out @ down_bias.T).gather(1, ids.where(here, 0).long()).where(here, 0)

    if want_gate_up:
        spread_into(rows, x, positions, offsets)
        d_gate_up = weight_grad(d_pre, rows, offsets, gate_up)
    del rows
    if want_gate_up_bias:
        d_gate_up_bias = bias_grad(d_pre, offsets)
    if want_x:
        d_x = x.new_empty(x.shape)
        combine_into(d_x, linear(Product(d_pre, gate_up.mT, offsets)), positions, offsets, None)
    grads = (d_x, d_gate_up, d_down, d_gate_up_bias, d_down_bias, d_weights.to(weights.dtype) if want_weights else None)
    return [grad for grad in grads if grad is not None]


@_fused_backward.register_fake
def _(d_out: Tensor, *arguments: Any) -> list[Tensor]:
    inputs = [tensor for tensor, want in zip(arguments, arguments[-1], strict=False) if want]
    return [empty_weight_grad(tensor) if tensor.ndim == 3 else tensor.new_empty(tensor.shape) for tensor in inputs]


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient of zeros for the pre-activations
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:7], *output[1:])
    ctx.activation, ctx.num_rows, ctx.training = inputs[7:10], *inputs[10:]


def _backward(ctx: Any, d_out: Tensor | None, *unused: None) -> tuple:
    if d_out is None:
        return (None,) * 12
    wanted = ctx.needs_input_grad
    *inputs, pre, offsets, positions, pairs = ctx.saved_tensors
    if not ctx.training:  # vmap and torch.export can hide from forward that a backward pass will follow
        pre = fused_forward(*inputs, *ctx.activation, ctx.num_rows, True)[1]
    grads = iter(_fused_backward(d_out, *inputs, pre, offsets, positions, pairs, *ctx.activation, wanted[:6]))
    return tuple(next(grads) if want else None for want in wanted)


fused_forward.register_autograd(_backward, setup_context=_save)
