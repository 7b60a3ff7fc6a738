"""Shows a quantised checkpoint as a plain one: each packed matrix under its plain name, with its shapes checked.

| Method             | Format | In place of `X.weight` [out, in], or of the experts' `X` |
| fp8                | FP8    | the same name in E4M3, and `…_scale_inv` with a scale for each block |
| mxfp4              | MXFP4  | `X_blocks` [E, out, in / 32, 16] and `X_scales`. The model's `X` is [E, in, out]. |
| modelopt           | NVFP4  | `X.weight` [out, in / 2], `X.weight_scale` [out, in / 16] and `X.weight_scale_2` |
| compressed-tensors | NVFP4  | `X.weight_packed`, `X.weight_scale` and `X.weight_global_scale`, which divides |
| compressed-tensors | INT4   | `X.weight_packed` [out, in / 8], `X.weight_scale` [out, groups] and `X.weight_shape` |
| either of those    | FP8    | `X.weight` in E4M3, and `X.weight_scale` for the matrix, each row or each block |
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.hf.files import FLOATS, main_dtype
from ep_moe.hf.quantization import Quantization, Scheme
from ep_moe.kernels.quant import QuantizedWeight

_DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "U8": torch.uint8, "I32": torch.int32,
}  # fmt: skip
_CPU = torch.device("cpu")
_SCALES = ("BF16", "F16", "F32")
_FP8_BLOCK = 128  # a scale for a whole axis is repeated for blocks of this size, which FP8 tensor cores take
# Static scales for activations and the KV cache. We round neither by them, so the weights are all that is quantised.
_CALIBRATION = (
    ".input_scale", ".input_global_scale", ".k_proj.k_scale", ".v_proj.v_scale", ".k_proj.k_bias", ".v_proj.v_bias",
)  # fmt: skip
# What is left over of these belongs to a scheme that the config does not describe.
_COMPANIONS = (
    "_scale_inv", ".weight_scale", ".weight_scale_2", ".weight_global_scale", ".weight_zero_point", ".weight_g_idx",
    ".input_scale", ".pre_quant_scale",
)  # fmt: skip


@dataclass(frozen=True)
class PackedSlice:
    """Stands in for the lazy slice of the plain tensor. Indexing widens it, to `dtype` on `device`."""

    key: str  # of the stored values
    scheme: Scheme
    parts: tuple[Any, ...]  # lazy slices: the values, the scales, and for NVFP4 the matrix's own scale
    shape: tuple[int, ...]  # [out, in] or [E, out, in]
    dtype: torch.dtype = torch.bfloat16
    device: torch.device = _CPU

    @property
    def transposed(self) -> bool:
        """Whether the plain tensor is [E, in, out]."""
        return self.scheme.format == "MXFP4"

    def get_shape(self) -> list[int]:
        return [*self.shape[:-2], *self.shape[:-3:-1]] if self.transposed else list(self.shape)

    def get_dtype(self) -> str:
        return next(name for name, dtype in FLOATS.items() if dtype == self.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        index = index if isinstance(index, tuple) else (index,)
        experts = slice(None)
        if len(self.shape) == 3 and isinstance(index[0], slice):
            experts, index = index[0], (slice(None), *index[1:])
        wide = self.packed(self.device, experts).dequantize(self.dtype)
        return (wide.mT.contiguous() if self.transposed else wide)[index]

    def packed(self, device: torch.device, experts: slice | int = slice(None)) -> QuantizedWeight:
        """Reads only these experts, and nothing for the meta device. On the CPU, it may share the file's memory."""
        values, scales, *others = (_read(part, experts, device) for part in self.parts)
        method, format, block = self.scheme
        try:
            if format == "FP8":
                block = block[0] or _FP8_BLOCK, block[1] or _FP8_BLOCK
                grid = *values.shape[:-2], *map(cdiv, values.shape[-2:], block)
                return QuantizedWeight.from_fp8(values, scales.expand(grid), block)
            if format == "MXFP4":
                return QuantizedWeight.from_mxfp4(values, scales)
            if format == "NVFP4":
                own = others[0].float().reshape(())
                return QuantizedWeight.from_nvfp4(values, scales, own if method == "modelopt" else own.reciprocal())
            return QuantizedWeight.from_int4(values, scales, self.shape)
        except ValueError as error:
            raise ValueError(f"{self.key} cannot be read: {error}") from error


def _read(part: Any, index: slice | int, device: torch.device) -> Tensor:
    chosen = index if part.get_shape() else ...
    if device.type == "meta":
        return torch.empty(part.get_shape(), dtype=_DTYPES[part.get_dtype()], device=device)[chosen]
    return part[chosen].to(device)


def plain_slices(stored: Mapping[str, Any], quantization: Quantization | None) -> dict[str, Any]:
    """`stored`, with a `PackedSlice` for each quantised matrix. It widens to the dtype of the other tensors."""
    if quantization is None:
        return dict(stored)
    is_calibrated = any(method != "fp8" and format in ("FP8", "NVFP4") for method, format, _ in quantization.schemes)
    left = {key: part for key, part in stored.items() if not (is_calibrated and key.endswith(_CALIBRATION))}
    packed: dict[str, PackedSlice] = {}
    for format, find in {"MXFP4": _mxfp4, "NVFP4": _nvfp4, "INT4": _int4, "FP8": _fp8}.items():
        if schemes := [scheme for scheme in quantization.schemes if scheme.format == format]:
            packed |= dict(found for key in stored if key in left and (found := find(key, left, schemes)))
    if both := packed.keys() & left.keys():
        raise ValueError(f"the checkpoint holds {min(both)} both plain and quantised")
    for key in left:
        if key.endswith(_COMPANIONS):
            formats = " or ".join(dict.fromkeys(scheme.format for scheme in quantization.schemes))
            raise ValueError(f"the checkpoint holds {key}, which belongs to no weight in {formats}")
    dtype = main_dtype({key: part for key, part in left.items() if part.get_dtype() in FLOATS}) or torch.bfloat16
    return left | widening_to(packed, dtype, _CPU)


def widening_to(slices: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    return {
        key: replace(part, dtype=dtype, device=device) if isinstance(part, PackedSlice) else part
        for key, part in slices.items()
    }


# Each of these four takes a matrix's tensors out of `left`, if `key` holds its values, and returns its plain name.
def _fp8(key: str, left: dict[str, Any], schemes: Sequence[Scheme]) -> tuple[str, PackedSlice] | None:
    if left[key].get_dtype() != "F8_E4M3" or key.endswith(_COMPANIONS):
        return None
    shape, is_native = left[key].get_shape(), schemes[0].method == "fp8"
    if len(shape) != 2 and not (is_native and len(shape) == 3):
        raise ValueError(f"{key} is FP8 of shape {shape}, expected a matrix{', or one for each expert' * is_native}")
    grids: dict[tuple[int, ...], Scheme] = {}
    for scheme in schemes:
        grid = (cdiv(size, step or size) for size, step in zip(shape[-2:], scheme.block_size, strict=True))
        grids |= {(*shape[:-2], *grid): scheme} if any(scheme.block_size) else {(): scheme, (1,): scheme}
    name, dtypes = (f"{key}_scale_inv", (*_SCALES, "F8_E8M0", "U8")) if is_native else (f"{key}_scale", _SCALES)
    scales = _take(left, name, grids, dtypes, key)
    return key, PackedSlice(key, grids[tuple(scales.get_shape())], (left.pop(key), scales), tuple(shape))


def _mxfp4(key: str, left: dict[str, Any], schemes: Sequence[Scheme]) -> tuple[str, PackedSlice] | None:
    if not key.endswith("_blocks"):
        return None
    name, shape = key.removesuffix("_blocks"), left[key].get_shape()
    if len(shape) != 4 or shape[3] != 16 or left[key].get_dtype() != "U8":
        raise ValueError(f"{key} is {left[key].get_dtype()} {shape}, expected U8 [experts, out, in / 32, 16]")
    parts = left.pop(key), _take(left, f"{name}_scales", [tuple(shape[:3])], ("U8",), key)
    return name, PackedSlice(key, schemes[0], parts, (*shape[:2], shape[2] * 32))


def _nvfp4(key: str, left: dict[str, Any], schemes: Sequence[Scheme]) -> tuple[str, PackedSlice] | None:
    suffix, own = (".weight", "scale_2") if schemes[0].method == "modelopt" else (".weight_packed", "global_scale")
    if not key.endswith(suffix) or left[key].get_dtype() != "U8":
        return None
    name, shape = key.removesuffix("_packed"), left[key].get_shape()
    if len(shape) != 2 or shape[1] % 16:
        raise ValueError(f"{key} is NVFP4 of shape {shape}, expected [out, in / 2], with in a multiple of 32")
    scales = _take(left, f"{name}_scale", [(shape[0], shape[1] // 8)], ("F8_E4M3",), key)
    parts = left.pop(key), scales, _take(left, f"{name}_{own}", [(), (1,)], _SCALES, key)
    return name, PackedSlice(key, schemes[0], parts, (shape[0], shape[1] * 2))


def _int4(key: str, left: dict[str, Any], schemes: Sequence[Scheme]) -> tuple[str, PackedSlice] | None:
    if not key.endswith(".weight_packed"):
        return None
    name, shape, groups = key.removesuffix("_packed"), left[key].get_shape(), [s.block_size[1] for s in schemes]
    if len(shape) != 2 or shape[1] * 8 % min(groups) or left[key].get_dtype() != "I32":
        expected = f"I32 [out, in / 8] in groups of {min(groups)}"
        raise ValueError(f"{key} is {left[key].get_dtype()} {shape}, expected {expected}")
    rows, columns = shape[0], shape[1] * 8
    grids = {(rows, columns // s.block_size[1]): s for s in schemes if columns % s.block_size[1] == 0}
    scales = _take(left, f"{name}_scale", grids, _SCALES, key)
    if (sizes := _take(left, f"{name}_shape", [(2,)], ("I32", "I64"), key)[:].tolist()) != [rows, columns]:
        raise ValueError(f"{name}_shape holds {sizes}, expected {[rows, columns]} for {key}")
    return name, PackedSlice(key, grids[rows, scales.get_shape()[1]], (left.pop(key), scales), (rows, columns))


def _take(left: dict[str, Any], key: str, shapes: Collection[Any], dtypes: Collection[str], values: str) -> Any:
    if key not in left:
        raise ValueError(f"the checkpoint lacks {key}, which the quantised {values} needs")
    part = left.pop(key)
    if tuple(part.get_shape()) not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{key} has shape {part.get_shape()}, expected {expected} for {values}")
    if part.get_dtype() not in dtypes:
        raise ValueError(f"{key} has dtype {part.get_dtype()}, expected one of {', '.join(dtypes)}")
    return part
