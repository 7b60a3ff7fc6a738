"""The size limits that attention kernels share, the check of their scale, and how they take strided tensors."""

import math

from torch import Tensor

MAX_RANK = 1024  # a program holds whole latents in registers
MAX_HEAD_DIM = 256
MAX_KEYS = 2**30  # positions are int32


def with_strides(tensor: Tensor | None) -> tuple | None:
    """One kernel argument: the pointer, then each stride."""
    return None if tensor is None else (tensor, *tensor.stride())


def check_scale(scale: float) -> None:
    if isinstance(scale, Tensor) or not 0 < scale < math.inf:
        raise ValueError(f"scale is {scale!r}, expected a positive number")
