"""The kernels' times on an H100, as curves through measured ones. `benchmarks/fit_kernel_times.py` fits them."""

import math
from typing import NamedTuple

PACK_GB_PER_S = 2700  # bytes read plus bytes written by the pack and combine kernels
FIXED_US = 25  # of a call to the experts, replayed in a CUDA graph
_UNSORTED_US = 12  # the same for one token and bf16 or FP8 weights, which skip the sort


class Curve(NamedTuple):
    bits: float  # of a weight, with its part of the scales
    read_gb_per_s: float
    tflops: float
    pair_ns: float

    def experts_us(self, hidden: int, width: int, experts: float, pairs: float, one_token: bool = False) -> float:
        """For `pairs` of a token and an expert, which fall on so many different SwiGLU `experts`."""
        weights = 3 * hidden * width
        reading = experts * weights * self.bits / 8 / (self.read_gb_per_s * 1e3)
        multiplying = pairs * 2 * weights / (self.tflops * 1e6)
        fixed = _UNSORTED_US if one_token and self.bits >= 8 else FIXED_US
        # The longer of the two hides most of the other.
        return fixed + math.hypot(reading, multiplying) + pairs * self.pair_ns / 1e3


CURVES = {
    "bf16": Curve(16, 2996, 651, 2.8),
    "fp8": Curve(8 + 32 / 128**2, 2665, 1010, 3.7),
    "q4_k": Curve(4.5, 2514, 620, 5.7),
}


def experts_in_use(held: int, fraction: float, tokens: int) -> float:
    """How many of `held` experts get a token, on average, if each is chosen by that `fraction` of the tokens."""
    return held * (1 - (1 - fraction) ** tokens)
