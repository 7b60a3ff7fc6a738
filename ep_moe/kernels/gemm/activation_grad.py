"""The first GEMM of the backward pass, with everything elementwise in its epilogue.

With g = d_out @ down_proj[e] [R, F], a the activations (recomputed from the saved pre-activations) and s a row's
routing weight, it gives the pre-activations' gradient from s·g, the rows s·a that down_proj's gradient needs, and
the routing weight's gradient, the sum of g·a. That last identity is why the down projection's output is not saved.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, widen
from ep_moe.kernels.common.activations import Activation, activate
from ep_moe.kernels.common.pdl import pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel
from ep_moe.kernels.gemm.activation import gate_and_up
from ep_moe.kernels.gemm.blocks import column_parts, load_block, spans, store_block
from ep_moe.kernels.gemm.mainloop import GroupedGemm, count_tiles, find_tile, multiply
from ep_moe.kernels.gemm.tiles import HopperTiles


def linear_activation_grad(
    gemm: GroupedGemm,
    pre: Tensor,
    activation: Activation,
    weights: Tensor,
    row_pairs: Tensor,
    recomputed_pre: Tensor | None = None,
    overwrite: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return d_pre [R, 2F] in the weight's layout, the weighted activations [R, F], and d_weights [T, K] unrounded.

    Where `pre` has room for only the first rows, `recomputed_pre` [R, 2F] holds the others. d_pre takes that one's
    memory, or with `overwrite` that of `pre`, unless it is interleaved: a tile writes only what it has read itself.
    """
    num_rows, width = gemm.num_rows, gemm.weight.shape[1]
    spent = recomputed_pre if recomputed_pre is not None else pre if overwrite else None
    d_pre = pre.new_empty(num_rows, pre.shape[1]) if spent is None or activation.interleaved else spent
    weighted = pre.new_empty(num_rows, width)
    sources = [(0, len(pre), pre)] if len(pre) else []
    if recomputed_pre is not None:
        sources.append((len(pre), num_rows, recomputed_pre))
    grads = (d_pre, None) if activation.interleaved else gate_and_up(d_pre, activation)
    moved = weighted, *gate_and_up(sources[0][2] if sources else None, activation), *grads
    batches = gemm.batches(None, *moved)
    parts = ((batch.within(start, end), source) for batch, _ in batches for start, end, source in sources)
    if not use_kernel(pre) or not d_pre.numel():
        d_weights, gate_first = widen(weights.new_zeros(weights.shape)), replace(activation, interleaved=False)
        for part, source in parts:
            for expert, rows in spans(part.offsets):
                grad, scale = part.reference(expert, rows), weights.flatten()[row_pairs[rows], None]
                values, d_rows = gate_first.with_gradient(widen(source[rows]), grad * scale)
                d_pre[rows] = torch.stack(d_rows.chunk(2, 1), 2).flatten(1) if activation.interleaved else d_rows
                weighted[rows] = values * scale
                d_weights.view(-1)[row_pairs[rows]] = (grad * values).sum(1).to(d_weights.dtype)
        return d_pre, weighted, d_weights

    tiles = gemm.tiles(*moved, tall=False)
    partial_sums = weights.new_zeros(*weights.shape, cdiv(width, tiles.n), dtype=torch.float32)
    for part, source in parts:
        matrices = weighted, *gate_and_up(source, activation), *grads
        routing = row_pairs, weights.contiguous(), partial_sums
        if isinstance(tiles, HopperTiles):
            from ep_moe.kernels.gemm.hopper import launches

            launches.linear_activation_grad(matrices, part, routing, activation, tiles)
        else:
            epilogue = *matrices, *routing, activation.limit
            part.launch(_activation_grad_kernel, tiles, *epilogue, NAME=activation.name, INPUTS=activation.inputs)
    return d_pre, weighted, partial_sums.sum(2)


@triton.jit
def _activation_grad_kernel(
    d_out, weight, offsets, pairs, sizes, narrow, factor, factor_sizes,
    weighted, saved_gate, saved_up, d_gate, d_up, row_pairs, weights, partial_sums, limit,
    PLAN: tl.constexpr, NAME: tl.constexpr, INPUTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    COLUMNS: tl.constexpr = PLAN.n // PLAN.parts
    width = sizes.n
    stride = INPUTS * width
    tile_ends = count_tiles(offsets, sizes, PLAN)
    if tl.program_id(0) >= tl.max(tile_ends):
        return
    expert, span, row, column = find_tile(tl.program_id(0), tile_ends, offsets, sizes, PLAN)
    rows = row + tl.arange(0, PLAN.m)
    pair = tl.load(row_pairs + span[0] + tl.minimum(rows, span[1] - 1))
    scale = tl.load(weights + pair).to(tl.float32)[:, None]
    total = multiply(d_out, weight, pairs, sizes, narrow, factor, factor_sizes, expert, span, row, column, PLAN)
    grads = column_parts(total, PLAN.parts)
    d_weight = tl.zeros((PLAN.m,), tl.float32)
    for part in tl.static_range(PLAN.parts):
        first = column * PLAN.n + part * COLUMNS
        gate = load_block(saved_gate, (stride, 1), width, span, row, first, PLAN.m, COLUMNS)
        up = gate
        if INPUTS == 2:
            up = load_block(saved_up, (stride, 1), width, span, row, first, PLAN.m, COLUMNS)
        value, by_gate, by_up = activate(gate.to(tl.float32), up.to(tl.float32), limit, NAME)
        d_weight += tl.sum(grads[part] * value, 1)
        # This always selects `value`. Depending on the accumulator keeps Triton from recomputing it in another layout.
        value = tl.where(row >= 0, value, grads[part])
        store_block(weighted, width, width, span, row, first, value * scale)
        grad = grads[part] * scale
        if INPUTS == 2 and d_up is None:
            both = tl.interleave(grad * by_gate, grad * by_up)
            store_block(d_gate, stride, stride, span, row, 2 * first, both)
        else:
            store_block(d_gate, stride, width, span, row, first, grad * by_gate)
            if INPUTS == 2:
                store_block(d_up, stride, width, span, row, first, grad * by_up)
    tl.store(partial_sums + pair.to(tl.int64) * tl.cdiv(width, PLAN.n) + column, d_weight, rows < span[1])
