"""The backward pass behind `fused_experts`. It recomputes the pre-activations that forward did not save."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.common.ops import contiguous, custom_op
from ep_moe.kernels.experts.adapters import Adapter, a_grad, adapted, b_grad
from ep_moe.kernels.experts.reuse import owns_rows
from ep_moe.kernels.experts.trimming import places_of
from ep_moe.kernels.gemm.activation import linear_activation
from ep_moe.kernels.gemm.activation_grad import linear_activation_grad
from ep_moe.kernels.gemm.linear import linear
from ep_moe.kernels.gemm.mainloop import GroupedGemm, Packed
from ep_moe.kernels.gemm.tiles import gathers_on_hopper
from ep_moe.kernels.gemm.weight_grad import bias_grad, empty_weight_grad, weight_grad_into
from ep_moe.kernels.routing.rows import combine_into, spread_into


def empty_gradients(d_out: Tensor, *arguments: Any) -> list[Tensor]:
    wanted = [(index, arguments[index] if index else d_out) for index, want in enumerate(arguments[-2]) if want]
    return [empty_weight_grad(t) if index in (1, 2) else t.new_empty(t.shape) for index, t in wanted]


def gradients(
    d_out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    gate_up_a: Tensor | None,
    gate_up_b: Tensor | None,
    down_a: Tensor | None,
    down_b: Tensor | None,
    ids: Tensor,
    pre: Tensor,
    narrow: Tensor | None,
    offsets: Tensor,
    positions: Tensor,
    pairs: Tensor,
    name: str,
    limit: float | None,
    interleaved: bool,
    lora_scale: float,
    num_rows: int,
    expected_rows: int,
    wanted: Sequence[bool],
    is_last_use: bool,
    packed: Sequence[Packed | None] = (None, None),
) -> list[Tensor]:
    """The wanted gradients of the arguments from x to `down_b`. On its last use, `pre` may be overwritten.

    x, `pre`, `narrow` and `pairs` may have been trimmed to the rows that hold a token or a pair.
    """
    want_x, want_gate_up, want_down, want_gate_up_bias, want_down_bias, want_weights, *want_lora = wanted
    d_x = d_gate_up = d_down = d_gate_up_bias = d_down_bias = d_gate_up_a = d_gate_up_b = d_down_a = d_down_b = None
    pre, offsets, pairs = pre.contiguous(), offsets.contiguous(), pairs.contiguous()  # a hook may have repacked them
    narrow = contiguous(narrow)
    num_rows = min(num_rows, len(pairs))
    pairs, activation, recomputed_pre = pairs[:num_rows], Activation(name, limit, interleaved), None
    top_k, x_pairs = ids.shape[1], pairs
    if is_trimmed := len(x) < len(ids):
        x_rows = places_of((positions < offsets[-1]).any(1))[(pairs // top_k).clamp_(max=len(ids) - 1)]
        x_pairs = x_rows * top_k
    first = GroupedGemm(x, gate_up, offsets, x_pairs, top_k, expected_rows, packed=packed[0])
    first_lora = Adapter.beside(gate_up, gate_up_a, gate_up_b, lora_scale)
    second_lora = Adapter.beside(down, down_a, down_b, lora_scale)
    if len(pre) < num_rows:
        recomputed_pre = x.new_empty(num_rows, pre.shape[1])
        unsaved = adapted(first, first_lora, narrow).within(len(pre), num_rows)
        linear_activation(unsaved, gate_up_bias, activation, recomputed_pre)

    def rows_of(tokens: Tensor, weight: Tensor, copy: bool = False) -> GroupedGemm:
        """Hopper's kernels gather the rows themselves. The others' weight gradients need a copy in sorted order."""
        if not copy and gathers_on_hopper(tokens, weight, expected_rows):
            return GroupedGemm(tokens, weight, offsets, x_pairs if tokens is x else pairs, top_k, expected_rows)
        if tokens is x and is_trimmed:
            rows = x.index_select(0, x_rows)
        else:
            rows = tokens.new_empty(num_rows, tokens.shape[1])
            spread_into(rows, tokens, positions, offsets)
        return GroupedGemm(rows, weight, offsets, expected_rows=expected_rows)

    d_rows = rows_of(d_out, down.mT, copy=want_down_bias)._replace(packed=packed[1])
    d_rows = adapted(d_rows, second_lora and second_lora.transposed)
    d_pre, weighted, d_weights = linear_activation_grad(
        d_rows, pre, activation, weights, pairs, recomputed_pre, overwrite=is_last_use
    )
    del recomputed_pre
    if want_down:
        d_down = empty_weight_grad(down, x)
        weight_grad_into(d_down.mT, weighted, d_rows)
    if second_lora is not None and down_a is not None and down_b is not None:
        second = GroupedGemm(weighted, down, offsets, expected_rows=expected_rows)
        d_down_a = a_grad(down_a, second, d_rows) if want_lora[2] else None
        d_down_b = b_grad(down_b, second_lora.narrow(second), d_rows) if want_lora[3] else None
        del second
    del weighted
    if want_down_bias:
        d_down_bias = bias_grad(d_rows.x, offsets, weights.flatten()[pairs.clamp(max=ids.numel() - 1)])
    del d_rows
    if want_weights and down_bias is not None:
        here = (ids >= 0) & (ids < len(down))
        with torch.autocast(x.device.type, enabled=False):
            d_weights += (d_out @ down_bias.T).gather(1, ids.where(here, 0).long()).where(here, 0)

    last = GroupedGemm(d_pre, gate_up.mT, offsets, expected_rows=expected_rows, packed=packed[0])
    last = adapted(last, first_lora and first_lora.transposed)
    if narrow is not None and gate_up_a is not None and gate_up_b is not None:
        d_gate_up_a = a_grad(gate_up_a, first, last) if want_lora[0] else None
        d_gate_up_b = b_grad(gate_up_b, narrow, last) if want_lora[1] else None

    def gate_up_grad() -> Tensor:
        weight_grad_into(grad := empty_weight_grad(gate_up, x), d_pre, rows_of(x, gate_up))
        return grad

    if want_x:
        # The rows [R, H] are the peak. Beside them stands the weight's gradient or x, so the smaller if x is ours.
        reuses = is_last_use and owns_rows(d_out) and d_out.dtype == x.dtype
        if reuses and x.numel() > want_gate_up * gate_up.numel():
            d_gate_up = gate_up_grad() if want_gate_up else None
            x.data = x.new_empty(0)
        d_x = d_out if reuses else x.new_empty(d_out.shape)
        combine_into(d_x, linear(last), positions, offsets, None)
    if want_gate_up and d_gate_up is None:
        d_gate_up = gate_up_grad()
    if want_gate_up_bias:
        d_gate_up_bias = bias_grad(d_pre, offsets)
    grads = d_x, d_gate_up, d_down, d_gate_up_bias, d_down_bias, d_weights.to(weights.dtype) if want_weights else None
    return [grad for grad in (*grads, d_gate_up_a, d_gate_up_b, d_down_a, d_down_b) if grad is not None]


@custom_op("fused_experts_backward", empty_gradients)
def fused_backward(
    d_out: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, gate_up_bias: Tensor | None, down_bias: Tensor | None,
    weights: Tensor, gate_up_a: Tensor | None, gate_up_b: Tensor | None, down_a: Tensor | None, down_b: Tensor | None,
    ids: Tensor, pre: Tensor, narrow: Tensor | None, offsets: Tensor, positions: Tensor, pairs: Tensor,
    name: str, limit: float | None, interleaved: bool, lora_scale: float,
    num_rows: int, expected_rows: int, wanted: Sequence[bool], is_last_use: bool,
) -> list[Tensor]:  # fmt: skip
    return gradients(
        d_out, x, gate_up, down, gate_up_bias, down_bias, weights, gate_up_a, gate_up_b, down_a, down_b,
        ids, pre, narrow, offsets, positions, pairs, name, limit, interleaved, lora_scale,
        num_rows, expected_rows, wanted, is_last_use,
    )  # fmt: skip
