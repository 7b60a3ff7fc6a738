"""Loads and stores of a block of one expert's rows.

A `span` is (start, count): the expert's first row and its number of rows. Rows past the count read as zeros and are
not written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import widen


def spans(offsets: Tensor) -> list[tuple[int, slice]]:
    """For the references: each expert that has rows, with its rows."""
    ends = offsets.tolist()
    return [(e, slice(ends[e], ends[e + 1])) for e in range(len(ends) - 1) if ends[e + 1] > ends[e]]


def wide_matmul(left: Tensor, right: Tensor) -> Tensor:
    """For the references: a matmul that is not rounded, as in the kernels' accumulators."""
    with torch.autocast(left.device.type, enabled=False):
        return widen(left) @ widen(right)


@triton.jit
def load_span(offsets, expert):
    start = tl.load(offsets + expert).to(tl.int32)
    return start, tl.load(offsets + expert + 1).to(tl.int32) - start


@triton.jit
def grouped_order(index, rows, columns, GROUP):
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
def load_block(matrix, strides, width, span, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    addresses, inside = _addresses(matrix, strides, width, span, row, column, ROWS, COLUMNS)
    return tl.load(addresses, inside, other=0.0)


@triton.jit
def store_block(matrix, row_stride, width, span, row, column, block):
    addresses, inside = _addresses(matrix, (row_stride, 1), width, span, row, column, block.shape[0], block.shape[1])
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
