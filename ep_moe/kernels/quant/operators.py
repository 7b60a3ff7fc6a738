"""A linear layer and the local half of an MoE layer on packed weights, which are frozen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import autocast, needs_grad
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.common.ops import contiguous, custom_op, needs_custom_op
from ep_moe.kernels.common.runtime import gpu_of, use_kernel
from ep_moe.kernels.experts.gemv import suits_gemv
from ep_moe.kernels.experts.operators import check_lora, expected_and_saved_rows, most_rows
from ep_moe.kernels.gemm.activation import linear_activation
from ep_moe.kernels.gemm.linear import linear
from ep_moe.kernels.gemm.mainloop import GroupedGemm
from ep_moe.kernels.gemm.tiles import DecodingTiles
from ep_moe.kernels.quant.fp8_rows import Fp8Rows, quantize_rows
from ep_moe.kernels.quant.packed import PackedOperand
from ep_moe.kernels.quant.training import packed_forward, packed_training, packing
from ep_moe.kernels.quant.weight import QuantizedWeight, check_weight
from ep_moe.kernels.quant.weight_only import many_rows_tiles, multiply
from ep_moe.kernels.quant.widen import widened
from ep_moe.kernels.routing.rows import combine_into
from ep_moe.kernels.routing.sort import sort_at_most

# Up to this many rows for each matrix, the time goes to reading weights, and FP8 activations would gain nothing.
_FEW_TOKENS = 128
_FEW_ROWS_PER_EXPERT = 8

_WEIGHT_ONLY_ROWS = 28  # for each expert. With more, many experts need a second of that kernel's tiles.
_WIDENING_ROWS = 384  # for each matrix. From here on, widening it once costs less than decoding it for each tile.


def quantized_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, *, fp8_activations: bool = True
) -> Tensor:
    """x [..., in] @ weight [out, in].T + bias, in x's dtype. Differentiable in x and the bias.

    `fp8_activations` allows x to be rounded to FP8 where that is faster: on Hopper, for many 16-bit rows and an FP8
    weight in blocks of 128 by 128, in a call that needs no gradient.
    """
    check_linear(weight, bias)
    check_fp8_activations(fp8_activations)
    checks.check_last_size("x", x, weight.shape[1])
    x = autocast(x)
    checks.check_float("x", x)
    checks.check_operands(weight=weight.values, x=x, bias=bias)
    rows = x.reshape(-1, x.shape[-1])
    checks.check_range("the number of rows in x", rows.shape[0], 0, checks.MAX_PAIRS)
    rounds = fp8_activations and not needs_grad(x, bias)
    return _linear(rows, *_parts(weight), bias, rounds).view(*x.shape[:-1], weight.shape[0])


def quantized_experts(
    x: Tensor,
    gate_up_proj: QuantizedWeight,
    down_proj: QuantizedWeight,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    max_pairs: int | None = None,
    expected_pairs: int | None = None,
    lora: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
    lora_scale: float = 1.0,
    fp8_activations: bool = True,
    exact: bool = False,
) -> Tensor:
    """`fused_experts`, differentiable in all but the two matrices, of which it saves no widened copy.

    The two may differ in format. `fp8_activations` is as in `quantized_linear`, and also needs an expert width that is
    a multiple of 128, gate rows first, and neither `lora` nor `exact`.
    """
    limit = None if limit is None else float(limit)
    check_experts(gate_up_proj, down_proj, gate_up_bias, down_bias, Activation(activation, limit, interleaved))
    check_fp8_activations(fp8_activations)
    x = autocast(x)
    checks.check_routed(x, ids, weights)
    checks.check_shape("x", x, "tokens", down_proj.shape[1])
    checks.check_expert_count("the number of experts in gate_up_proj", gate_up_proj.shape[0])
    checks.check_operands(gate_up_proj=gate_up_proj.values, x=x)
    num_rows = most_rows(ids, max_pairs)
    expected, saved = expected_and_saved_rows(num_rows, expected_pairs)
    trains = needs_grad(x, weights, gate_up_bias, down_bias, *(lora or ()))
    if lora is None and not (trains or exact):
        matrices = *_parts(gate_up_proj), gate_up_bias, *_parts(down_proj), down_bias
        return _experts(x, ids, weights, *matrices, activation, limit, interleaved, num_rows, expected, fp8_activations)
    if lora is not None:
        check_lora(lora, x, gate_up_proj.shape, down_proj.shape)
    biases = [None if bias is None else bias.to(x.dtype) for bias in (gate_up_bias, down_bias)]
    tensors = x, gate_up_proj.values, down_proj.values, *biases, weights, *(lora or [None] * 4), ids
    settings = activation, limit, interleaved, float(lora_scale), num_rows, expected, saved if trains else 0
    arguments: tuple = *tensors, *settings, *packing(gate_up_proj, down_proj)
    return packed_training(*arguments) if trains and not needs_custom_op(*tensors) else packed_forward(*arguments)[0]


def takes_fp8_activations(x: Tensor, gate_up: QuantizedWeight, down: QuantizedWeight, num_rows: int) -> bool:
    experts, _, width = down.shape
    gains = num_rows > _FEW_ROWS_PER_EXPERT * experts and width % 128 == 0
    return gains and _suits_fp8_gemm(x, gate_up) and _suits_fp8_gemm(x, down)


def _suits_fp8_gemm(x: Tensor, weight: QuantizedWeight) -> bool:
    blocked = weight.format == "FP8" and weight.block_size == (128, 128)
    aligned = weight.shape[-1] % 16 == 0 and weight.values.data_ptr() % 16 == 0 and weight.values.numel() > 0
    return blocked and aligned and x.itemsize == 2 and use_kernel(x) and gpu_of(x.device).runs_hopper_kernels


def _suits_fp8_gemv(x: Tensor, ids: Tensor, *matrices: QuantizedWeight) -> bool:
    in_runs = all(
        weight.format == "FP8" and weight.block_size[1] % 16 == 0 and weight.shape[2] % 16 == 0 and weight.shape[2]
        for weight in matrices
    )
    return in_runs and suits_gemv(x, ids, matrices[0].shape[0]) and gpu_of(x.device).runs_hopper_kernels


def check_fp8_activations(allowed: bool) -> None:
    """A value such as "off" would count as true, and cost precision."""
    checks.check_choice("fp8_activations", allowed, (True, False))


def check_linear(weight: QuantizedWeight, bias: Tensor | None) -> None:
    check_weight("weight", weight, "out", "in")
    _check_bias("bias", bias, weight)


def check_experts(
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
) -> None:
    check_weight("down_proj", down, "experts", "hidden", "F")
    experts, hidden, width = down.shape
    check_weight("gate_up_proj", gate_up, experts, activation.inputs * width, hidden)
    checks.check_operands(gate_up_proj=gate_up.values, down_proj=down.values)
    _check_bias("gate_up_bias", gate_up_bias, gate_up)
    _check_bias("down_bias", down_bias, down)


def _check_bias(name: str, bias: Tensor | None, weight: QuantizedWeight) -> None:
    if bias is not None:
        checks.check_shape(name, bias, *weight.shape[:-1])
        checks.check_float(name, bias)
        checks.check_operands(**{"the weight": weight.values, name: bias})


def _parts(weight: QuantizedWeight) -> tuple[str, Tensor, Tensor, Sequence[int]]:
    return weight.format, weight.values, weight.scales, weight.block_size


def _save_linear(ctx: Any, inputs: tuple, output: Tensor) -> None:
    _, ctx.format, values, scales, ctx.block, bias, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(values, scales)


def _linear_backward(ctx: Any, d_out: Tensor) -> tuple:
    values, scales = ctx.saved_tensors
    d_x = _input_grad(d_out, ctx.format, values, scales, ctx.block) if ctx.needs_input_grad[0] else None
    d_bias = d_out.sum(0, dtype=torch.float32).to(ctx.bias_dtype) if ctx.needs_input_grad[5] else None
    return d_x, None, None, None, None, d_bias, None


def _empty_input_grad(d_out: Tensor, format: str, values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    return d_out.new_empty(d_out.shape[0], QuantizedWeight(format, values, scales, (block[0], block[1])).shape[1])


@custom_op("quantized_linear_backward", _empty_input_grad)
def _input_grad(d_out: Tensor, format: str, values: Tensor, scales: Tensor, block: Sequence[int]) -> Tensor:
    weight = QuantizedWeight(format, values.contiguous(), scales.contiguous(), (block[0], block[1]))
    with torch.autocast(d_out.device.type, enabled=False):
        return d_out @ widened(weight, d_out.dtype)


@custom_op(
    "quantized_linear",
    lambda x, _, values, *rest: x.new_empty(x.shape[0], values.shape[0]),
    _linear_backward,
    _save_linear,
)
def _linear(
    x: Tensor, format: str, values: Tensor, scales: Tensor, block: Sequence[int], bias: Tensor | None, fp8: bool
) -> Tensor:
    weight = QuantizedWeight(format, values, scales, (block[0], block[1]))
    x, bias = x.contiguous(), contiguous(bias)
    if fp8 and len(x) > _FEW_TOKENS and _suits_fp8_gemm(x, weight):
        from ep_moe.kernels.quant import fp8_hopper

        out = x.new_empty(len(x), weight.shape[0])
        fp8_hopper.multiply_into(out, quantize_rows(x), weight, bias)
        return out
    if len(x) < _WIDENING_ROWS or not values.numel():
        return multiply(x, weight, bias)
    expert = QuantizedWeight(format, values[None], scales[None], weight.block_size)
    offsets = torch.arange(0, len(x) + 1, len(x), dtype=torch.int32, device=x.device)
    return _grouped(x, expert, None if bias is None else bias[None], offsets, len(x))


@custom_op("quantized_experts", lambda x, *_: x.new_empty(x.shape))
def _experts(
    x: Tensor, ids: Tensor, weights: Tensor,
    up_format: str, up_values: Tensor, up_scales: Tensor, up_block: Sequence[int], up_bias: Tensor | None,
    down_format: str, down_values: Tensor, down_scales: Tensor, down_block: Sequence[int], down_bias: Tensor | None,
    name: str, limit: float | None, interleaved: bool, num_rows: int, expected_rows: int, fp8: bool,
) -> Tensor:  # fmt: skip
    gate_up = QuantizedWeight(up_format, up_values, up_scales, (up_block[0], up_block[1]))
    down = QuantizedWeight(down_format, down_values, down_scales, (down_block[0], down_block[1]))
    x, activation = x.contiguous(), Activation(name, limit, interleaved)
    layer = gate_up, down, up_bias, down_bias, activation
    if num_rows == ids.numel() and _suits_fp8_gemv(x, ids, gate_up, down):
        from ep_moe.kernels.quant.fp8_gemv_hopper import fp8_gemv_experts

        return fp8_gemv_experts(x, ids, weights, *layer)
    if fp8 and not interleaved and takes_fp8_activations(x, gate_up, down, expected_rows):
        return experts_on_fp8_rows(quantize_rows(x), x.dtype, ids, weights, *layer, num_rows)
    offsets, positions, pairs = sort_at_most(ids, down.shape[0], num_rows)
    rows = _grouped(x, gate_up, up_bias, offsets, expected_rows, activation, pairs[:num_rows], ids.shape[1])
    rows = _grouped(rows, down, down_bias, offsets, expected_rows)
    out = x.new_empty(x.shape)
    combine_into(out, rows, positions, offsets, weights)
    return out


def _grouped(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, offsets: Tensor, expected_rows: int,
    activation: Activation | None = None, pairs: Tensor | None = None, top_k: int = 1,
) -> Tensor:  # fmt: skip
    """Many rows take the 16-bit GEMMs, unless a weight-only kernel has tiles for them."""
    many = expected_rows > _WEIGHT_ONLY_ROWS * weight.shape[0] and x.itemsize == 2
    if many and many_rows_tiles(weight, expected_rows, x) is None:
        packed = PackedOperand(weight)
        gemm = GroupedGemm(x, packed.stand_in(x.dtype), offsets, pairs, top_k, expected_rows, packed=packed)
        if gemm.rows_per_expert >= _WIDENING_ROWS or isinstance(gemm.tiles(), DecodingTiles):
            return linear(gemm, bias) if activation is None else linear_activation(gemm, bias, activation, None)
    return multiply(x, weight, contiguous(bias), offsets, activation, pairs, top_k, expected_rows=expected_rows)


def experts_on_fp8_rows(
    x: Fp8Rows, dtype: torch.dtype, ids: Tensor, weights: Tensor, gate_up: QuantizedWeight, down: QuantizedWeight,
    up_bias: Tensor | None, down_bias: Tensor | None, activation: Activation, num_rows: int,
) -> Tensor:  # fmt: skip
    """`quantized_experts` on tokens that are FP8 already, where `takes_fp8_activations` allows it."""
    from ep_moe.kernels.quant import fp8_hopper

    if activation.interleaved or needs_grad(weights, up_bias, down_bias):
        raise ValueError("FP8 activations take neither interleaved gates nor gradients")
    experts, hidden, width = down.shape
    offsets, positions, _ = sort_at_most(ids, experts, num_rows)
    inputs, inner = x.spread(positions, offsets, num_rows), Fp8Rows.empty(x.values, num_rows, width)
    fp8_hopper.multiply_into(inner, inputs, gate_up, contiguous(up_bias), offsets, activation)
    del inputs
    rows = x.values.new_empty(num_rows, hidden, dtype=dtype)
    fp8_hopper.multiply_into(rows, inner, down, contiguous(down_bias), offsets)
    out = rows.new_empty(x.values.shape)
    combine_into(out, rows, positions, offsets, weights)
    return out
