"""The forward and backward passes behind `fused_experts`.

Forward saves only its inputs, the sort and the pre-activations [R, 2F] of R pairs. No [R, H] tensor outlives a pass.
Where R is only a worst case, it saves the pre-activations of fewer rows, and backward recomputes any others.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.common.ops import custom_op
from ep_moe.kernels.experts.gemv import gemv_experts, suits_gemv
from ep_moe.kernels.gemm.activation import linear_activation
from ep_moe.kernels.gemm.activation_grad import linear_activation_grad
from ep_moe.kernels.gemm.linear import linear
from ep_moe.kernels.gemm.mainloop import GroupedGemm
from ep_moe.kernels.gemm.tiles import gathers_on_hopper
from ep_moe.kernels.gemm.weight_grad import bias_grad, empty_weight_grad, weight_grad_into
from ep_moe.kernels.routing.rows import combine_into, spread_into
from ep_moe.kernels.routing.sort import Order, empty_order, sort_at_most

_Operands = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]  # x, gate_up, down and the two biases


def _empty_results(x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    ids, saved_rows = rest[3], rest[-1]
    return x.new_empty(x.shape), x.new_empty(saved_rows, gate_up.shape[1]), *empty_order(ids, down.shape[0])


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)  # or autograd would fill a gradient of zeros for the pre-activations
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:7], *output[1:])
    ctx.settings = inputs[7:12]


def _backward(ctx: Any, d_out: Tensor | None, *unused: None) -> tuple:
    if d_out is None:
        return (None,) * 13
    wanted = ctx.needs_input_grad
    # Under vmap or torch.export, forward may have saved no pre-activations. `_fused_backward` then recomputes them.
    arguments: tuple = d_out, *ctx.saved_tensors, *ctx.settings, wanted[:6]
    grads = iter(_fused_backward(*arguments))
    return tuple(next(grads) if want else None for want in wanted)


@custom_op("fused_experts", _empty_results, _backward, _save)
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
    expected_rows: int,
    saved_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the output, then what backward needs: the pre-activations and the sort."""
    pre, order = x.new_empty(saved_rows, gate_up.shape[1]), sort_at_most(ids, down.shape[0], num_rows)
    operands, activation = (x, gate_up, down, gate_up_bias, down_bias), Activation(name, limit, interleaved)
    return _grouped_gemms(operands, weights, order, activation, num_rows, expected_rows, pre), pre, *order


def fused_inference(
    operands: _Operands,
    weights: Tensor,
    ids: Tensor,
    activation: Activation,
    num_rows: int,
    expected_rows: int,
    add: Tensor | None,
) -> Tensor:
    """The output plus `add`, for an eager call without gradients. A token or two need no sort."""
    x, gate_up, down, gate_up_bias, down_bias = operands
    plain = activation.gated and not activation.interleaved and gate_up_bias is None and down_bias is None
    plain = plain and gate_up.is_contiguous() and down.is_contiguous() and down.numel() > 0
    if plain and num_rows == ids.numel() and suits_gemv(x, ids, down.shape[0]):
        return gemv_experts(x.contiguous(), gate_up, down, ids.contiguous(), weights.contiguous(), activation, add)
    order = sort_at_most(ids, down.shape[0], num_rows)
    out = _grouped_gemms(operands, weights, order, activation, num_rows, expected_rows, None)
    return out if add is None else out.add_(add)


def _grouped_gemms(
    operands: _Operands,
    weights: Tensor,
    order: Order,
    activation: Activation,
    num_rows: int,
    expected_rows: int,
    pre: Tensor | None,
) -> Tensor:
    x, gate_up, down, gate_up_bias, down_bias = operands
    offsets, positions, pairs = order
    if num_rows < pairs.numel():
        pairs = pairs[:num_rows]
    first = GroupedGemm(x, gate_up, offsets, pairs, weights.shape[1], expected_rows)
    hidden = linear_activation(first, gate_up_bias, activation, pre)
    out = x.new_empty(x.shape)
    second = GroupedGemm(hidden, down, offsets, expected_rows=expected_rows)
    combine_into(out, linear(second, down_bias), positions, offsets, weights)
    return out


def _empty_gradients(d_out: Tensor, *arguments: Any) -> list[Tensor]:
    inputs = [tensor for tensor, want in zip(arguments, arguments[-1], strict=False) if want]
    return [empty_weight_grad(tensor) if tensor.ndim == 3 else tensor.new_empty(tensor.shape) for tensor in inputs]


@custom_op("fused_experts_backward", _empty_gradients)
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
    num_rows: int,
    expected_rows: int,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The wanted gradients among those of x, gate_up, down, gate_up_bias, down_bias and weights."""
    want_x, want_gate_up, want_down, want_gate_up_bias, want_down_bias, want_weights = wanted
    d_x = d_gate_up = d_down = d_gate_up_bias = d_down_bias = None
    pre, offsets, pairs = pre.contiguous(), offsets.contiguous(), pairs.contiguous()  # a hook may have repacked them
    pairs, activation, recomputed_pre = pairs[:num_rows], Activation(name, limit, interleaved), None
    if len(pre) < num_rows:
        recomputed_pre = x.new_empty(num_rows, pre.shape[1])
        unsaved = GroupedGemm(x, gate_up, offsets, pairs, ids.shape[1], expected_rows).within(len(pre), num_rows)
        linear_activation(unsaved, gate_up_bias, activation, recomputed_pre)

    def rows_of(tokens: Tensor, weight: Tensor, copy: bool = False) -> GroupedGemm:
        """Only the Hopper kernels gather along the axis that a weight gradient sums. One copy is live at a time."""
        if not copy and gathers_on_hopper(tokens, weight, expected_rows):
            return GroupedGemm(tokens, weight, offsets, pairs, ids.shape[1], expected_rows)
        rows = tokens.new_empty(num_rows, tokens.shape[1])
        spread_into(rows, tokens, positions, offsets)
        return GroupedGemm(rows, weight, offsets, expected_rows=expected_rows)

    d_rows = rows_of(d_out, down.mT, copy=want_down_bias)
    d_pre, weighted, d_weights = linear_activation_grad(d_rows, pre, activation, weights, pairs, recomputed_pre)
    del recomputed_pre
    if want_down:
        d_down = empty_weight_grad(down)
        weight_grad_into(d_down.mT, weighted, d_rows)
    del weighted
    if want_down_bias:
        d_down_bias = bias_grad(d_rows.x, offsets, weights.flatten()[pairs.clamp(max=ids.numel() - 1)])
    del d_rows
    if want_weights and down_bias is not None:
        here = (ids >= 0) & (ids < len(down))
        with torch.autocast(x.device.type, enabled=False):
            d_weights += (d_out @ down_bias.T).gather(1, ids.where(here, 0).long()).where(here, 0)

    if want_gate_up:
        d_gate_up = empty_weight_grad(gate_up)
        weight_grad_into(d_gate_up, d_pre, rows_of(x, gate_up))
    if want_gate_up_bias:
        d_gate_up_bias = bias_grad(d_pre, offsets)
    if want_x:
        d_x = x.new_empty(x.shape)
        last = GroupedGemm(d_pre, gate_up.mT, offsets, expected_rows=expected_rows)
        combine_into(d_x, linear(last), positions, offsets, None)
    grads = (d_x, d_gate_up, d_down, d_gate_up_bias, d_down_bias, d_weights.to(weights.dtype) if want_weights else None)
    return [grad for grad in grads if grad is not None]
