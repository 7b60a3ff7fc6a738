"""Quantises weights to FP8 or Q8_0, in the layout that a checkpoint stores."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe._utils import checks
from ep_moe.kernels.quant.weight import check_matrices, checked_block

FP8_MAX = 448.0


def encode_fp8(weight: Tensor, block_size: Sequence[int] = (128, 128), *, ue8m0: bool = False) -> tuple[Tensor, Tensor]:
    """The FP8 values and fp32 `weight_scale_inv` of [out, in] or [E, out, in]. `ue8m0` makes scales powers of two."""
    wide, (rows, columns) = _checked(weight), checked_block(block_size)
    out, width = weight.shape[-2:]
    blocks = F.pad(wide, (0, -width % columns, 0, -out % rows)).unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scales = _divided(blocks.abs().amax((-3, -1), keepdim=True), FP8_MAX)
    scales = scales.masked_fill(scales == 0, 1)
    if ue8m0:  # up to the next power of two
        scales = (scales.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    values = (blocks / scales).clamp_(-FP8_MAX, FP8_MAX).flatten(-2).flatten(-3, -2)[..., :out, :width]
    return values.to(torch.float8_e4m3fn).contiguous(), scales.squeeze((-3, -1))


def encode_q8_0(weight: Tensor) -> Tensor:
    """The Q8_0 blocks of [out, in] or [E, out, in], as uint8 rows of 34 bytes for every 32 weights."""
    wide = _checked(weight)
    if wide.shape[-1] % 32:
        raise ValueError(f"weight has rows of {wide.shape[-1]}, expected a multiple of 32")
    blocks = wide.unflatten(-1, (-1, 32))
    d = _divided(blocks.abs().amax(-1, keepdim=True), 127)
    if d.half().isinf().any():
        raise ValueError(f"weight reaches {wide.abs().max():g}, expected at most {127 * 65504}: the scales are fp16")
    # As ggml does it, to the bit: by the reciprocal, and with ties away from zero.
    scaled = blocks * d.reciprocal().nan_to_num(posinf=0)
    codes = scaled.trunc() + (2 * scaled.frac()).trunc()
    return torch.cat([d.half().view(torch.uint8), codes.to(torch.int8).view(torch.uint8)], -1).flatten(-2)


def _divided(tensor: Tensor, divisor: float) -> Tensor:
    """The same bits on every device: given a number, CUDA would multiply by its reciprocal."""
    return tensor / tensor.new_full((), divisor)


def _checked(weight: Tensor) -> Tensor:
    check_matrices("weight", weight, (*checks.FLOAT_DTYPES, torch.float64))
    wide = weight.detach().float().contiguous()
    if not wide.isfinite().all():
        raise ValueError("weight holds NaN or infinity, expected finite values")
    return wide
