"""The online softmax that the attention kernels share, in Triton and in Gluon.

`peak` is a row's running maximum and `total` its running sum. Scores are taken in base 2, which the hardware
exponentiates in one instruction.
"""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)
_LN_2 = tl.constexpr(math.log(2))
# Where the running maximum starts. With -inf, a row that has seen no key would compute -inf minus -inf.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def update_peak(products, peak, scale):
    """The factor that rescales earlier sums, and the new peak, after the unscaled q·k `products` [rows, keys]."""
    new_peak = tl.maximum(peak, tl.max(products, 1) * scale)
    return tl.exp2(peak - new_peak), new_peak


@triton.jit
def weigh(products, peak, scale):
    return tl.exp2(products * scale - peak[:, None])


@triton.jit
def advance(products, peak, scale):
    """One tile of keys: its unnormalised probabilities, the factor for earlier sums, and the new peak."""
    decay, peak = update_peak(products, peak, scale)
    return weigh(products, peak, scale), decay, peak


@triton.jit
def finish(summed, total, peak):
    """The output [rows, width] and the natural log-sum-exp [rows]. A row without keys gives 0 and -inf."""
    divisor = tl.where(total == 0, 1.0, total)
    lse = tl.where(total == 0, -float("inf"), (peak + tl.log2(divisor)) * _LN_2)
    return summed * (1 / divisor)[:, None], lse
