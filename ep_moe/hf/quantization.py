"""Reads a quantised checkpoint as a plain one: its `quantization_config`, and its tensors under their plain names.

| Format | In place of `X.weight` [out, in], or of the experts' `X` |
| FP8    | the same name in E4M3, and `…_scale_inv` with a scale for each block |
| MXFP4  | `X_blocks` [E, out, in / 32, 16] and `X_scales` [E, out, in / 32]. The model's `X` is [E, in, out]. |
| INT4   | `X.weight_packed` [out, in / 8], `X.weight_scale` [out, groups] and `X.weight_shape` |
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe._utils.checks import check_choice
from ep_moe._utils.tensors import cdiv
from ep_moe.hf.files import FLOATS, main_dtype
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.kernels.quant.weight import checked_block

_DTYPES = FLOATS | {
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu, "U8": torch.uint8, "I32": torch.int32,
    "I64": torch.int64,
}  # fmt: skip
_CPU = torch.device("cpu")
_SCALES = ("BF16", "F16", "F32")
# What is left over of these belongs to a scheme that the config does not describe.
_COMPANIONS = ("_scale_inv", ".weight_scale", ".weight_scale_2", ".weight_zero_point", ".weight_g_idx", ".input_scale")


class Quantization(NamedTuple):
    format: str  # of a QuantizedWeight
    block_size: tuple[int, int]


def quantization_of(config: Any) -> Quantization | None:
    """None for plain weights. Raises for a setting that cannot be followed."""
    found = [_as_dict(each) for part in _parts(config) if (each := getattr(part, "quantization_config", None))]
    if not found:
        return None
    settings = found[0]
    _expect(settings, "quant_method", "fp8", "mxfp4", "compressed-tensors")
    if settings["quant_method"] == "mxfp4":
        return Quantization("MXFP4", (1, 32))
    if settings["quant_method"] == "compressed-tensors":
        return Quantization("INT4", (1, _int4_group(settings)))
    _expect(settings, "activation_scheme", "dynamic", None)
    _expect(settings, "fmt", "e4m3", "float8_e4m3fn", None)
    try:
        return Quantization("FP8", checked_block(settings.get("weight_block_size")))  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        found_block = settings.get("weight_block_size")
        raise ValueError(f"quantization_config.weight_block_size is {found_block}, expected [rows, columns]") from error


def without_quantization(config: Any) -> Any:
    """transformers and PEFT would take the model for one with transformers' own quantised layers."""
    if not any(getattr(part, "quantization_config", None) for part in _parts(config)):
        return config
    config = copy.deepcopy(config)
    for part in _parts(config):
        vars(part).pop("quantization_config", None)
    return config


def _parts(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config()


def _as_dict(settings: Any) -> Mapping[str, Any]:
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    if not isinstance(settings, Mapping):
        raise ValueError(f"quantization_config is {settings!r}, expected a table of settings")
    return settings


def _expect(settings: Mapping[str, Any], name: str, *choices: object, within: str = "") -> None:
    check_choice(f"quantization_config.{within}{name}", settings.get(name), choices)


def _int4_group(settings: Mapping[str, Any]) -> int:
    """The inputs that share a scale, if the scheme is one that we decode."""
    _expect(settings, "format", "pack-quantized")
    _expect(settings, "quantization_status", "compressed", None)
    for name in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        _expect(settings, name, None, {})
    if not settings.get("config_groups"):
        raise ValueError("quantization_config has no config_groups")
    sizes: tuple[int, ...] = (32, 64, 128)
    for name, group in settings["config_groups"].items():
        within = f"config_groups.{name}."
        _expect(group, "format", None, "pack-quantized", within=within)
        for side in ("input_activations", "output_activations"):
            _expect(group, side, None, within=within)
        weights = {"type": "int", "symmetric": True, **(group.get("weights") or {})}  # the format's defaults
        wanted = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
        for setting, value in wanted.items():
            _expect(weights, setting, value, within=f"{within}weights.")
        # "weight" and "static" order the columns only while GPTQ calibrates. "group" needs an index to decode.
        _expect(weights, "actorder", None, False, "weight", "static", within=f"{within}weights.")
        _expect(weights, "group_size", *sizes, within=f"{within}weights.")
        sizes = (weights["group_size"],)  # the same in all groups
    return sizes[0]


@dataclass(frozen=True)
class PackedSlice:
    """Stands in for the lazy slice of the plain tensor. Indexing widens it, to `dtype` on `device`."""

    key: str  # of the stored values
    quantization: Quantization
    parts: tuple[Any, ...]  # lazy slices: the values, the scales, and for INT4 the shape
    shape: tuple[int, ...]  # [out, in] or [E, out, in]
    dtype: torch.dtype = torch.bfloat16
    device: torch.device = _CPU

    @property
    def transposed(self) -> bool:
        """Whether the plain tensor is [E, in, out]."""
        return self.quantization.format == "MXFP4"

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

    def packed(self, device: torch.device, experts: slice = slice(None)) -> QuantizedWeight:
        """Reads only these experts, and nothing for the meta device."""
        values, scales = (_read(part, experts, device) for part in self.parts[:2])
        try:
            if self.quantization.format == "FP8":
                return QuantizedWeight.from_fp8(values, scales, self.quantization.block_size)
            if self.quantization.format == "MXFP4":
                return QuantizedWeight.from_mxfp4(values, scales)
            shape = self.shape if values.is_meta else self.parts[2][:].tolist()
            return QuantizedWeight.from_int4(values, scales, shape)
        except ValueError as error:
            raise ValueError(f"{self.key} cannot be read: {error}") from error


def _read(part: Any, index: slice, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(part.get_shape(), dtype=_DTYPES[part.get_dtype()], device=device)[index]
    return part[index].to(device)


def plain_slices(stored: Mapping[str, Any], quantization: Quantization | None) -> dict[str, Any]:
    """`stored`, with a `PackedSlice` for each quantised matrix. It widens to the dtype of the other tensors."""
    left = dict(stored)
    if quantization is None:
        return left
    find = {"FP8": _fp8, "MXFP4": _mxfp4, "INT4": _int4}[quantization.format]
    packed = dict(found for key in stored if key in left and (found := find(key, left, quantization)))
    if both := packed.keys() & left.keys():
        raise ValueError(f"the checkpoint holds {min(both)} both plain and quantised")
    for key in left:
        if key.endswith(_COMPANIONS):
            raise ValueError(f"the checkpoint holds {key}, which belongs to no weight in {quantization.format}")
    dtype = main_dtype({key: part for key, part in left.items() if part.get_dtype() in FLOATS}) or torch.bfloat16
    return left | widening_to(packed, dtype, _CPU)


def widening_to(slices: Mapping[str, Any], dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    return {
        key: replace(part, dtype=dtype, device=device) if isinstance(part, PackedSlice) else part
        for key, part in slices.items()
    }


def _fp8(key: str, left: dict[str, Any], quantization: Quantization) -> tuple[str, PackedSlice] | None:
    if left[key].get_dtype() != "F8_E4M3":
        return None
    shape = left[key].get_shape()
    if len(shape) not in (2, 3):
        raise ValueError(f"{key} is FP8 of shape {shape}, expected a matrix, or one for each expert")
    grid = [*shape[:-2], *map(cdiv, shape[-2:], quantization.block_size)]
    parts = left.pop(key), _take(left, f"{key}_scale_inv", grid, (*_SCALES, "F8_E8M0", "U8"), key)
    return key, PackedSlice(key, quantization, parts, tuple(shape))


def _mxfp4(key: str, left: dict[str, Any], quantization: Quantization) -> tuple[str, PackedSlice] | None:
    if not key.endswith("_blocks"):
        return None
    name, shape = key.removesuffix("_blocks"), left[key].get_shape()
    if len(shape) != 4 or shape[3] != 16 or left[key].get_dtype() != "U8":
        raise ValueError(f"{key} is {left[key].get_dtype()} {shape}, expected U8 [experts, out, in / 32, 16]")
    parts = left.pop(key), _take(left, f"{name}_scales", shape[:3], ("U8",), key)
    return name, PackedSlice(key, quantization, parts, (*shape[:2], shape[2] * 32))


def _int4(key: str, left: dict[str, Any], quantization: Quantization) -> tuple[str, PackedSlice] | None:
    if not key.endswith(".weight_packed"):
        return None
    name, shape, group = key.removesuffix("_packed"), left[key].get_shape(), quantization.block_size[1]
    if len(shape) != 2 or shape[1] * 8 % group or left[key].get_dtype() != "I32":
        raise ValueError(f"{key} is {left[key].get_dtype()} {shape}, expected I32 [out, in / 8] in groups of {group}")
    rows, columns = shape[0], shape[1] * 8
    scales = _take(left, f"{name}_scale", [rows, columns // group], _SCALES, key)
    parts = left.pop(key), scales, _take(left, f"{name}_shape", [2], ("I32", "I64"), key)
    return name, PackedSlice(key, quantization, parts, (rows, columns))


def _take(left: dict[str, Any], key: str, shape: Sequence[int], dtypes: Collection[str], values: str) -> Any:
    if key not in left:
        raise ValueError(f"the checkpoint lacks {key}, which the quantised {values} needs")
    part = left.pop(key)
    if part.get_shape() != list(shape):
        raise ValueError(f"{key} has shape {part.get_shape()}, expected {list(shape)} for {values}")
    if part.get_dtype() not in dtypes:
        raise ValueError(f"{key} has dtype {part.get_dtype()}, expected one of {', '.join(dtypes)}")
    return part
