"""The weight-only quantised GEMM: out[rows of e] = activation(x[rows of e] @ weight[e].T + bias[e]).

x [rows or tokens, K], a packed weight [E, N, K], or [N, K] with no offsets. With `pairs`, row r is token
pairs[r] // top_k. The tile is computed transposed: the weight is then the operand that tensor cores take from
registers, where it is dequantised, and the few rows of a decode step fill their narrow side.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.common.activations import Activation, activate
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import gpu_of, use_kernel
from ep_moe.kernels.gemm.blocks import grouped_order, halves, spans, store_block, wide_matmul
from ep_moe.kernels.gemm.mainloop import count_tiles, find_tile
from ep_moe.kernels.gemm.tiles import Tiles
from ep_moe.kernels.quant.unpack import decoding_plan, load_weights, matrix_scale
from ep_moe.kernels.quant.weight import QuantizedWeight


@dataclass(frozen=True)
class _Tiles(Tiles):
    registers: int = 0  # a cap for each thread, to fit more programs on a multiprocessor

    @property
    def launch_options(self) -> dict[str, int]:
        capped = self.registers and torch.version.hip is None  # Triton has no such option for AMD's cards
        return super().launch_options | ({"maxnreg": self.registers} if capped else {})


# A step of Q4_K and Q6_K is one block of 256.
_FP32 = _Tiles(16, 32, 256, 4, 1)
_FEW = _Tiles(16, 64, 256, 4, 3)
_SOME = _Tiles(32, 64, 256, 4, 3)
_PORTABLE = _Tiles(32, 64, 256, 4, 2)

# Narrow codes take longer to decode than to read, and gain from a fourth program on each multiprocessor.
_FEW_NARROW = _Tiles(16, 64, 256, 4, 3, registers=128)
_FEW_SHORT_FP8 = _Tiles(16, 64, 128, 4, 4)
_MANY_NARROW = _Tiles(128, 128, 256, 8, 2)
_MANY = _Tiles(128, 128, 128, 8, 3)

# Of few_rows_hopper.py. Five and four programs fit on a multiprocessor.
_FEW_ROWS = _Tiles(8, 64, 256, 4, 3, registers=96)
_SOME_ROWS = _Tiles(16, 64, 256, 4, 3, registers=128)

_MANY_ROWS, _MANY_ROWS_RANGE = Tiles(256, 128, 128, 4, 5), (384, 1280)  # of many_rows_hopper.py, for each expert


def _choose_tiles(format: str, rows: int, experts: int, n: int, depth: int, x: Tensor) -> _Tiles:
    if x.itemsize == 4:
        return _FP32
    gpu, narrow = gpu_of(x.device), format not in ("FP8", "Q8_0")
    if rows <= max(8 * experts, 16):
        return _FEW_NARROW if narrow else _FEW_SHORT_FP8 if format == "FP8" and depth <= 2048 else _FEW
    if gpu.mma != "wgmma":
        return _PORTABLE
    if rows <= 40 * experts or 2 * cdiv(rows, 128) * cdiv(n, 128) <= gpu.multiprocessors:  # large tiles would idle
        return _SOME
    return _MANY_NARROW if narrow else _MANY


def _scale_words(weight: QuantizedWeight) -> int:
    """The 32-bit words of scales that 256 weights have. Zero for a weight that `few_rows_kernel` cannot read."""
    depth, group, row_bytes = weight.shape[-1], weight.block_size[1], weight.scales.shape[-1]
    if weight.format in ("FP8", "Q8_0", "Q6_K") or depth % 64 or row_bytes % 4:
        return 0
    if weight.format == "INT4" and 128 % group:
        return 0
    return {"MXFP4": 2, "NVFP4": 4}.get(weight.format, 64 * row_bytes // depth)


def _suits_hopper(weight: QuantizedWeight, x: Tensor) -> bool:
    aligned = x.data_ptr() % 16 == 0 and weight.values.data_ptr() % 16 == 0 and weight.scales.data_ptr() % 4 == 0
    return x.itemsize == 2 and aligned and gpu_of(x.device).runs_hopper_kernels and _scale_words(weight) > 0


def _suits_few_rows_kernel(weight: QuantizedWeight, rows: int, x: Tensor) -> bool:
    """It wins while most experts have a row, and few have more than one tile's."""
    experts, most = weight.shape[0], 8 if weight.format in ("Q4_K", "INT4", "NF4") else 4
    return experts <= rows <= most * experts and _suits_hopper(weight, x)


def many_rows_tiles(weight: QuantizedWeight, rows: int, x: Tensor) -> Tiles | None:
    """None where many_rows_hopper.py cannot run or does not pay, and for a linear layer, where it is not tuned."""
    (experts, n, depth), group = weight.shape, weight.block_size[1]
    # Each step needs scales of its own. Shorter rows or more scales would overfill shared memory.
    fits = weight.format != "Q4_K" and group <= 64 and depth >= 512 and _scale_words(weight) <= 8
    fits = fits and n % 16 == 0 and x.numel() < 2**35  # for TMA's stores, and as tokens are found by 32-bit offsets
    pays = experts > 1 and _MANY_ROWS_RANGE[0] * experts <= rows <= _MANY_ROWS_RANGE[1] * experts
    return _MANY_ROWS if fits and pays and _suits_hopper(weight, x) else None


class _Sizes(NamedTuple):
    experts: int
    n: int
    top_k: int
    block_rows: int


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    offsets: Tensor | None = None,
    activation: Activation | None = None,
    pairs: Tensor | None = None,
    top_k: int = 1,
    dtype: torch.dtype | None = None,
    expected_rows: int | None = None,
) -> Tensor:
    """`x` and `bias` are contiguous. The result has `dtype`, by default that of x. Tiles suit `expected_rows`."""
    experts, n, depth = (1, *weight.shape)[-3:]
    gated = activation is not None and activation.gated
    out = x.new_empty(len(x if pairs is None else pairs), n // 2 if gated else n, dtype=dtype)
    if not use_kernel(x):
        _reference(
            out, x if pairs is None else x[(pairs // top_k).clamp(max=len(x) - 1)], weight, bias, offsets, activation
        )
    elif out.numel():
        rows = expected_rows or len(out)
        interleaved, lanes = activation is not None and activation.interleaved, max(next_power_of_2(experts), 128)
        constants: dict[str, object] = {"gated": gated, "interleaved": interleaved, "expert_lanes": lanes}
        if offsets is not None and (ring := many_rows_tiles(weight, rows, x)):
            from ep_moe.kernels.quant import many_rows_hopper

            constants = {"gated": gated, "interleaved": interleaved}
            constants |= {"height": n, "top_k": top_k, "scale_words": _scale_words(weight)}
            many_rows_hopper.multiply_into(out, x, weight, bias, offsets, pairs, activation, ring, **constants)
            return out
        if offsets is not None and _suits_few_rows_kernel(weight, rows, x):
            from ep_moe.kernels.quant.few_rows_hopper import few_rows_kernel

            kernel, tiles = few_rows_kernel, _FEW_ROWS if rows <= 4 * experts else _SOME_ROWS
            sizes: tuple = experts, depth
            constants |= {"height": n, "top_k": top_k, "scale_words": _scale_words(weight)}
        else:
            kernel, tiles = _weight_only_kernel, _choose_tiles(weight.format, rows, experts, n, depth, x)
            sizes = len(out), _Sizes(experts, n, top_k, weight.block_size[0])
        row_tiles = min(len(out), (len(out) + experts * (tiles.m - 1)) // tiles.m)
        launch_pdl(
            kernel, row_tiles * cdiv(n, tiles.n), x,
            out, x, weight.values, weight.scales, bias, offsets, pairs, *sizes, activation and activation.limit,
            decoding_plan(tiles, weight, x, exact=False, **constants), activation and activation.name,
            **tiles.launch_options,
        )  # fmt: skip
    return out


def _reference(
    out: Tensor,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    offsets: Tensor | None,
    activation: Activation | None,
) -> None:
    if offsets is None:
        weight = replace(weight, values=weight.values[None], scales=weight.scales[None])
    for expert, rows in [(0, slice(None))] if offsets is None else spans(offsets):
        matrix = replace(weight, values=weight.values[expert], scales=weight.scales[expert])
        result = wide_matmul(x[rows], matrix.dequantize(x.dtype).T)
        if bias is not None:
            result += bias if offsets is None else bias[expert]
        out[rows] = result if activation is None else activation(result)


@triton.jit(do_not_specialize=["num_rows"])
def _weight_only_kernel(
    out, x, values, scales, bias, offsets, pairs, num_rows, sizes, limit,
    PLAN: tl.constexpr, NAME: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    index = tl.program_id(0)
    if offsets is None:
        expert, span = 0, (0, num_rows)
        row, column = grouped_order(index, tl.cdiv(num_rows, PLAN.m), tl.cdiv(sizes.n, PLAN.n), PLAN.group)
        row *= PLAN.m
    else:
        tile_ends = count_tiles(offsets, sizes, PLAN)
        if index >= tl.max(tile_ends):
            return
        expert, span, row, column = find_tile(index, tile_ends, offsets, sizes, PLAN)

    # A gated tile's second half holds the up rows. Rows past the weight's end repeat its last, and are not stored.
    COLUMNS: tl.constexpr = PLAN.n // 2 if PLAN.gated else PLAN.n
    width = sizes.n // 2 if PLAN.gated else sizes.n
    lane = tl.arange(0, PLAN.n)[:, None]
    n = tl.minimum(column * COLUMNS + lane % COLUMNS, width - 1)
    n = 2 * n + lane // COLUMNS if PLAN.interleaved else n + lane // COLUMNS * width
    weight_rows = tl.cast(expert, tl.int64) * sizes.n + n
    scale_rows = tl.cast(expert, tl.int64) * tl.cdiv(sizes.n, sizes.block_rows) + n // sizes.block_rows

    rows = row + tl.arange(0, PLAN.m)[:, None]
    exists, tokens = rows < span[1], span[0] + rows
    if pairs is not None:
        tokens = tl.load(pairs + tokens, exists, other=0) // sizes.top_k
    k = tl.arange(0, PLAN.k)[None, :]
    inputs = x + tokens.to(tl.int64) * PLAN.depth + k

    total = tl.zeros((PLAN.n, PLAN.m), tl.float32)
    for depth in range(0, PLAN.depth, PLAN.k):
        right = tl.load(inputs + depth, exists if PLAN.depth % PLAN.k == 0 else exists & (depth + k < PLAN.depth), 0.0)
        left = load_weights(values, scales, weight_rows, scale_rows, depth, PLAN).to(right.dtype)
        total = tl.dot(left, right.T, total, input_precision=PLAN.precision)

    if PLAN.format == "NVFP4":
        total *= matrix_scale(scales, weight_rows, PLAN)
    if bias is not None:
        total += tl.load(bias + weight_rows).to(tl.float32)
    result = total.T
    if PLAN.gated:
        gate, up = halves(result)
        result = activate(gate, up, limit, NAME)[0]
    elif NAME is not None:
        result = activate(result, result, limit, NAME)[0]
    store_block(out, width, width, span, row, column * COLUMNS, result)
