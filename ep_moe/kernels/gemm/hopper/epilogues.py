"""The four Hopper GEMM kernels, which differ only in their epilogues. The portable ones explain the arithmetic."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.common.activations import activate, mark_capped
from ep_moe.kernels.gemm.blocks import halves
from ep_moe.kernels.gemm.hopper.loader import Sources
from ep_moe.kernels.gemm.hopper.pipeline import BOX_LAYOUT, read_saved, run, store_box
from ep_moe.kernels.gemm.hopper.schedule import BOX, Sizes

_kernel = gluon.jit(do_not_specialize=["stride", "width", "experts", "n", "k"])


class _Forward(NamedTuple):
    out: Any
    saved_gate: Any
    saved_up: Any
    bias: Any
    limit: Any


class _Backward(NamedTuple):
    weighted: Any
    d_gate: Any
    d_up: Any  # None if `d_gate` takes both in turn
    row_pairs: Any
    weights: Any
    partial_sums: Any
    limit: Any


@gluon.jit
def _store(matrix, tile, column, box, staging, stores):
    return store_box(matrix, tile.start, tile.length, tile.row, column, box, staging, stores)


@gluon.jit
def _add_bias(box, bias, first, width, STRIDE: gl.constexpr):
    column = first + gl.arange(0, BOX, gl.SliceLayout(0, box.type.layout))
    return box + gl.load(bias + column * STRIDE, column < width, 0.0).to(gl.float32)[None, :]


@gluon.jit
def _finish_linear(operands, sizes, tile, boxes, staging, stores, begun, GROUP: gl.constexpr, PLAN: gl.constexpr):
    for number in gl.static_range(len(boxes)):
        box, column = boxes[number][0], tile.column + number * BOX
        if operands[1] is not None:
            box = _add_bias(box, operands[1] + tile.expert.to(gl.int64) * sizes.n, column, sizes.n, 1)
        stores = _store(operands[0], tile, column, box, staging, stores)
    return stores


@_kernel
def linear_kernel(
    x, pairs, stride, width, weight, offsets, counter, experts, n, k, narrow, factor, scales, DECODE: gl.constexpr,
    out, bias, PLAN: gl.constexpr,
):  # fmt: skip
    sources = Sources(x, pairs, stride, width, weight, scales, narrow, factor, ())
    run(sources, offsets, counter, Sizes(experts, n, k), (out, bias), None, _finish_linear, DECODE, PLAN)


@gluon.jit
def _finish_weight_grad(operands, sizes, tile, boxes, staging, stores, begun, GROUP: gl.constexpr, PLAN: gl.constexpr):
    for number in gl.static_range(len(boxes)):
        box, row, column, height = boxes[number][0], tile.row, tile.column + number * BOX, sizes.k
        if PLAN.flipped:
            box, row, column, height = box.permute(1, 0), column, row, sizes.n
        stores = store_box(operands[0], tile.expert * height, height, row, column, box, staging, stores)
    return stores


@_kernel
def weight_grad_kernel(left, pairs, stride, width, right, offsets, counter, experts, n, k, out, PLAN: gl.constexpr):
    sources = Sources(left, pairs, stride, width, right, None, None, None, ())
    run(sources, offsets, counter, Sizes(experts, n, k), (out,), None, _finish_weight_grad, None, PLAN)


@gluon.jit
def _finish_activation(operands, sizes, tile, boxes, staging, stores, begun, GROUP: gl.constexpr, PLAN: gl.constexpr):
    INPUTS: gl.constexpr = len(boxes[0])
    STRIDE: gl.constexpr = 2 if PLAN.interleaved else 1
    width = sizes.n // INPUTS
    for number in gl.static_range(len(boxes)):
        gate, up, column = boxes[number][0], boxes[number][INPUTS - 1], tile.column // INPUTS + number * BOX
        if operands.bias is not None:
            bias = operands.bias + tile.expert.to(gl.int64) * sizes.n
            gate = _add_bias(gate, bias, column, width, STRIDE)
            if INPUTS == 2:
                up = _add_bias(up, bias + (1 if PLAN.interleaved else width), column, width, STRIDE)
        if operands.saved_gate is not None:
            gate, up = mark_capped(gate, up, operands.limit)
            stores = _store(operands.saved_gate, tile, column, gate, staging, stores)
            if INPUTS == 2:
                stores = _store(operands.saved_up, tile, column, up, staging, stores)
        value = activate(gate, up, operands.limit, PLAN.activation, PTX=True)[0]
        stores = _store(operands.out, tile, column, value, staging, stores)
    return stores


@_kernel
def activation_kernel(
    x, pairs, stride, width, weight, offsets, counter, experts, n, k, narrow, factor, scales, DECODE: gl.constexpr,
    out, saved_gate, saved_up, bias, limit, PLAN: gl.constexpr,
):  # fmt: skip
    sources = Sources(x, pairs, stride, width, weight, scales, narrow, factor, ())
    operands = _Forward(out, saved_gate, saved_up, bias, limit)
    run(sources, offsets, counter, Sizes(experts, n, k), operands, None, _finish_activation, DECODE, PLAN)


@gluon.jit
def _begin_activation_grad(operands, tile, ring, turn):
    """Ask for the routing weights a whole tile before they are needed."""
    rows = tile.row + gl.arange(0, BOX, gl.SliceLayout(1, BOX_LAYOUT))
    pair = gl.load(operands.row_pairs + tile.start + gl.minimum(rows, tile.length - 1))
    return pair, gl.load(operands.weights + pair), ring, turn


@gluon.jit
def _finish_activation_grad(
    operands, sizes, tile, boxes, staging, stores, begun, GROUP: gl.constexpr, PLAN: gl.constexpr
):
    pair, scale, ring, turn = begun
    scale = scale.to(gl.float32)[:, None]
    d_weight = gl.zeros([BOX], gl.float32, gl.SliceLayout(1, BOX_LAYOUT))
    for number in gl.static_range(len(boxes)):
        grad, column = boxes[number][0], tile.column + number * BOX
        gate, up = read_saved(ring, turn + number, GROUP, PLAN)
        value, by_gate, by_up = activate(gate, up, operands.limit, PLAN.activation, PTX=True)
        d_weight += gl.sum(grad * value, 1)
        grad *= scale
        d_gate, d_up = (grad * by_gate).to(staging.dtype), (grad * by_up).to(staging.dtype)
        stores = _store(operands.weighted, tile, column, value * scale, staging, stores)
        if PLAN.inputs == 2 and operands.d_up is None:
            left, right = halves(gl.join(d_gate, d_up).reshape(BOX, 2 * BOX))
            stores = _store(operands.d_gate, tile, 2 * column, left, staging, stores)
            stores = _store(operands.d_gate, tile, 2 * column + BOX, right, staging, stores)
        else:
            stores = _store(operands.d_gate, tile, column, d_gate, staging, stores)
            if PLAN.inputs == 2:
                stores = _store(operands.d_up, tile, column, d_up, staging, stores)
    sums = operands.partial_sums + pair.to(gl.int64) * gl.cdiv(sizes.n, PLAN.n) + tile.column // PLAN.n
    gl.store(sums, d_weight, tile.row + gl.arange(0, BOX, d_weight.type.layout) < tile.length)
    return stores


@_kernel
def activation_grad_kernel(
    d_out, pairs, stride, width, weight, offsets, counter, experts, n, k, narrow, factor, scales, DECODE: gl.constexpr,
    weighted, saved_gate, saved_up, d_gate, d_up, row_pairs, weights, partial_sums, limit, PLAN: gl.constexpr,
):  # fmt: skip
    saved = (saved_gate,) if saved_up is None else (saved_gate, saved_up)
    sources = Sources(d_out, pairs, stride, width, weight, scales, narrow, factor, saved)
    operands = _Backward(weighted, d_gate, d_up, row_pairs, weights, partial_sums, limit)
    sizes = Sizes(experts, n, k)
    run(sources, offsets, counter, sizes, operands, _begin_activation_grad, _finish_activation_grad, DECODE, PLAN)
