"""Finds a program's tokens and state in a packed batch. Sequence s spans `starts[s]` to `starts[s + 1]`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import next_power_of_2
from ep_moe.kernels.common.runtime import launch, use_kernel

MAX_HEAD_DIM = 256  # a program holds a head's state in registers
MAX_HEADS = 2**16  # offsets within a chunk are int32
MAX_TOKENS = 2**30  # positions are int32


class Requests(NamedTuple):
    """Where sequences keep their states, and their lengths with the tokens of earlier steps."""

    slots: Tensor
    seq_lens: Tensor


def tile_of(width: int) -> int:
    return max(16, next_power_of_2(width))


def count_chunks(tokens: int, sequences: int, rows: int) -> int:
    """For any lengths: sequence s owns the chunks from `starts[s] // rows + s` on, and may leave one idle."""
    return tokens // rows + sequences


@triton.jit
def find_chunk(starts, sequences, chunk, ROWS: tl.constexpr):
    """Return the chunk's sequence, that sequence's start and length, and the chunk's first row in it."""
    sequence, end = 0, sequences
    while end - sequence > 1:
        middle = (sequence + end) // 2
        reached = tl.load(starts + middle) // ROWS + middle <= chunk
        sequence, end = tl.where(reached, middle, sequence), tl.where(reached, end, middle)
    start, length = span_of(starts, sequence)
    return sequence, start.to(tl.int64), length, (chunk - start // ROWS - sequence) * ROWS


@triton.jit
def span_of(starts, sequence):
    start = tl.load(starts + sequence)
    return start, tl.load(starts + sequence + 1) - start


@triton.jit
def find_slot(slots, seq_lens, num_slots, request, new_tokens):
    """Return the slot, whether it exists, and whether it holds earlier tokens of the request."""
    slot = tl.load(slots + request).to(tl.int64)
    # Through `where`, as Triton's interpreter turns a scalar comparison into integers when it broadcasts it.
    exists = tl.where((slot >= 0) & (slot < num_slots), True, False)
    return slot, exists, tl.where(tl.load(seq_lens + request) > new_tokens, exists, False)


def check_starts(name: str, starts: Tensor, tokens: int) -> None:
    if use_kernel(starts):  # one launch, where PyTorch takes seven
        holds = starts.new_empty((), dtype=torch.bool)
        launch(_check_starts_kernel, 1, starts, holds, starts, len(starts) - 1, tokens, BLOCK=512)
    else:
        holds = (starts[0] == 0) & (starts[-1] == tokens) & (starts.diff() >= 0).all()
    checks.check_values(holds, f"{name} must rise from 0 to {tokens}, the number of tokens, and never fall")


@triton.jit(do_not_specialize=["sequences", "tokens"], do_not_specialize_on_alignment=["starts"])
def _check_starts_kernel(holds, starts, sequences, tokens, BLOCK: tl.constexpr):
    ordered = (tl.load(starts) == 0) & (tl.load(starts + sequences) == tokens)
    for first in range(0, sequences, BLOCK):
        index = first + tl.arange(0, BLOCK)
        falls = tl.load(starts + index, index < sequences, 0) > tl.load(starts + index + 1, index < sequences, 0)
        ordered &= tl.sum(falls.to(tl.int32)) == 0
    tl.store(holds, ordered)
