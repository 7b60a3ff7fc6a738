"""Split-KV: how a decode divides its keys among workers, on the device, and reduces their partial results.

The key tiles of all requests are laid end to end, and each worker takes an equal range of them: its split. One long
request then fills the card, and a ragged batch is balanced. Only a split's first and last requests can continue in
other splits, so two partial results for each worker are enough, whatever the batch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.attention import softmax
from ep_moe.kernels.common.pdl import launch_pdl, pdl_wait

LANES = tl.constexpr(256)  # requests that are looked at together
_SETUP = tl.constexpr(2)  # what loading a request's queries and storing its result cost, in tiles
_SMALLEST_SPLIT = tl.constexpr(2)


class Results(NamedTuple):
    out: Tensor  # [B, rows, r]
    lse: Tensor  # [B, rows]
    partial_out: Tensor  # fp32 [2·workers, rows, r]: for a request begun in an earlier split, then one begun here
    partial_lse: Tensor
    spans: Tensor  # [B, 2]: each request's first and last worker


def allocate(out: Tensor, lse: Tensor, workers: int) -> Results:
    batch, rows, rank = out.shape
    partials = lse.new_empty(2 * workers, rows, rank), lse.new_empty(2 * workers, rows)
    return Results(out, lse, *partials, lse.new_empty(batch, 2, dtype=torch.int32))


def count_workers(available: int, batch: int) -> int:
    """Leave up to 1/16 idle if the rest divide evenly among the requests: equally long ones then split cleanly."""
    spare = available % batch
    return available - spare if 16 * spare <= available else available


def reduce_partials(results: Results, workers: int) -> None:
    batch, rows, rank = results.out.shape
    if workers < 16 * batch:  # few partials of many requests
        partials, block_rows, columns = 1, 4, 512
    else:
        partials, block_rows, columns = (256, 1, 32) if batch * rows <= 32 else (128, 1, 128)
    columns = min(columns, next_power_of_2(rank))
    run = cdiv(batch, workers)  # about one in this many consecutive requests is split
    launch_pdl(
        _reduce_kernel, cdiv(batch, run) * cdiv(rows, block_rows) * cdiv(rank, columns), results.out,
        results, batch, run, rows, RANK=rank, PARTIALS=partials, ROWS=block_rows, COLUMNS=columns,
    )  # fmt: skip


@triton.jit
def read_length(seq_lens, request, exists, capacity):
    """The length, cut to what the block table can hold, and whether it was in range."""
    given = tl.load(seq_lens + request, exists, other=0)
    length = tl.minimum(tl.maximum(given, 0), capacity)
    return length.to(tl.int32), length == given


@triton.jit
def block_of(table, table_width, request, key, exists, BLOCK_SIZE: tl.constexpr):
    if table is None:
        return key * 0
    else:
        return tl.load(table + request.to(tl.int64) * table_width + key // BLOCK_SIZE, exists, other=0)


@triton.jit
def block_and_row(table, table_width, request, key, exists, BLOCK_SIZE: tl.constexpr, BY_SLOT: tl.constexpr):
    """Each key's block, and its row there."""
    if BY_SLOT:
        slot = block_of(table, table_width, request, key, exists, 1)
        return slot // BLOCK_SIZE, slot % BLOCK_SIZE
    else:
        return block_of(table, table_width, request, key, exists, BLOCK_SIZE), key % BLOCK_SIZE


@triton.jit
def cost_of(length, KEYS: tl.constexpr):
    return (length + KEYS - 1) // KEYS + _SETUP


@triton.jit
def _costs(seq_lens, request, batch, capacity, KEYS: tl.constexpr):
    length, _ = read_length(seq_lens, request, request < batch, capacity)
    return tl.where(request < batch, cost_of(length, KEYS), 0)


@triton.jit
def find_split(seq_lens, batch, capacity, worker, workers, lane, KEYS: tl.constexpr):
    """Return the split `(worker, low, high, workers, total)`, its first request, and where that request starts."""
    total = 0
    for base in range(0, batch, LANES):
        total += tl.sum(_costs(seq_lens, base + lane, batch, capacity, KEYS), 0)
    workers = tl.minimum(workers, total // _SMALLEST_SPLIT)
    low = (tl.minimum(worker, workers).to(tl.int64) * total // workers).to(tl.int32)
    high = (tl.minimum(worker + 1, workers).to(tl.int64) * total // workers).to(tl.int32)
    request, start, passed = 0, 0, 0
    for base in range(0, batch, LANES):
        costs = _costs(seq_lens, base + lane, batch, capacity, KEYS)
        before = (passed + tl.cumsum(costs, 0) <= low) & (costs > 0)
        request += tl.sum(before.to(tl.int32), 0)
        start += tl.sum(tl.where(before, costs, 0), 0)
        passed += tl.sum(costs, 0)
    return (worker, low, high, workers, total), request, start


@triton.jit
def request_tiles(split, start, length, KEYS: tl.constexpr):
    """The request's tiles `first` to `end` that lie in the split, and whether to store a result, even an empty one."""
    _, low, high, _, _ = split
    first, end = tl.maximum(low - start, 0), tl.minimum(high - start, (length + KEYS - 1) // KEYS)
    return first, end, (first < end) | (first == 0)


@triton.jit
def record_span(results, split, request, start, length, KEYS: tl.constexpr):
    """The request's first worker records which workers hold it. Return whether this one holds all of it."""
    worker, low, high, workers, total = split
    stop = start + tl.maximum((length + KEYS - 1) // KEYS, 1)
    if start >= low:
        tl.store(results.spans + 2 * request, worker)
        tl.store(results.spans + 2 * request + 1, ((stop.to(tl.int64) * workers - 1) // total).to(tl.int32))
    return (start >= low) & (stop <= high)


@triton.jit
def _store(outs, lses, index, out, lse, row, column, rows, RANK: tl.constexpr):
    line = index.to(tl.int64) * rows + row
    tl.store(outs + line[:, None] * RANK + column[None, :], out, (row < rows)[:, None] & (column < RANK)[None, :])
    tl.store(lses + line, lse, row < rows)


@triton.jit
def store_whole(results, request, out, lse, row, column, rows, RANK: tl.constexpr):
    """Store out [row, column] and lse [row] as the request's result."""
    _store(results.out, results.lse, request, out, lse, row, column, rows, RANK)


@triton.jit
def store_partial(results, split, start, out, lse, row, column, rows, RANK: tl.constexpr):
    partial = 2 * split[0] + (start >= split[1]).to(tl.int32)
    _store(results.partial_out, results.partial_lse, partial, out, lse, row, column, rows, RANK)


@triton.jit(do_not_specialize=["batch", "run", "rows"])
def _reduce_kernel(
    results, batch, run, rows,
    RANK: tl.constexpr, PARTIALS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    block, row_blocks = tl.program_id(0) // tl.cdiv(RANK, COLUMNS), tl.cdiv(rows, ROWS)
    row = block % row_blocks * ROWS + tl.arange(0, ROWS)[None, :, None]
    column = tl.program_id(0) % tl.cdiv(RANK, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    start = block // row_blocks * run
    for request in range(start, tl.minimum(start + run, batch)):
        _reduce_request(results, tl.cast(request, tl.int64), row, column, rows, RANK, PARTIALS)


@triton.jit
def _reduce_request(results, request, row, column, rows, RANK: tl.constexpr, PARTIALS: tl.constexpr):
    first, last = tl.load(results.spans + 2 * request), tl.load(results.spans + 2 * request + 1)
    if first < last:
        peak, total = tl.full(row.shape, softmax.LOWEST, tl.float32), tl.zeros(row.shape, tl.float32)
        summed = tl.zeros((1, row.shape[1], column.shape[2]), tl.float32)
        for base in range(first, last + 1, PARTIALS):
            worker = base + tl.arange(0, PARTIALS)[:, None, None]
            line, exists = (2 * worker + (worker == first).to(tl.int64)) * rows + row, (worker <= last) & (row < rows)
            lse = tl.load(results.partial_lse + line, exists, other=-float("inf"))
            out = tl.load(results.partial_out + line * RANK + column, exists & (column < RANK), other=0.0)
            new_peak = tl.maximum(peak, tl.max(lse, 0, keep_dims=True))
            weights, decay = tl.exp(lse - new_peak), tl.exp(peak - new_peak)
            summed = summed * decay + tl.sum(weights * out, 0, keep_dims=True)
            peak, total = new_peak, total * decay + tl.sum(weights, 0, keep_dims=True)
        line, divisor = request * rows + row, tl.where(total == 0, 1.0, total)
        tl.store(results.out + line * RANK + column, summed / divisor, (row < rows) & (column < RANK))
        lse = tl.where(total == 0, -float("inf"), peak + tl.log(divisor))
        tl.store(results.lse + line + 0 * column, lse, (row < rows) & (column == 0))
