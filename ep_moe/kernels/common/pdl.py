"""Dependent launch: on Hopper a kernel may start while the one before it still runs.

A decode step is hundreds of short kernels, and this hides the gaps between them. Every program of such a kernel must
call `await_inputs` before it writes anything, or reads what an earlier kernel wrote.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ep_moe.kernels.common.runtime import gpu_of, launch


def launch_early(kernel: Any, programs: int, on: Tensor, *args: Any, **options: Any) -> None:
    """`launch` for a kernel that takes the constant `EARLY`."""
    early = {"EARLY": True, "launch_pdl": True} if gpu_of(on.device).is_hopper else {"EARLY": False}
    launch(kernel, programs, on, *args, **options, **early)


@triton.jit
def admit_next(EARLY: tl.constexpr):
    """Once every program has come this far, the next kernel may start."""
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def await_inputs(EARLY: tl.constexpr):
    if EARLY:
        gdc_wait()
