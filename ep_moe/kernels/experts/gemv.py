"""GEMV kernels: linear layers and experts for a token or two, where reading the weights is all the cost. No backward.

A program sums a few whole weight rows against the input, with no tensor cores, no sort and no split-K. Under PDL it
loads its weights before it waits for its input, while earlier kernels still run. All tensors are contiguous.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.activations import Activation, activate
from ep_moe.kernels.common.ops import contiguous
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel

_WEIGHTS_PER_PROGRAM, _WARPS = 8192, 4


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: Activation | None = None, wide: bool = False
) -> Tensor:
    """x [T, K] times weight [N, K], then the gated `activation`. With `wide`, the result is not rounded to 16 bits."""
    if len(x) == 1 and use_kernel(x):
        return _project_rows(x, weight, bias, None, activation, torch.float32 if wide else x.dtype)
    if not wide or x.itemsize > 2:
        out = F.linear(x, weight, bias)
    else:
        out = torch.mm(x, weight.T, out_dtype=torch.float32) if x.is_cuda else widen(x) @ widen(weight).T
        out = out if bias is None else out + bias
    return out if activation is None else activation(out)


def suits_gemv(x: Tensor, ids: Tensor, num_experts: int) -> bool:
    """Each pair reads its expert's weights by itself, which pays only if pairs seldom share an expert."""
    return use_kernel(x) and 0 < ids.shape[1] <= 32 and (x.shape[0] == 1 or 4 * ids.numel() <= num_experts)


def gemv_experts(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, activation: Activation, add: Tensor | None,
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`fused_experts` in two GEMV kernels. `add` and the biases may have any strides."""
    hidden, out = _project_rows(x, gate_up, contiguous(gate_up_bias), ids, activation, x.dtype), torch.empty_like(x)
    experts, height, width = down.shape
    slots = next_power_of_2(ids.shape[1])
    rows, depth = _tile(width, slots)
    launch_pdl(
        _weighted_sum_kernel, len(x) * cdiv(height, rows), x,
        hidden, down, contiguous(down_bias), ids, weights, contiguous(add), out,
        E=experts, N=height, K=width, TOP_K=ids.shape[1], SLOTS=slots, ROWS=rows, DEPTH=depth, num_warps=_WARPS,
    )  # fmt: skip
    return out


def _project_rows(
    x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, gate: Activation | None, dtype: torch.dtype
) -> Tensor:
    parts, top_k = 1 if gate is None else 2, 1 if ids is None else ids.shape[1]
    height, width = weight.shape[-2] // parts, weight.shape[-1]
    out = x.new_empty(len(x) * top_k, height, dtype=dtype)
    rows, depth = _tile(width, parts)
    launch_pdl(
        _rows_kernel, len(out) * cdiv(height, rows), x, x.contiguous(), weight, bias, ids, out, gate and gate.limit,
        E=1 if ids is None else weight.shape[0], N=height, K=width, TOP_K=top_k, NAME=gate and gate.name,
        PARTS=parts, ROWS=rows, DEPTH=depth, num_warps=_WARPS,
    )  # fmt: skip
    return out


def _tile(width: int, parts: int) -> tuple[int, int]:
    """The outputs of a program, each from `parts` weight rows, and how much of each row it loads at once."""
    depth = min(next_power_of_2(width), _WEIGHTS_PER_PROGRAM // parts)
    return _WEIGHTS_PER_PROGRAM // (parts * depth), depth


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
    if ids is not None:
        pdl_wait(PDL)  # before `pdl_launch_dependents`, so that the next kernel can read the ids at once
        expert = tl.load(ids + pair).to(tl.int64)
        weight += expert * (PARTS * N * K)
        if bias is not None:
            bias += expert * (PARTS * N)
    pdl_launch_dependents(PDL)
    line = tl.arange(0, ROWS * PARTS)  # a gate row, then its up row
    row, exists = line % PARTS * N + first + line // PARTS, first + line // PARTS < N
    if ids is not None:
        exists &= line < tl.where((expert >= 0) & (expert < E), ROWS * PARTS, 0)
    total = _dot_lines(weight + row.to(tl.int64)[:, None] * K, x + pair // TOP_K * K, exists[:, None], K, DEPTH, PDL)
    if bias is not None:
        total += tl.load(bias + row, exists, other=0.0).to(tl.float32)
    if PARTS == 2:
        gate, up = total.reshape(ROWS, 2).split()
        total = activate(gate, up, limit, NAME)[0]
    column = first + tl.arange(0, ROWS)
    tl.store(out + pair * N + column, total, column < N)


@triton.jit
def _weighted_sum_kernel(
    hidden, down, bias, ids, weights, add, out, E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr,
    SLOTS: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    token, first = tl.program_id(0) // tl.cdiv(N, ROWS), tl.program_id(0) % tl.cdiv(N, ROWS) * ROWS
    line = tl.arange(0, ROWS * SLOTS)
    row, pair = first + line // SLOTS, token * TOP_K + tl.minimum(line % SLOTS, TOP_K - 1)
    expert = tl.load(ids + pair).to(tl.int64)
    exists = (row < N) & (line % SLOTS < TOP_K) & (expert >= 0) & (expert < E)
    lines = down + (expert * N + row) * K
    terms = _dot_lines(lines[:, None], hidden + pair[:, None] * K, exists[:, None], K, DEPTH, PDL)
    if bias is not None:
        terms += tl.load(bias + expert * N + row, exists, other=0.0).to(tl.float32)
    total = tl.sum(tl.where(exists, terms * tl.load(weights + pair), 0.0).reshape(ROWS, SLOTS), 1)
    column = first + tl.arange(0, ROWS)
    if add is not None:
        total += tl.load(add + token * N + column, column < N, other=0.0).to(tl.float32)
    tl.store(out + token * N + column, total, column < N)
