"""Stochastic rounding to 16 bits, which keeps on average the small updates that rounding to nearest would erase."""

import zlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Update = Callable[[Tensor, slice], Tensor]  # takes these rows of a weight in fp64, and returns them changed

_BLOCK = 2**20  # elements at a time


def cast_weight(name: str, tensor: Tensor, dtype: torch.dtype, updates: Sequence[Update] = ()) -> Tensor:
    """A copy on the CPU in `dtype`, after `updates`. Rounding to 16 bits is stochastic, and seeded by `name`."""
    if not updates and (tensor.dtype == dtype or dtype.itemsize > 2 or tensor.ndim == 0):
        return tensor.to("cpu", dtype, copy=True)
    out = torch.empty(tensor.shape, dtype=dtype, device="cpu")
    generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
    step = max(1, _BLOCK // max(1, tensor.shape[1:].numel()))
    for start in range(0, len(tensor), step):
        rows = slice(start, start + step)
        before = exact = tensor[rows].to(torch.float64 if updates or tensor.itemsize > 4 else torch.float32)
        for update in updates:
            exact = update(exact, rows)
        if updates:
            exact = before.where(exact == before, exact)  # adding zero would turn -0.0 into 0.0
        narrow = round_stochastically(exact.float(), dtype, generator) if dtype.itemsize == 2 else exact.to(dtype)
        if not narrow.sum().isfinite() and (narrow.isinf() & exact.isfinite()).any():  # the sum is much quicker
            raise ValueError(f"{name} has values that are too large for {dtype}: choose another dtype")
        out[rows] = narrow
    return out


def round_stochastically(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round up or down at random, so that the expectation is exact. A value that `dtype` can represent is unchanged."""
    if dtype == torch.bfloat16:
        return _round_to_bf16(exact.float(), generator)
    near = exact.to(dtype)
    back = near.to(exact.dtype)
    # Floats of one sign are ordered as their bits are, so the other neighbour is one bit pattern away.
    outwards = (exact.abs() >= back.abs()).to(torch.int16)
    far = (near.view(torch.int16) + (2 * outwards - 1)).view(dtype)
    chance = (exact - back) / (far.to(exact.dtype) - back)
    draws = torch.rand(exact.shape, generator=generator, dtype=torch.float32, device=exact.device)
    return far.where(draws < chance, near)


def _round_to_bf16(exact: Tensor, generator: torch.Generator) -> Tensor:
    """bf16 is the upper half of fp32. Noise in the lower half carries into it with just the right chance."""
    draws = torch.empty(exact.numel() // 4 + 1, dtype=torch.int64, device=exact.device)
    noise = draws.random_(-(2**63), None, generator=generator).view(torch.int16)[: exact.numel()].view(exact.shape)
    bits = exact.nan_to_num(torch.nan, torch.inf, -torch.inf).view(torch.int32)  # some NaNs would carry over to zero
    return bits.add_(noise).add_(2**15).bitwise_right_shift_(16).to(torch.int16).view(torch.bfloat16)
