"""The pointwise steps of a layer that its prefill and its decode share. A head's channels are the last axis."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.attention.kda.packing import tile_of

NORM_EPS = tl.constexpr(1e-6)
MAX_TAPS = 8  # the convolution's history must fit one tile of the prefill


def sizes_of(recurrent: Tensor, history: Tensor, lower_bound: float | None) -> dict[str, int]:
    """What the kernels of a layer are compiled for."""
    _, heads, width, _ = recurrent.shape
    taps = history.shape[1] + 1
    return {"HEADS": heads, "WIDTH": width, "TILE": tile_of(width), "TAPS": taps, "BOUNDED": lower_bound is not None}


@triton.jit
def activate(convolved, PART: tl.constexpr, WIDTH: tl.constexpr):
    """Parts 0, 1 and 2 are q, k and v."""
    result = convolved * tl.sigmoid(convolved)
    if PART < 2:
        SCALE: tl.constexpr = WIDTH**-0.5 if PART == 0 else 1.0
        result *= SCALE * tl.rsqrt(tl.sum(result * result, -1, keep_dims=True) + NORM_EPS)
    return result


@triton.jit
def log_decay(biased, a_log, lower_bound, BOUNDED: tl.constexpr):
    rate = tl.exp(a_log.to(tl.float32))
    if BOUNDED:
        result = lower_bound * tl.sigmoid(rate * biased)
    else:
        # softplus. The quotient undoes the rounding of 1 + small, which would lose the slowest decays.
        small = tl.exp(-tl.abs(biased))
        kept = (1.0 + small) - 1.0
        log1p = tl.where(kept == 0.0, small, tl.log(1.0 + small) * (small / tl.where(kept == 0.0, 1.0, kept)))
        result = -rate * (tl.maximum(biased, 0.0) + log1p)
    return result


@triton.jit
def gated_norm(result, weight, gate, eps, WIDTH: tl.constexpr):
    return result * tl.rsqrt(tl.sum(result * result, -1, keep_dims=True) / WIDTH + eps) * weight * tl.sigmoid(gate)
