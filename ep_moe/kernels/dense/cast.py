"""Changes of dtype at the speed of memory. torch's kernel for mixed dtypes reaches under half of that."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, needs_grad
from ep_moe.kernels.common.ops import needs_custom_op
from ep_moe.kernels.common.runtime import launch, use_kernel

_LEAST_SIZE = 2**23  # for smaller tensors, the host's time outweighs the gain


def cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight.to(dtype)`, with a faster backward pass for a master weight in fp32."""
    narrows = weight.dtype == torch.float32 and dtype.itemsize == 2
    if narrows and weight.numel() >= _LEAST_SIZE and needs_grad(weight) and not needs_custom_op(weight):
        return _Narrow.apply(weight, dtype)
    return weight.to(dtype)


def scaled(tensor: Tensor, factor: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`tensor` times any `factor`, in one pass and with no fp32 copy."""
    if torch.compiler.is_compiling() or type(tensor) is not Tensor or needs_grad(tensor, factor):
        return (tensor if factor is None else tensor * factor).to(dtype)
    out = torch.empty_like(tensor, dtype=dtype)
    by_row = factor is not None and factor.ndim
    if by_row or not use_kernel(out) or out.stride() != tensor.stride() or needs_custom_op(tensor, factor):
        return out.copy_(tensor) if factor is None else torch.mul(tensor, factor, out=out)
    launch(_scale_kernel, cdiv(out.numel(), 4096), out, tensor, factor, out, out.numel(), BLOCK=4096, num_warps=8)
    return out


class _Narrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        return weight.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else scaled(grad, None, torch.float32), None


@triton.jit
def _scale_kernel(source, factor, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at, at < count)
    if factor is not None:
        values *= tl.load(factor)
    tl.store(out + at, values, at < count)
