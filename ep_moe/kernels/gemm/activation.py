"""The first expert GEMM, with the activation in its epilogue.

x [T, H] gathered, weight [E, 2F, H] -> activations [R, F], and for training the pre-activations [R, 2F], gate first.
One accumulator holds matching gate and up columns, so pre-activations never make a round trip through memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.common.activations import Activation, activate, mark_capped
from ep_moe.kernels.common.ops import contiguous
from ep_moe.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import gpu_of, use_kernel
from ep_moe.kernels.gemm.blocks import column_parts, halves, spans, store_block
from ep_moe.kernels.gemm.mainloop import GroupedGemm, add_bias, count_tiles, find_tile, multiply
from ep_moe.kernels.gemm.tiles import HopperTiles


def gate_and_up(pre: Tensor | None, activation: Activation) -> tuple[Tensor | None, Tensor | None]:
    """The halves of a gate-first matrix, as separate views so that a tile's overhang never reaches the other."""
    if pre is None or not activation.gated:
        return pre, None
    gate, up = pre.unflatten(1, (2, -1)).unbind(1)
    return gate, up


def linear_activation(gemm: GroupedGemm, bias: Tensor | None, activation: Activation, pre: Tensor | None) -> Tensor:
    """Return the activations, and fill `pre` if it is given. It may have room for only the first rows."""
    out = gemm.x.new_empty(gemm.num_rows, gemm.weight.shape[1] // activation.inputs)
    saved = 0 if pre is None else len(pre)
    for batch, its_bias in gemm.batches(bias, out, *gate_and_up(pre if saved else None, activation)):
        if saved:
            _activate_into(out, pre, batch.within(0, saved), its_bias, activation)
        if saved < len(out):
            _activate_into(out, None, batch.within(saved, len(out)), its_bias, activation)
    return out


def _activate_into(
    out: Tensor, pre: Tensor | None, gemm: GroupedGemm, bias: Tensor | None, activation: Activation
) -> None:
    if not use_kernel(out):
        for expert, rows in spans(gemm.offsets):
            result = gemm.reference(expert, rows, bias)
            out[rows] = activation(result)
            if pre is not None:
                pre[rows] = _saved_reference(result, activation)
    elif out.numel():
        gated = activation.gated and not activation.interleaved
        outputs = (out, *gate_and_up(pre, activation))
        tiles = gemm.tiles(*outputs, gated=gated)
        bias = contiguous(bias)
        if isinstance(tiles, HopperTiles):
            from ep_moe.kernels.gemm.hopper import launches

            launches.linear_activation(outputs, gemm, bias, activation, tiles)
        else:
            epilogue = bias, activation.limit, out.shape[1], *outputs
            # Where other batches take Hopper's kernel, the sigmoid is that one's, so that a row has the same bits.
            ptx = gpu_of(out.device).runs_hopper_kernels
            constants: dict = {"NAME": activation.name, "INPUTS": activation.inputs, "PTX": ptx}
            gemm.launch(_activation_kernel, tiles, *epilogue, gated=gated, **constants)


def _saved_reference(pre: Tensor, activation: Activation) -> Tensor:
    if not activation.gated:
        return pre
    gate, up = activation.split(pre)
    if activation.limit is not None:
        gate = gate.masked_fill(gate > activation.limit, torch.inf)
        up = torch.where(up.abs() > activation.limit, up * torch.inf, up)
    return torch.cat([gate, up], 1)


@triton.jit
def _split_gate(total, bias, expert, column, width, PLAN: tl.constexpr, INPUTS: tl.constexpr):
    if bias is not None:
        bias += expert.to(tl.int64) * (INPUTS * width)
    if PLAN.gated:
        gate, up = halves(total)
        if bias is not None:
            gate = add_bias(gate, bias, width, column * (PLAN.n // 2))
            up = add_bias(up, bias + width, width, column * (PLAN.n // 2))
    else:
        if bias is not None:
            total = add_bias(total, bias, INPUTS * width, column * PLAN.n)
        if INPUTS == 2:
            gate, up = total.reshape(PLAN.m, PLAN.n // 2, 2).split()
        else:
            gate, up = total, total
    return gate, up


@triton.jit
def _activation_kernel(
    x, weight, offsets, pairs, sizes, narrow, factor, factor_sizes, bias, limit, width, out, saved_gate, saved_up,
    PLAN: tl.constexpr, NAME: tl.constexpr, INPUTS: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    COLUMNS: tl.constexpr = PLAN.n // INPUTS // PLAN.parts
    tile_ends = count_tiles(offsets, sizes, PLAN)
    if tl.program_id(0) >= tl.max(tile_ends):
        return
    expert, span, row, column = find_tile(tl.program_id(0), tile_ends, offsets, sizes, PLAN)
    total = multiply(x, weight, pairs, sizes, narrow, factor, factor_sizes, expert, span, row, column, PLAN)
    whole_gate, whole_up = _split_gate(total, bias, expert, column, width, PLAN, INPUTS)
    gates, ups = column_parts(whole_gate, PLAN.parts), column_parts(whole_up, PLAN.parts)
    for part in tl.static_range(PLAN.parts):
        first = (column * PLAN.parts + part) * COLUMNS
        gate, up = mark_capped(gates[part], ups[part], limit)
        if saved_gate is not None:
            store_block(saved_gate, INPUTS * width, width, span, row, first, gate)
        if saved_up is not None:
            store_block(saved_up, INPUTS * width, width, span, row, first, up)
        store_block(out, width, width, span, row, first, activate(gate, up, limit, NAME, PTX)[0])
