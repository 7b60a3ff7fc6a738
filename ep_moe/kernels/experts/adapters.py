"""LoRA's part in the passes of `fused_experts`. A matrix W [E, N, K] acts as W + scale · b @ a, with a rank of r.

Each pass multiplies its rows by one of the two factors first. The product with the other then joins W's own GEMM.
"""

from typing import NamedTuple, Self

import torch.nn.functional as F
from torch import Tensor

from ep_moe.kernels.gemm.low_rank import low_rank_grad_into, to_rank
from ep_moe.kernels.gemm.mainloop import RANK_STEP, GroupedGemm


class Adapter(NamedTuple):
    """In W's dtype, with W's contiguous axis, and with zeros that fill the rank up to a multiple of `RANK_STEP`."""

    a: Tensor  # [E, r, K]
    b: Tensor  # [E, N, r]
    scale: float

    @classmethod
    def beside(cls, weight: Tensor, a: Tensor | None, b: Tensor | None, scale: float) -> Self | None:
        if a is None or b is None:
            return None
        if padding := -a.shape[1] % RANK_STEP.value:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))

        def arranged(factor: Tensor) -> Tensor:
            factor = factor.to(weight.dtype)
            return factor.contiguous() if weight.stride(2) == 1 else factor.mT.contiguous().mT

        return cls(arranged(a), arranged(b), scale)

    @property
    def transposed(self) -> "Adapter":
        """The adapter of W.mT, by which backward multiplies."""
        return Adapter(self.b.mT, self.a.mT, self.scale)

    def narrow(self, gemm: GroupedGemm) -> Tensor:
        """The GEMM's input times `a` and the scale: [R, r]."""
        return to_rank(gemm._replace(weight=self.a, low_rank=None, packed=None), self.scale)


def adapted(gemm: GroupedGemm, adapter: Adapter | None, narrow: Tensor | None = None) -> GroupedGemm:
    """The GEMM with the adapter's product added. `narrow` is `adapter.narrow(gemm)`, where that is at hand."""
    if adapter is None:
        return gemm
    return gemm._replace(low_rank=(adapter.narrow(gemm) if narrow is None else narrow, adapter.b))


def a_grad(a: Tensor, inputs: GroupedGemm, backward: GroupedGemm) -> Tensor:
    """From the forward GEMM's input, and the adapted GEMM that takes the result's gradient back to it."""
    assert backward.low_rank is not None
    grad = a.new_empty(a.shape)
    low_rank_grad_into(grad.mT, inputs, backward.low_rank[0])
    return grad


def b_grad(b: Tensor, narrow: Tensor, backward: GroupedGemm) -> Tensor:
    """From the forward GEMM's `narrow`, and that same backward GEMM."""
    grad = b.new_empty(b.shape)
    low_rank_grad_into(grad, backward, narrow)
    return grad
