"""Quantises weights to FP8 or Q8_0, in the layout that a checkpoint stores, or to NF4 or MXFP4."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe._utils import checks
from ep_moe.kernels.quant.four_bit import code_values, pack_codes
from ep_moe.kernels.quant.weight import QuantizedWeight, batches, check_matrices, checked_block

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
    if not d.is_meta and d.half().isinf().any():
        raise ValueError(f"weight reaches {wide.abs().max():g}, expected at most {127 * 65504}: the scales are fp16")
    # As ggml does it, to the bit: by the reciprocal, and with ties away from zero.
    scaled = blocks * d.reciprocal().nan_to_num(posinf=0)
    codes = scaled.trunc() + (2 * scaled.frac()).trunc()
    return torch.cat([d.half().view(torch.uint8), codes.to(torch.int8).view(torch.uint8)], -1).flatten(-2)


def encode_nf4(weight: Tensor) -> QuantizedWeight:
    """[out, in] or [E, out, in] in NF4, as bitsandbytes rounds it: blocks of 64, each with its fp32 absmax."""
    check_matrices("weight", weight, (*checks.FLOAT_DTYPES, torch.float64))
    *leading, columns = weight.shape
    if columns % 64:
        raise ValueError(f"weight has rows of {columns}, expected a multiple of 64")
    values = weight.new_empty(*leading, columns // 2, dtype=torch.uint8)
    absmax = weight.new_empty(*leading, columns // 64, dtype=torch.float32)
    levels = code_values("NF4", weight.device)
    bounds = (levels[:-1] + levels[1:]) / 2
    whole = weight.detach(), values, absmax
    # Flattening transposed experts would copy them all.
    for part in zip(*whole, strict=True) if weight.ndim == 3 and not weight.is_contiguous() else [whole]:
        for rows, some_values, some_absmax in batches(*part):
            blocks = rows.contiguous().float().unflatten(1, (-1, 64))
            some_absmax[:] = blocks.abs().amax(2)
            scaled = blocks * some_absmax.clamp(min=1e-38).reciprocal()[..., None]
            codes = torch.bucketize(scaled, bounds, out_int32=True).to(torch.uint8)
            some_values[:] = pack_codes(codes.flatten(1), "NF4")
    if not weight.is_meta and not absmax.isfinite().all():
        raise ValueError("weight holds NaN or infinity, expected finite values")
    return QuantizedWeight("NF4", values, absmax.view(torch.uint8), (1, 64))


def encode_mxfp4(weight: Tensor) -> QuantizedWeight:
    """The OCP's rule: a block's scale puts its largest value between 4 and 8, and E2M1 saturates at 6."""
    if weight.shape[-1] % 32:
        raise ValueError(f"weight has rows of {weight.shape[-1]}, expected a multiple of 32")
    blocks = weight.float().unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True).frexp().exponent - 3).clamp(-126, 126)
    midpoints = blocks.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    scaled = (blocks.abs() * torch.exp2(-exponents.float())).contiguous()
    codes = torch.bucketize(scaled, midpoints, out_int32=True).to(torch.uint8) | (blocks < 0).to(torch.uint8) << 3
    return QuantizedWeight.from_mxfp4(codes[..., ::2] | codes[..., 1::2] << 4, (exponents[..., 0] + 127).byte())


def _divided(tensor: Tensor, divisor: float) -> Tensor:
    """The same bits on every device: given a number, CUDA would multiply by its reciprocal."""
    return tensor / tensor.new_full((), divisor)


def _checked(weight: Tensor) -> Tensor:
    check_matrices("weight", weight, (*checks.FLOAT_DTYPES, torch.float64))
    wide = weight.detach().float().contiguous()
    if not wide.is_meta and not wide.isfinite().all():
        raise ValueError("weight holds NaN or infinity, expected finite values")
    return wide
