"""`add_and_norm` and the linear layer after it, in one kernel, for a single token [1, K]. No backward.

At one token a launch costs more than a norm does, so each program of the GEMV sums the squares for itself, and scales
its outputs by the result. One more program stores the sum and its norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel
from ep_moe.kernels.dense.norm import gain_of, load_sum

_MAX_WIDTH = 4096  # a program holds whole rows
_WEIGHTS_PER_PROGRAM, _WARPS = 16384, 8


def suits_norm_gemv(stream: Tensor) -> bool:
    return len(stream) == 1 and stream.shape[1] <= _MAX_WIDTH and use_kernel(stream)


def norm_and_project(
    stream: Tensor, update: Tensor | None, scale: float, gain: Tensor, eps: float, zero_centred: bool,
    weight: Tensor, bias: Tensor | None, wide: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Return `stream + scale · update`, its RMS norm, and that times weight [N, K]. All tensors are contiguous.

    The sum is a new tensor, since other programs may still be reading `stream`. `wide` gives the product in fp32.
    """
    if update is None:  # so that the first layer, which is all that the warm-up may see, has the others' kernel
        update, scale = stream, 0.0
    height, width = weight.shape
    summed, normed, depth = torch.empty_like(stream), torch.empty_like(stream), next_power_of_2(width)
    out = stream.new_empty(1, height, dtype=torch.float32 if wide else stream.dtype)
    rows = min(_WEIGHTS_PER_PROGRAM // depth, next_power_of_2(cdiv(height, 128)))  # a router has few rows to spread
    launch_pdl(
        _norm_gemv_kernel, 1 + cdiv(height, rows), stream, stream, update, scale, gain, eps, weight, bias,
        summed, normed, out, ZERO_CENTRED=zero_centred, N=height, K=width, ROWS=rows, DEPTH=depth, num_warps=_WARPS,
    )  # fmt: skip
    return summed, normed, out


@triton.jit
def _norm_gemv_kernel(
    stream, update, scale, gain, eps, weight, bias, summed, normed, out, ZERO_CENTRED: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    row, column = (tl.program_id(0) - 1) * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH)[None, :]
    gains = tl.load(gain + column, column < K, other=0.0)
    if tl.program_id(0) == 0:
        pdl_wait(PDL)
        x = load_sum(stream, update, scale, column, column < K).to(tl.float32)
        tl.store(summed + column, x, column < K)
        tl.store(normed + column, x * tl.rsqrt(tl.sum(x * x, 1) / K + eps) * gain_of(gains, ZERO_CENTRED), column < K)
    else:
        lines, exists = weight + row.to(tl.int64)[:, None] * K, (row < N)[:, None] & (column < K)
        block = tl.load(lines + column, exists, other=0.0, eviction_policy="evict_first")
        offset = 0.0 if bias is None else tl.load(bias + row, row < N, other=0.0)
        pdl_wait(PDL)
        x = load_sum(stream, update, scale, column, column < K).to(tl.float32)
        total = tl.sum(block.to(tl.float32) * (x * gain_of(gains, ZERO_CENTRED)), 1)
        tl.store(out + row, total * tl.rsqrt(tl.sum(x * x, 1) / K + eps) + offset, row < N)
