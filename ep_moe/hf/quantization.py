"""Reads a checkpoint's `quantization_config`, for training and for the Engine. packed_slices.py reads its tensors."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

from ep_moe._utils.checks import check_choice
from ep_moe.kernels.quant.weight import checked_block

_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt")


class Scheme(NamedTuple):
    """One way in which a checkpoint stores matrices."""

    method: str  # the config's quant_method, which decides the names of the tensors
    format: str  # of a QuantizedWeight
    block_size: tuple[int, int]  # the rows and columns under one scale. 0 stands for all.


class Quantization(NamedTuple):
    schemes: tuple[Scheme, ...]  # several with mixed precision, where a matrix's tensors show which it has

    @property
    def format(self) -> str:
        """The narrowest, which mixed precision gives to the experts."""
        return next((scheme.format for scheme in self.schemes if scheme.format != "FP8"), "FP8")


def quantization_of(config: Any) -> Quantization | None:
    """None for plain weights. Raises for a setting that cannot be followed."""
    found = [each for part in _parts(config) if (each := getattr(part, "quantization_config", None))]
    if not found:
        return None
    settings = _table(found[0].to_dict() if hasattr(found[0], "to_dict") else found[0], "")
    _expect(settings, "quant_method", *_METHODS)
    method = settings["quant_method"]
    if method == "compressed-tensors":
        formats = _compressed_tensors(settings)
    elif method == "modelopt":
        formats = _modelopt(settings)
    else:
        formats = [("MXFP4", (1, 32)) if method == "mxfp4" else _block_fp8(settings)]
    return Quantization(tuple(dict.fromkeys(Scheme(method, *format) for format in formats)))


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


def _table(settings: Any, within: str) -> Mapping[str, Any]:
    if not isinstance(settings, Mapping):
        name = f"quantization_config.{within}".rstrip(".")
        raise ValueError(f"{name} is {settings!r}, expected a table of settings")
    return settings


def _tables(settings: Mapping[str, Any], name: str) -> dict[str, Mapping[str, Any]]:
    """Those that the setting `name` lists, by their paths."""
    if not settings.get(name):
        raise ValueError(f"quantization_config has no {name}")
    return {f"{name}.{key}.": _table(each, f"{name}.{key}") for key, each in _table(settings[name], name).items()}


def _expect(settings: Mapping[str, Any], name: str, *choices: object, within: str = "") -> None:
    check_choice(f"quantization_config.{within}{name}", settings.get(name), choices)


def _block(settings: Mapping[str, Any], name: str, within: str = "") -> tuple[int, int]:
    try:
        return checked_block(settings.get(name))  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        found = f"quantization_config.{within}{name} is {settings.get(name)}"
        raise ValueError(f"{found}, expected [rows, columns]") from error


def _block_fp8(settings: Mapping[str, Any]) -> tuple[str, tuple[int, int]]:
    _expect(settings, "activation_scheme", "dynamic", None)
    _expect(settings, "fmt", "e4m3", "float8_e4m3fn", None)
    return "FP8", _block(settings, "weight_block_size")


def _modelopt(settings: Mapping[str, Any]) -> list[tuple[str, tuple[int, int]]]:
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    formats = []
    for within, layer in (_tables(settings, "quantized_layers") if is_mixed else {"": settings}).items():
        _expect(layer, "quant_algo", "NVFP4", "W4A16_NVFP4", "FP8", within=within)
        if layer["quant_algo"] != "FP8":
            _expect(layer, "group_size", 16, None, within=within)
        formats.append(("FP8", (0, 0)) if layer["quant_algo"] == "FP8" else ("NVFP4", (1, 16)))
    return formats


def _compressed_tensors(settings: Mapping[str, Any]) -> list[tuple[str, tuple[int, int]]]:
    readers = {"pack-quantized": _int4, "nvfp4-pack-quantized": _nvfp4, "float-quantized": _fp8}
    _expect(settings, "format", *readers, "mixed-precision")
    _expect(settings, "quantization_status", "compressed", None)
    for name in ("kv_cache_scheme", "sparsity_config", "transform_config"):
        _expect(settings, name, None, {})
    formats = []
    for within, group in _tables(settings, "config_groups").items():
        allowed = readers if settings["format"] == "mixed-precision" else (None, settings["format"])
        _expect(group, "format", *allowed, within=within)
        _expect(group, "output_activations", None, within=within)
        read = readers[group.get("format") or settings["format"]]
        if read is _int4:
            _expect(group, "input_activations", None, within=within)
        within += "weights."
        weights = {"type": "int", "symmetric": True, **_table(group.get("weights") or {}, within)}  # the defaults
        _expect(weights, "symmetric", True, within=within)
        # "weight" and "static" order the columns only while GPTQ calibrates. "group" needs an index to decode.
        _expect(weights, "actorder", None, False, "weight", "static", within=within)
        formats.append(read(weights, within))
    return formats


def _int4(weights: Mapping[str, Any], within: str) -> tuple[str, tuple[int, int]]:
    for name, value in {"num_bits": 4, "type": "int", "strategy": "group"}.items():
        _expect(weights, name, value, within=within)
    _expect(weights, "group_size", 32, 64, 128, within=within)
    return "INT4", (1, weights["group_size"])


def _nvfp4(weights: Mapping[str, Any], within: str) -> tuple[str, tuple[int, int]]:
    for name, value in {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}.items():
        _expect(weights, name, value, within=within)
    return "NVFP4", (1, 16)


def _fp8(weights: Mapping[str, Any], within: str) -> tuple[str, tuple[int, int]]:
    for name, value in {"num_bits": 8, "type": "float"}.items():
        _expect(weights, name, value, within=within)
    _expect(weights, "strategy", "tensor", "channel", "block", within=within)
    if weights["strategy"] == "block":
        return "FP8", _block(weights, "block_structure", within)
    return "FP8", (int(weights["strategy"] == "channel"), 0)
