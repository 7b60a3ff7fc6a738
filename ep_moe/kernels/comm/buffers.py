"""A box is a buffer of rows. It is either one local buffer for an all-to-all, or one buffer on every rank."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv

LINE = tl.constexpr(128)  # bytes. A row starts on a line, which is what a link moves at once.


class Layout:
    """The parts of a row, each a dtype and a width."""

    def __init__(self, *parts: tuple[torch.dtype, int]) -> None:
        self._parts, end = [], 0
        for dtype, width in parts:
            start = cdiv(end, dtype.itemsize)
            self._parts.append((dtype, width, start))
            end = (start + width) * dtype.itemsize
        self.row_bytes = max(cdiv(end, LINE.value), 1) * LINE.value

    @classmethod
    def of(cls, *matrices: Tensor) -> "Layout":
        return cls(*((matrix.dtype, matrix.shape[1]) for matrix in matrices))

    def new_box(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty(rows, self.row_bytes, dtype=torch.uint8)

    def views(self, box: Tensor, rows: int) -> list[Tensor]:
        """Each part [rows, width] of the first rows in a box of bytes."""
        box = box.view(-1)[: rows * self.row_bytes].view(rows, self.row_bytes)
        return [box.view(dtype)[:, start : start + width] for dtype, width, start in self._parts]


class Stops(NamedTuple):
    """Where each token's rows lie. Of a token's pairs that go to one rank, the first stands for all."""

    ranks: Tensor  # int32 [T, K]; -1 for the other pairs
    rows: Tensor  # int32 [T, K]


class Peers(NamedTuple):
    """What turns a pointer into this rank's box into one into another's."""

    distances: Tensor | None = None  # int64 [ranks], in lines
    failed: Tensor | None = None  # bool []: once it is set, nothing is written to a box, and what is read is NaN


@triton.jit
def row_pointer(part, stride, distances, rank, row, exists):
    offset = row.to(tl.int64) * stride
    if distances is not None:
        per_line: tl.constexpr = LINE * 8 // part.dtype.element_ty.primitive_bitwidth
        offset += tl.load(distances + rank, exists, other=0) * per_line
    return part + offset


@triton.jit
def unless_failed(count, failed):
    """How many to move: none after a failure."""
    if failed is not None:
        count = tl.where(tl.load(failed) == 0, count, 0)
    return count


@triton.jit
def nan_if_failed(values, failed):
    if failed is not None:
        values = tl.where(tl.load(failed) == 0, values, float("nan"))
    return values


@triton.jit
def row_and_block(WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """A program owns one block of one row's columns."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
