"""Small questions about tensors and their sizes: gradients, autocast and block counts."""

from typing import Any

import torch
from torch import Tensor

_MIN_CUT = 1024  # a smaller matrix gains less than a second product costs


def needs_grad(*tensors: Tensor | None) -> bool:
    wanted = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    # Inference mode records nothing even inside `enable_grad`. torch.compile cannot ask for it.
    return wanted and (torch.compiler.is_compiling() or not torch.is_inference_mode_enabled())


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that `F.linear` would compute in."""
    kind = tensor.device.type
    eligible = kind != "meta" and tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
    return torch.get_autocast_dtype(kind) if eligible and torch.is_autocast_enabled(kind) else tensor.dtype


def autocast(tensor: Any) -> Any:
    """Cast a GEMM operand (or None) as autocast casts those of `F.linear`."""
    return tensor.to(autocast_dtype(tensor)) if isinstance(tensor, Tensor) else tensor


def widen(tensor: Tensor) -> Tensor:
    """The tensor in the type that sums run in: fp32, or fp64 if it is that already."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def aligned_parts(rows: int) -> list[slice]:
    """Of a matrix, to multiply apart. With an odd size, such as Granite's 49155, cuBLAS is several times slower."""
    cut = rows // 64 * 64
    return [slice(cut), slice(cut, None)] if rows % 8 and cut >= _MIN_CUT else [slice(None)]


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
