"""A packed weight: how it is built from a file's bytes, cut, joined and read back."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.quant.four_bit import CODE_VALUES, decode_codes, pack_codes, split_nibbles
from ep_moe.kernels.quant.repack import BLOCKS, decode, repack

FORMATS = ("FP8", *BLOCKS, *CODE_VALUES)
_BYTES_AT_ONCE = 2**24  # bounds the temporaries of repacking and decoding


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A matrix [out, in], or one for each expert [E, out, in], that stays packed.

    `format` is "FP8", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "NVFP4", "INT4" or "NF4". Build it with one of the `from_`
    methods, or with `encode_nf4`. `values` and `scales` are bytes in the kernels' own layout, and `block_size` is the
    rows and columns of a block.
    """

    format: str
    values: Tensor = field(repr=False)
    scales: Tensor = field(repr=False)
    block_size: tuple[int, int]

    def __post_init__(self) -> None:
        checks.check_choice("format", self.format, FORMATS)
        check_matrices("values", self.values, [torch.uint8])
        *experts, rows, columns = self.shape
        row_bytes = cdiv(columns, self.block_size[1]) * self._scale_bytes
        row_bytes += -row_bytes % 4 if self._scale_bytes == 1 else 0
        row_bytes += 4 if self.format == "NVFP4" else 0
        checks.check_shape("scales", self.scales, *experts, cdiv(rows, self.block_size[0]), row_bytes)
        checks.check_dtype("scales", self.scales, [torch.uint8])
        checks.check_operands(values=self.values, scales=self.scales)
        if not (self.values.is_contiguous() and self.scales.is_contiguous()):
            raise ValueError("values or scales has gaps or is transposed, expected both to be contiguous")

    @classmethod
    def from_fp8(cls, weight: Tensor, scale_inv: Tensor, block_size: Sequence[int] = (128, 128)) -> Self:
        """From a checkpoint's `weight`, `weight_scale_inv` and `weight_block_size`. A uint8 scale is an exponent."""
        check_matrices("weight", weight, [torch.float8_e4m3fn])
        block = checked_block(block_size)
        grid = [cdiv(size, step) for size, step in zip(weight.shape[-2:], block, strict=True)]
        name = f"scale_inv, for a weight {list(weight.shape)} in blocks of {list(block)},"
        checks.check_shape(name, scale_inv, *weight.shape[:-2], *grid)
        checks.check_dtype("scale_inv", scale_inv, (*checks.FLOAT_DTYPES, torch.uint8, torch.float8_e8m0fnu))
        checks.check_operands(weight=weight, scale_inv=scale_inv)
        scales = (scale_inv.view(torch.float8_e8m0fnu) if scale_inv.dtype == torch.uint8 else scale_inv).float()
        values = weight.detach().view(torch.uint8).contiguous()
        if values.numel() and not values.is_meta:
            if not scales.isfinite().all():
                raise ValueError("scale_inv holds NaN or infinity, expected finite scales")
            # Decoding by bits, on GPUs without FP8, would read these two codes as 480.
            if values.amax() == 0xFF or values.view(torch.int8).amax() == 0x7F:
                raise ValueError("weight holds NaN, expected finite values")
        return cls("FP8", values, scales.new_empty(scales.shape).copy_(scales.detach()).view(torch.uint8), block)

    @classmethod
    def from_gguf(cls, data: Tensor, format: str) -> Self:
        """From uint8 [out, bytes of a row] or [E, out, bytes of a row]. It is copied, on the device that holds it."""
        checks.check_choice("format", format, tuple(BLOCKS))
        check_matrices("data", data, [torch.uint8])
        block = BLOCKS[format]
        blocks, rest = divmod(data.shape[-1], block.value_bytes + block.scale_bytes)
        if rest:
            expected = f"whole {format} blocks of {block.value_bytes + block.scale_bytes} bytes"
            raise ValueError(f"data has rows of {data.shape[-1]} bytes, expected {expected}")
        values, scales = (data.new_empty(*data.shape[:-1], blocks * size) for size in block[1:])
        for source, some_values, some_scales in batches(data, values, scales):
            some_values[:], some_scales[:] = repack(source, format)
        return cls(format, values, scales, (1, block.weights))

    @classmethod
    def from_mxfp4(cls, blocks: Tensor, scales: Tensor) -> Self:
        """From gpt-oss's uint8 `blocks` [E, out, in / 32, 16] and `scales` [E, out, in / 32], with or without E."""
        check_matrices("scales", scales, [torch.uint8, torch.float8_e8m0fnu])
        checks.check_shape(f"blocks, for scales {list(scales.shape)},", blocks, *scales.shape, 16)
        checks.check_dtype("blocks", blocks, [torch.uint8])
        checks.check_operands(blocks=blocks, scales=scales)
        exponents = scales.view(torch.uint8)
        if exponents.numel() and not exponents.is_meta and exponents.amax() == 255:
            raise ValueError("scales holds 255, which stands for NaN, expected finite scales")
        padded = F.pad(exponents, (0, -scales.shape[-1] % 4)).contiguous()
        return cls("MXFP4", _repacked(blocks.flatten(-2), "MXFP4"), padded, (1, 32))

    @classmethod
    def from_nvfp4(cls, weight: Tensor, weight_scale: Tensor, weight_scale_2: Tensor) -> Self:
        """From ModelOpt's uint8 [out, in / 2], E4M3 scales [out, in / 16] and the matrix's own scale [].

        All three may have a leading axis of experts.
        """
        check_matrices("weight", weight, [torch.uint8])
        *leading, size = weight.shape
        if size % 16:
            raise ValueError(f"weight has shape {list(weight.shape)}, expected [out, in / 2], in a multiple of 32")
        checks.check_shape(f"weight_scale, for a weight {list(weight.shape)},", weight_scale, *leading, size // 8)
        checks.check_dtype("weight_scale", weight_scale, [torch.float8_e4m3fn])
        checks.check_shape("weight_scale_2", weight_scale_2, *leading[:-1])
        checks.check_float("weight_scale_2", weight_scale_2)
        checks.check_operands(weight=weight, weight_scale=weight_scale, weight_scale_2=weight_scale_2)
        of_blocks = weight_scale.detach().view(torch.uint8)
        if weight.numel() and not weight.is_meta:
            if of_blocks.amax() >= 0x7F:
                raise ValueError("weight_scale holds NaN or a negative number, expected finite scales without a sign")
            if not weight_scale_2.isfinite().all():
                raise ValueError("weight_scale_2 holds NaN or infinity, expected finite scales")
        of_rows = weight.new_empty(*leading, 1, dtype=torch.float32).copy_(weight_scale_2.detach()[..., None, None])
        scales = torch.cat([F.pad(of_blocks, (0, -(size // 8) % 4)), of_rows.view(torch.uint8)], -1)
        return cls("NVFP4", _repacked(weight, "NVFP4"), scales.contiguous(), (1, 16))

    @classmethod
    def from_int4(cls, weight_packed: Tensor, weight_scale: Tensor, shape: Sequence[int] | Tensor) -> Self:
        """From compressed-tensors' symmetric int32 [out, in / 8], scales [out, groups] and `weight_shape`.

        The first two may have a leading axis of experts, which `shape` may leave out.
        """
        check_matrices("weight_packed", weight_packed, [torch.int32])
        sizes = shape.tolist() if isinstance(shape, Tensor) else list(shape)
        *leading, words = weight_packed.shape
        if sizes not in ([*leading, 8 * words], [leading[-1], 8 * words]) or words % 4:
            expected = "[out, in] for words [out, in / 8], with in a multiple of 32"
            raise ValueError(f"shape is {sizes} and weight_packed {list(weight_packed.shape)}, expected {expected}")
        check_matrices("weight_scale", weight_scale, checks.FLOAT_DTYPES)
        checks.check_shape("weight_scale", weight_scale, *leading, "groups")
        checks.check_operands(weight_packed=weight_packed, weight_scale=weight_scale)
        if words // 4 % weight_scale.shape[-1]:
            expected = f"to cut rows of {8 * words} into equal groups, each a multiple of 32"
            raise ValueError(f"weight_scale has shape {list(weight_scale.shape)}, expected {expected}")
        if not weight_scale.is_meta and not weight_scale.isfinite().all():
            raise ValueError("weight_scale holds NaN or infinity, expected finite scales")
        dtype = torch.bfloat16 if weight_scale.dtype == torch.bfloat16 else torch.float32
        scales = weight_scale.new_empty(weight_scale.shape, dtype=dtype).copy_(weight_scale.detach())
        values = _repacked(weight_packed.contiguous().view(torch.uint8), "INT4")
        return cls("INT4", values, scales.view(torch.uint8), (1, 8 * words // scales.shape[-1]))

    @classmethod
    def cat(cls, weights: Sequence["QuantizedWeight"]) -> Self:
        """Join along the output axis. Where an FP8 part ends inside a block, the blocks get fewer rows."""
        _check_alike(weights, any_rows=True)
        rows = math.gcd(*(part.block_size[0] for part in weights), *(part.shape[-2] for part in weights[:-1]))
        values = torch.cat([part.values for part in weights], -2)
        scales = torch.cat([part._scales_of(0, part.shape[-2], rows) for part in weights], -2)
        return cls(weights[0].format, values, scales, (rows, weights[0].block_size[1]))

    @classmethod
    def stack(cls, weights: Sequence["QuantizedWeight"]) -> Self:
        """Make [E, out, in] of one matrix for each expert."""
        _check_alike(weights, any_rows=False)
        rows = math.gcd(*(part.block_size[0] for part in weights))
        values = torch.stack([part.values for part in weights])
        scales = torch.stack([part._scales_of(0, part.shape[-2], rows) for part in weights])
        return cls(weights[0].format, values, scales, (rows, weights[0].block_size[1]))

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, size = self.values.shape
        if self.format in CODE_VALUES:
            size *= 2
        elif self.format in BLOCKS:
            size = size // BLOCKS[self.format].value_bytes * BLOCKS[self.format].weights
        return *leading, size

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str) -> Self:
        device = torch.device(device)
        return replace(self, values=self.values.to(device), scales=self.scales.to(device))

    def select_rows(self, rows: Tensor | Sequence[int] | slice) -> Self:
        """A copy of these output rows. A tensor of indices on the weight's device needs no host sync."""
        if isinstance(rows, slice) and rows.step in (None, 1):
            start, stop, _ = rows.indices(self.shape[-2])
            values, block_rows = self.values[..., rows, :].clone(), math.gcd(self.block_size[0], start)
            scales = self._scales_of(start, max(start, stop), block_rows)
        else:
            index, block_rows = self._index("rows", rows, self.shape[-2]), 1
            values = self.values.index_select(-2, index)
            scales = self.scales.index_select(-2, index // self.block_size[0])
        return replace(self, values=values, scales=scales, block_size=(block_rows, self.block_size[1]))

    def select_experts(self, experts: Tensor | Sequence[int] | slice) -> Self:
        """A copy of these experts' matrices, in this order."""
        if self.values.ndim != 3:
            raise ValueError(f"the weight has shape {list(self.shape)}, expected [experts, out, in]")
        index = self._index("experts", experts, self.shape[0])
        return replace(self, values=self.values.index_select(0, index), scales=self.scales.index_select(0, index))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights, computed in fp32 and rounded once."""
        checks.check_choice("dtype", dtype, (*checks.FLOAT_DTYPES, torch.float64))
        out = self.values.new_empty(self.shape, dtype=dtype)
        for values, scales, rows in batches(self.values, self._scales_of(0, self.shape[-2], 1), out):
            if self.format in CODE_VALUES:
                blocks = decode_codes(values, self.format).unflatten(1, (-1, self.block_size[1]))
                rows[:] = (blocks * self._four_bit_scales(scales)[:, : blocks.shape[1], None]).flatten(1)
            elif self.format == "FP8":
                factors = scales.view(torch.float32).repeat_interleave(self.block_size[1], 1)
                rows[:] = values.view(torch.float8_e4m3fn).float() * factors[:, : values.shape[1]]
            else:
                rows[:] = decode(values, scales, self.format)
        return out

    @property
    def _scale_bytes(self) -> int:
        """Of one block. INT4's scales are bf16 if their size says so."""
        if self.format == "INT4" and self.scales.shape[-1] == 2 * (self.shape[-1] // self.block_size[1]):
            return 2
        if self.format in BLOCKS:
            return BLOCKS[self.format].scale_bytes
        return 1 if self.format in ("MXFP4", "NVFP4") else 4

    def _four_bit_scales(self, scales: Tensor) -> Tensor:
        """In fp32, of these rows' bytes."""
        if self.format == "NVFP4":
            return scales.view(torch.float8_e4m3fn).float() * scales.view(torch.float32)[:, -1:]
        return scales.view({1: torch.float8_e8m0fnu, 2: torch.bfloat16, 4: torch.float32}[self._scale_bytes]).float()

    def _scales_of(self, start: int, stop: int, block_rows: int) -> Tensor:
        """The scales of these rows, repeated for blocks of fewer rows."""
        first_rows = torch.arange(start, stop, block_rows, device=self.device)
        return self.scales.index_select(-2, first_rows // self.block_size[0])

    def _index(self, name: str, chosen: Tensor | Sequence[int] | slice, count: int) -> Tensor:
        if isinstance(chosen, slice):
            chosen = range(count)[chosen]
        if not isinstance(chosen, Tensor):
            for index in chosen:
                checks.check_range(f"an entry of {name}", index, 0, count - 1)
            return torch.tensor(chosen, dtype=torch.int64, device=self.device)
        checks.check_shape(name, chosen, "count")
        checks.check_dtype(name, chosen, checks.INDEX_DTYPES)
        checks.check_values(((chosen >= 0) & (chosen < count)).all(), f"{name} has an entry outside 0 to {count - 1}")
        return chosen.to(self.device)


def check_matrices(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor")
    if tensor.ndim not in (2, 3) or not tensor.shape[-1]:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [out, in] or [experts, out, in], in > 0")
    checks.check_dtype(name, tensor, dtypes)


def check_weight(name: str, weight: QuantizedWeight, *expected: int | str) -> None:
    """As `check_shape`, on the shape that the weight has when decoded."""
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{name} is a {type(weight).__name__}, expected a QuantizedWeight")
    checks.check_shape(name, torch.empty(weight.shape, device="meta"), *expected)


def checked_block(block_size: Sequence[int]) -> tuple[int, int]:
    if not isinstance(block_size, Sequence) or len(block_size) != 2:
        raise ValueError(f"block_size is {block_size!r}, expected [rows, columns]")
    for size in block_size:
        checks.check_range("an entry of block_size", size, 1)
    return block_size[0], block_size[1]


def _check_alike(weights: Sequence[QuantizedWeight], any_rows: bool) -> None:
    checks.check_range("the number of weights", len(weights), 1)
    first = weights[0]
    *experts, rows, columns = first.shape if isinstance(first, QuantizedWeight) else (0, 0)
    shape: list[int | str] = [*experts, "out", columns] if any_rows else [rows, columns]
    for index, part in enumerate(weights):
        name = f"weights[{index}]"
        check_weight(name, part, *shape)
        checks.check_operands(**{"weights[0]": first.values, name: part.values})
        got, expected = (f"{each.format} in blocks of {each.block_size[1]} columns" for each in (part, first))
        if got != expected:
            raise ValueError(f"{name} is {got}, expected {expected} as weights[0] is")
        if part._scale_bytes != first._scale_bytes:
            raise ValueError(f"only one of {name} and weights[0] has bf16 scales, expected both or neither")


def _repacked(data: Tensor, format: str) -> Tensor:
    """The values for 4-bit codes that come in order, the low nibble first."""
    values = data.new_empty(data.shape)
    for source, some_values in batches(data, values):
        some_values[:] = pack_codes(split_nibbles(source), format)
    return values


def batches(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same rows of each tensor, a few at a time."""
    if tensors[0].numel() and not tensors[0].is_meta:
        rows = cdiv(_BYTES_AT_ONCE, tensors[0].shape[-1])
        yield from zip(*(tensor.flatten(0, -2).split(rows) for tensor in tensors), strict=True)
