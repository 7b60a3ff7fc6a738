"""Loads and stores of a block of one expert's rows, by TMA or by pointers.

A `span` is (start, count): the expert's first row and its number of rows. Rows past the count read as zeros and are
not written. With TMA the hardware enforces that, through Triton's ragged descriptors.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged, to_ragged_indices

from ep_moe.kernels._runtime import gpu_of, widen
from ep_moe.kernels.gemm.tiles import Tiles


def row_blocks(matrix: Tensor | None, tma: bool, rows: int, columns: int) -> Any:
    """What `load_block` and `store_block` take for this matrix."""
    return create_ragged_descriptor(matrix, [rows, columns]) if tma and matrix is not None else matrix


def count_programs(tiles: Tiles, most_tiles: int, device: torch.device) -> int:
    return min(most_tiles, gpu_of(device).multiprocessors) if tiles.persistent else most_tiles


def spans(offsets: Tensor) -> list[tuple[int, slice]]:
    """For the twins: each expert that has rows, with its rows."""
    ends = offsets.tolist()
    return [(e, slice(ends[e], ends[e + 1])) for e in range(len(ends) - 1) if ends[e + 1] > ends[e]]


def wide_product(left: Tensor, right: Tensor) -> Tensor:
    """For the twins: a product that is not rounded, as in the kernels' accumulators."""
    with torch.autocast(left.device.type, enabled=False):
        return widen(left) @ widen(right)


@triton.jit
def load_span(offsets, expert):
    start = tl.load(offsets + expert).to(tl.int32)
    return start, tl.load(offsets + expert + 1).to(tl.int32) - start


@triton.jit
def grouped_order(index, rows, columns, GROUP: tl.constexpr):
    """The (row, column) of tile `index`, walking down bands of GROUP rows."""
    first = index // (GROUP * columns) * GROUP
    height = tl.minimum(rows - first, GROUP)
    index %= GROUP * columns
    return first + index % height, index // height


@triton.jit
def _addresses(matrix, strides, width, span, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    addresses = matrix + (span[0] + rows).to(tl.int64) * strides[0] + columns.to(tl.int64) * strides[1]
    return addresses, (rows < span[1]) & (columns < width)


@triton.jit
def load_block(matrix, strides, width, span, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        block = load_ragged(matrix, span[0], span[1], [row, column])
    else:
        addresses, inside = _addresses(matrix, strides, width, span, row, column, ROWS, COLUMNS)
        block = tl.load(addresses, inside, other=0.0)
    return block


@triton.jit
def store_block(matrix, row_stride, width, span, row, column, block, TMA: tl.constexpr):
    if TMA:  # not store_ragged, which fails in the interpreter
        outer, middle, inner = to_ragged_indices(span[0], span[1], row)
        block = block.to(matrix.dtype).reshape(1, 1, block.shape[0], block.shape[1])
        matrix.store([outer, middle, inner, column], block)
    else:
        addresses, inside = _addresses(
            matrix, (row_stride, 1), width, span, row, column, block.shape[0], block.shape[1]
        )
        tl.store(addresses, block, inside)


@triton.jit
def halves(block):
    """The left and right halves. In a tensor-core accumulator this moves no data."""
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def column_parts(block, PARTS: tl.constexpr):
    if PARTS == 1:
        parts = (block,)
    else:
        left, right = halves(block)
        parts = column_parts(left, PARTS // 2) + column_parts(right, PARTS // 2)
    return parts
