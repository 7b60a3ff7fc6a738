"""Programmatic dependent launch (PDL): a kernel may start while the one before it still runs.

A decode step is hundreds of short kernels, and PDL hides the gaps between them. Every program of such a kernel must
call `pdl_wait` before it writes anything, or reads what an earlier kernel of its step wrote. Weights, a step's metadata
and the keys of earlier steps may be read before: a step begins with ordinary launches, which wait for all of those.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ep_moe.kernels.common.runtime import gpu_of, launch


def launch_pdl(kernel: Any, programs: int, on: Tensor, *args: Any, **options: Any) -> None:
    """`launch` for a kernel that takes the constant `PDL`."""
    pdl = {"PDL": True, "launch_pdl": True} if gpu_of(on.device).has_pdl else {"PDL": False}
    launch(kernel, programs, on, *args, **options, **pdl)


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr):
    """Once every program has come this far, the next kernel may start."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    if PDL:
        gdc_wait()
