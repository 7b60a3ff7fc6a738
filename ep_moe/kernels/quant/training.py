"""The passes of `fused_experts` on frozen, packed weights. No widened matrix outlives its GEMM.

The operators take the arguments of `fused_forward` and `fused_backward`, with each matrix's `values` in its place,
and then the rest of the two weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ep_moe.kernels.common.ops import custom_op
from ep_moe.kernels.experts.fused import empty_results, in_two_halves, run_backward, save_inputs, start_forward
from ep_moe.kernels.experts.fused_grad import empty_gradients, gradients
from ep_moe.kernels.quant.packed import PackedOperand
from ep_moe.kernels.quant.weight import QuantizedWeight

_PACKING = 5  # the last arguments: two scales, two formats, and the blocks


def packing(gate_up: QuantizedWeight, down: QuantizedWeight) -> tuple:
    return gate_up.scales, down.scales, gate_up.format, down.format, (*gate_up.block_size, *down.block_size)


def _unpacked(arguments: tuple) -> tuple[tuple, tuple[PackedOperand, ...]]:
    """From x on: the arguments for 16-bit weights, and their `packed`."""
    x, up_values, down_values, *rest, up_scales, down_scales, up_format, down_format, blocks = arguments
    gate_up = QuantizedWeight(up_format, up_values.contiguous(), up_scales.contiguous(), (blocks[0], blocks[1]))
    down = QuantizedWeight(down_format, down_values.contiguous(), down_scales.contiguous(), (blocks[2], blocks[3]))
    packed = PackedOperand(gate_up), PackedOperand(down)
    return (x, *(operand.stand_in(x.dtype) for operand in packed), *rest), packed


def _start(*arguments: Any) -> tuple[Any, Callable[[], None]]:
    plain, packed = _unpacked(arguments)
    return start_forward(*plain, packed=packed)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    up_scales, down_scales, *ctx.packing = inputs[-_PACKING:]
    save_inputs(ctx, inputs[:-_PACKING], output, up_scales, down_scales)


def _backward(ctx: Any, d_out: Tensor | None, *unused: None) -> tuple:
    def operator(tensors: tuple, settings: tuple) -> list[Tensor]:
        arguments = *tensors[:-2], *settings, *tensors[-2:], *ctx.packing
        return _packed_backward(*arguments)

    return run_backward(ctx, d_out, operator)


@custom_op("packed_experts", lambda *arguments: empty_results(*arguments[:-_PACKING]), _backward, _save)
def packed_forward(
    x: Tensor, up_values: Tensor, down_values: Tensor, up_bias: Tensor | None, down_bias: Tensor | None,
    weights: Tensor, up_a: Tensor | None, up_b: Tensor | None, down_a: Tensor | None, down_b: Tensor | None,
    ids: Tensor, name: str, limit: float | None, interleaved: bool, lora_scale: float,
    num_rows: int, expected_rows: int, saved_rows: int,
    up_scales: Tensor, down_scales: Tensor, up_format: str, down_format: str, blocks: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    results, finish = _start(
        x, up_values, down_values, up_bias, down_bias, weights, up_a, up_b, down_a, down_b,
        ids, name, limit, interleaved, lora_scale, num_rows, expected_rows, saved_rows,
        up_scales, down_scales, up_format, down_format, blocks,
    )  # fmt: skip
    finish()
    return results


packed_training = in_two_halves("PackedExperts", _start, _save, _backward)


@custom_op("packed_experts_backward", lambda *arguments: empty_gradients(*arguments[:-_PACKING]))
def _packed_backward(
    d_out: Tensor, x: Tensor, up_values: Tensor, down_values: Tensor, up_bias: Tensor | None, down_bias: Tensor | None,
    weights: Tensor, up_a: Tensor | None, up_b: Tensor | None, down_a: Tensor | None, down_b: Tensor | None,
    ids: Tensor, pre: Tensor, narrow: Tensor | None, offsets: Tensor, positions: Tensor, pairs: Tensor,
    name: str, limit: float | None, interleaved: bool, lora_scale: float,
    num_rows: int, expected_rows: int, wanted: Sequence[bool], is_last_use: bool,
    up_scales: Tensor, down_scales: Tensor, up_format: str, down_format: str, blocks: Sequence[int],
) -> list[Tensor]:  # fmt: skip
    plain, packed = _unpacked((
        x, up_values, down_values, up_bias, down_bias, weights, up_a, up_b, down_a, down_b,
        ids, pre, narrow, offsets, positions, pairs, name, limit, interleaved, lora_scale,
        num_rows, expected_rows, wanted, is_last_use, up_scales, down_scales, up_format, down_format, blocks,
    ))  # fmt: skip
    arguments: tuple = d_out, *plain, packed
    return gradients(*arguments)
