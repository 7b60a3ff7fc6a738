"""GEMV kernels: linear layers and experts for a token or two, where reading the weights is all the cost. No backward.

A program sums a few whole weight rows against the input, with no tensor cores, no sort and no split-K. Under PDL it
loads its weights before it waits for its input, while earlier kernels still run. All tensors are contiguous.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import aligned_parts, cdiv, next_power_of_2, widen
from ep_moe.kernels.common.activations import Activation, activate
from ep_moe.kernels.common.ops import contiguous
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel
from ep_moe.kernels.routing.topk import find_expert, find_experts, load_logits

_WEIGHTS_PER_PROGRAM, _WARPS = 8192, 4
_SUM_WARPS, _SUM_LOADS = 8, 8  # the weighted sum's, and the loads of 8 weights that each thread has in flight
_MAX_CHOICES = 128  # the experts whose logits one warp loads at once


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: Activation | None = None, wide: bool = False
) -> Tensor:
    """x [T, K] times weight [N, K], then the gated `activation`. With `wide`, the result is not rounded to 16 bits."""
    if len(x) == 1 and use_kernel(x):
        return _project_rows(x, weight, bias, None, activation, torch.float32 if wide else x.dtype)
    if not wide or x.itemsize > 2:
        out = F.linear(x, weight, bias)
    else:
        parts = aligned_parts(len(weight))
        out = torch.cat([_in_fp32(x, weight[part]) for part in parts], 1) if parts[1:] else _in_fp32(x, weight)
        out = out if bias is None else out + bias
    return out if activation is None else activation(out)


def _in_fp32(x: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else widen(x) @ widen(weight).T


def suits_gemv(x: Tensor, ids: Tensor, num_experts: int) -> bool:
    """Each pair reads its expert's weights by itself, which pays only if pairs seldom share an expert."""
    return use_kernel(x) and 0 < ids.shape[1] <= 32 and (x.shape[0] == 1 or 4 * ids.numel() <= num_experts)


def gemv_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, activation: Activation, add: Tensor | None,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`fused_experts` in two GEMV kernels. `add` and the biases may have any strides."""
    hidden = _project_rows(x, gate_up, contiguous(gate_up_bias), ids, activation, x.dtype)
    return _weighted_sum(hidden, down, down_bias, ids, weights, add)


def suits_choosing(logits: Tensor, top_k: int) -> bool:
    return len(logits) == 1 and logits.shape[1] <= _MAX_CHOICES and top_k <= 32 and use_kernel(logits)


def choose_and_run(
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    logits: Tensor, top_k: int, score: str, normalize: bool, scale: float, activation: Activation, add: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`choose_experts` without a bias or groups, then `gemv_experts`, for one token. Return the output and the ids.

    Each program of the first GEMV finds its own expert, which is quicker than a launch. One more stores the choice.
    """
    x, gate_up, down, gate_up_bias, down_bias = operands
    experts, height, width = down.shape
    hidden, weights, (rows, depth) = x.new_empty(top_k, width), logits.new_empty(1, top_k), _tile(height, 2)
    ids, guesses = x.new_empty(1, top_k, dtype=torch.int32), x.new_empty(1, top_k, dtype=torch.int32)
    launch_pdl(
        _choosing_rows_kernel, 1 + top_k * cdiv(width, rows), x,
        x, gate_up, contiguous(gate_up_bias), logits, scale, ids, guesses, weights, hidden, activation.limit,
        E=experts, N=width, K=height, TOP_K=top_k, SIGMOID=score == "sigmoid", NORMALIZE=normalize,
        NAME=activation.name, LANES=next_power_of_2(experts), SLOTS=next_power_of_2(top_k), ROWS=rows, DEPTH=depth,
        WARPS=_WARPS, num_warps=_WARPS,
    )  # fmt: skip
    return _weighted_sum(hidden, down, down_bias, ids, weights, add, guesses), ids


def _weighted_sum(
    hidden: Tensor, down: Tensor, bias: Tensor | None, ids: Tensor, weights: Tensor, add: Tensor | None,
    guesses: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """If the kernel before writes the ids, it also writes `guesses`: a copy that is read while it may still run."""
    (experts, height, width), (tokens, top_k) = down.shape, ids.shape
    out, slots = hidden.new_empty(tokens, height), next_power_of_2(top_k)
    depth = min(next_power_of_2(width), 256 * _SUM_WARPS // slots)
    chunks = min(cdiv(width, depth), _SUM_LOADS)
    rows = next_power_of_2(_SUM_LOADS * 256 * _SUM_WARPS // (slots * depth * chunks) + 1) // 2
    launch_pdl(
        _weighted_sum_kernel, tokens * cdiv(height, rows), hidden,
        hidden, down, contiguous(bias), ids, guesses, weights, contiguous(add), out, E=experts, N=height, K=width,
        TOP_K=top_k, SLOTS=slots, ROWS=rows, DEPTH=depth, CHUNKS=chunks, num_warps=_SUM_WARPS,
    )  # fmt: skip
    return out


def _project_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, gate: Activation | None, dtype: torch.dtype
) -> Tensor:
    parts, top_k = 1 if gate is None else 2, 1 if ids is None else ids.shape[1]
    height, width = weight.shape[-2] // parts, weight.shape[-1]
    out = x.new_empty(len(x) * top_k, height, dtype=dtype)
    size = 2 if ids is None and width >= 4096 else 1  # long dense rows are faster in programs of twice the size
    rows, depth = _tile(width, parts, size)
    launch_pdl(
        _rows_kernel, len(out) * cdiv(height, rows), x, x.contiguous(), weight, bias, ids, out, gate and gate.limit,
        E=1 if ids is None else weight.shape[0], N=height, K=width, TOP_K=top_k, NAME=gate and gate.name,
        PARTS=parts, ROWS=rows, DEPTH=depth, num_warps=size * _WARPS,
    )  # fmt: skip
    return out


def _tile(width: int, parts: int, size: int = 1) -> tuple[int, int]:
    """The outputs of a program, each from `parts` weight rows, and how much of each row it loads at once."""
    depth = min(next_power_of_2(width), _WEIGHTS_PER_PROGRAM // parts)
    return size * _WEIGHTS_PER_PROGRAM // (parts * depth), depth


@triton.jit
def _dot_lines(lines, inputs, exists, K: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr):
    """`lines` [L, 1] point at weight rows, and `inputs` at what each is multiplied by."""
    total = tl.zeros((lines.shape[0],), tl.float32)
    for first in tl.static_range(0, K, DEPTH):
        column = first + tl.arange(0, DEPTH)[None, :]
        block = tl.load(lines + column, exists & (column < K), other=0.0, eviction_policy="evict_first")
        if first == 0:
            pdl_wait(PDL)
        values = tl.load(inputs + column, column < K, other=0.0)
        total += tl.sum(block.to(tl.float32) * values.to(tl.float32), 1)
    return total


@triton.jit
def _rows_kernel(
    x, weight, bias, ids, out, limit, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    NAME: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pair, first = tl.program_id(0) // tl.cdiv(N, ROWS), tl.program_id(0) % tl.cdiv(N, ROWS) * ROWS
    expert = None
    if ids is not None:
        pdl_wait(PDL)  # before `pdl_launch_dependents`, so that the next kernel can read the ids at once
        expert = tl.load(ids + pair)
    pdl_launch_dependents(PDL)
    x, out = x + pair // TOP_K * K, out + pair * N
    _store_rows(x, weight, bias, expert, first, out, limit, E, N, K, NAME, PARTS, ROWS, DEPTH, PDL)


@triton.jit
def _choosing_rows_kernel(
    x, weight, bias, logits, scale, ids, guesses, weights, out, limit, E: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, NAME: tl.constexpr,
    LANES: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, WARPS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    program, loaded = tl.program_id(0) - 1, load_logits(logits, E, LANES, WARPS)
    if program < 0:
        scores, experts = find_experts(loaded, TOP_K, SLOTS, SIGMOID, NORMALIZE)
        slot = tl.arange(0, WARPS)[:, None] * SLOTS + tl.arange(0, SLOTS)[None, :]  # only the first copy is stored
        tl.store(guesses + slot, experts, slot < TOP_K)
        tl.store(ids + slot, experts, slot < TOP_K)
        tl.store(weights + slot, scores * scale, slot < TOP_K)
    else:
        pair, first = program // tl.cdiv(N, ROWS), program % tl.cdiv(N, ROWS) * ROWS
        expert = find_expert(loaded, pair)
        _store_rows(x, weight, bias, expert, first, out + pair * N, limit, E, N, K, NAME, 2, ROWS, DEPTH, PDL)


@triton.jit
def _store_rows(
    x, weight, bias, expert, first, out, limit, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, NAME: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One token's ROWS outputs from `first` on."""
    line = tl.arange(0, ROWS * PARTS)  # a gate row, then its up row
    row, exists = line % PARTS * N + first + line // PARTS, first + line // PARTS < N
    if expert is not None:
        exists &= line < tl.where((expert >= 0) & (expert < E), ROWS * PARTS, 0)
        weight += expert.to(tl.int64) * (PARTS * N * K)
        if bias is not None:
            bias += expert.to(tl.int64) * (PARTS * N)
    total = _dot_lines(weight + row.to(tl.int64)[:, None] * K, x, exists[:, None], K, DEPTH, PDL)
    if bias is not None:
        total += tl.load(bias + row, exists, other=0.0).to(tl.float32)
    if PARTS == 2:
        gate, up = total.reshape(ROWS, 2).split()
        total = activate(gate, up, limit, NAME)[0]
    column = first + tl.arange(0, ROWS)
    tl.store(out + column, total, column < N)


@triton.jit
def _weighted_sum_kernel(
    hidden, down, bias, ids, guesses, weights, add, out, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, CHUNKS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A tile is [SLOTS, ROWS, DEPTH]. The first CHUNKS of them are loaded before the wait."""
    pdl_launch_dependents(PDL)
    token, first = tl.program_id(0) // tl.cdiv(N, ROWS), tl.program_id(0) % tl.cdiv(N, ROWS) * ROWS
    slot, row = tl.arange(0, SLOTS)[:, None, None], first + tl.arange(0, ROWS)[None, :, None]
    pair, column = token * TOP_K + slot, tl.arange(0, DEPTH)[None, None, :]
    expert = tl.load((ids if guesses is None else guesses) + pair, slot < TOP_K, other=-1).to(tl.int64)
    exists = (expert >= 0) & (expert < E)
    lines, wanted = down + (expert * N + row) * K + column, exists & (row < N)
    blocks = ()  # type: tuple
    for start in tl.static_range(0, CHUNKS * DEPTH, DEPTH):
        blocks += (tl.load(lines + start, wanted & (column < K - start), other=0.0, eviction_policy="evict_first"),)
    pdl_wait(PDL)
    if guesses is not None:
        guess, expert = expert, tl.load(ids + pair, slot < TOP_K, other=-1).to(tl.int64)
        exists = expert >= 0
        lines, wanted = down + (expert * N + row) * K + column, exists & (row < N)
    factors, terms = tl.load(weights + pair, exists, other=0.0), tl.zeros((SLOTS, ROWS, DEPTH), tl.float32)
    for start in tl.static_range(0, K, DEPTH):
        values = tl.load(hidden + pair * K + start + column, exists & (column < K - start), other=0.0)
        if start < CHUNKS * DEPTH:
            block = blocks[start // DEPTH]
            if guesses is not None:  # where one was read before it was written
                block = tl.load(lines + start, wanted & (column < K - start) & (expert != guess), other=block)
        else:
            block = tl.load(lines + start, wanted & (column < K - start), other=0.0, eviction_policy="evict_first")
        terms += block.to(tl.float32) * values.to(tl.float32)
    sums = tl.sum(terms, 2, keep_dims=True)
    if bias is not None:
        sums += tl.load(bias + expert * N + row, wanted, other=0.0).to(tl.float32)
    total = tl.sum(sums * factors, 0, keep_dims=True)
    if add is not None:
        total += tl.load(add + token * N + row, row < N, other=0.0).to(tl.float32)
    tl.store(out + token * N + row, total, row < N)
