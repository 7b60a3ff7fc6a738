"""Liger Kernel's fused MoE, which waits for the GPU and so cannot decode in a graph, and its layers for a model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from liger_kernel.ops import LigerFusedMoEFunction
from torch import Tensor

from ep_moe.bench.cases import Inputs

INTERLEAVED = False


def experts(inputs: Inputs) -> Callable[[], Tensor]:
    return partial(LigerFusedMoEFunction.apply, *inputs._replace(ids=inputs.ids.int()))


@contextmanager
def patched(model: Any) -> Iterator[None]:
    """Its loss, norms and RoPE, over transformers' experts, which are faster than its own."""
    from liger_kernel import transformers as patches

    family = vars(sys.modules[type(model).__module__])
    before = dict(family)
    try:
        getattr(patches, f"apply_liger_kernel_to_{model.config.model_type}")(model=model, swiglu=False)
        yield
    finally:
        family.update(before)  # it also replaces names in transformers' module
