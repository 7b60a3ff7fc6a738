"""What exact mode's references share. docs/reference/exact.md says why each operator's bits are a row's own.

A CPU's libraries choose their order of summation by the shapes, so the references compute in fp64 and round once.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ROWS = 16


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, K] times weight [N, K] in fp64. Every call to BLAS has equally many rows."""
    right, rows = weight.double().T, F.pad(x.double(), (0, 0, 0, -len(x) % _ROWS))
    return torch.cat([block @ right for block in rows.split(_ROWS)])[: len(x)]


def with_gradient_of(approximate: Tensor, value: Tensor) -> Tensor:
    """`value`, whose gradient goes to another computation of the same function."""
    return _WithGradientOf.apply(approximate, [value.detach()])


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, approximate: Tensor, value: list[Tensor]) -> Tensor:
        return value[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
