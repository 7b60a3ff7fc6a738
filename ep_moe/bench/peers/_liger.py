"""Liger Kernel's fused MoE. It waits for the GPU, so it cannot decode in a graph."""

from collections.abc import Callable
from functools import partial

from liger_kernel.ops import LigerFusedMoEFunction
from torch import Tensor

from ep_moe.bench.cases import Inputs

INTERLEAVED = False


def experts(inputs: Inputs) -> Callable[[], Tensor]:
    return partial(LigerFusedMoEFunction.apply, *inputs._replace(ids=inputs.ids.int()))
