"""PEFT's folder of LoRA adapters, without importing PEFT: its config, its tensors' names, and its layout of experts.

PEFT wraps an adapted module, which becomes the wrapper's `base_layer`. For `target_parameters` there is a wrapper for
each parameter, with that of the module's first parameter innermost. The tensors' names follow from that.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from ep_moe._utils.files import check_format, read_json
from ep_moe.hf.files import checksum, open_tensors

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX, BASE_LAYER = "base_model.model.", ".base_layer"

_FORMAT, _VERSION = "ep_moe adapter export", 1
# Each setting that is applied, with its types. One that is null or absent has PEFT's default.
_APPLIED: dict[str, Any] = {
    "r": int, "lora_alpha": (int, float), "lora_dropout": (int, float), "use_rslora": bool, "bias": str,
    "rank_pattern": dict, "alpha_pattern": dict, "target_modules": (list, str), "exclude_modules": (list, str),
    "target_parameters": list, "modules_to_save": list, "layers_to_transform": (list, int),
    "layers_pattern": (list, str), "ensure_weight_tying": bool,
}  # fmt: skip
# These describe the adapter, or act only beside a setting that is refused.
_WITHOUT_EFFECT = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "megatron_core", "qalora_group_size", "eva_config", "runtime_config",
}  # fmt: skip
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA, OLoRA and others change the base weights


class LoraConfig:
    """The settings of an `adapter_config.json`. Refuses by name those under which PEFT computes more than LoRA."""

    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise FileNotFoundError(f"'{file.parent}' has no {CONFIG}: name a folder of PEFT's, or an adapter file")
        self._file, given = file, {key: value for key, value in read_json(file).items() if value is not None}
        if given.get("peft_type") != "LORA":
            raise ValueError(f"peft_type is {given.get('peft_type')!r} in '{file}', expected 'LORA'")
        for key, value in given.items():
            if key in _APPLIED:
                self._require(key, value, isinstance(value, _APPLIED[key]))
            elif key == "init_lora_weights":
                self._require(key, value, value in _PLAIN_STARTS)
            else:
                self._require(key, value, not value or key in _WITHOUT_EFFECT)
        self._settings: dict[str, Any] = {"r": 8, "lora_alpha": 8} | given
        self.all_linear = str(given.get("target_modules")).lower() == "all-linear"  # PEFT itself saves a list instead
        self.dropout = given.get("lora_dropout", 0.0)
        self._require("lora_dropout", self.dropout, 0 <= self.dropout < 1)
        for key, pattern, kind in (("r", "rank_pattern", int), ("lora_alpha", "alpha_pattern", (int, float))):
            for name, value in ((key, self._settings[key]), *((pattern, v) for v in given.get(pattern, {}).values())):
                self._require(name, value, isinstance(value, kind) and 0 < value < math.inf)

    def rank_and_alpha(self, name: str | None = None) -> tuple[int, float]:
        """Of the module or parameter `name`, or else the defaults. The scale is their ratio, under rsLoRA too."""

        def setting(key: str, pattern: str) -> Any:
            patterns = self._settings.get(pattern, {}).items() if name else ()
            found = (value for each, value in patterns if self._match(pattern, rf"(.*\.)?({each})$", name))
            return next(found, self._settings[key])

        rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
        return rank, alpha * math.sqrt(rank) if self._settings.get("use_rslora") else float(alpha)

    def adapts_module(self, path: str, is_inner_linear: bool) -> bool:
        """An inner Linear is any but the head, which is what "all-linear" stands for."""
        is_target = is_inner_linear if self.all_linear else self._lists("target_modules", path)
        if self._lists("exclude_modules", path) or self.saves(path) or not is_target:
            return False
        targets, layers = self._settings["target_modules"], self._settings.get("layers_to_transform", [])
        if isinstance(targets, str) or path in targets or layers == []:
            return True
        lists = self._settings.get("layers_pattern") or []
        starts = [rf"(?:^|.*?\.){name}" for name in ([lists] if isinstance(lists, str) else lists)] or [r".*?\.[^.]*"]
        found = (self._match("layers_pattern", rf"{start}\.(?P<layer>\d+)\.", path) for start in starts)
        layer = next((int(match["layer"]) for match in found if match), None)
        return layer in (layers if isinstance(layers, list) else [layers])

    def adapts_parameter(self, name: str) -> bool:
        return self._lists("target_parameters", name)

    def saves(self, path: str) -> bool:
        """Whether PEFT trains a copy of this module, or of one around it."""
        names = self._settings.get("modules_to_save", ())
        return any(self._match("modules_to_save", rf"(^|.*\.){name}($|\.)", path) for name in names)

    def _lists(self, key: str, name: str) -> bool:
        """A string is a regular expression for the whole name, and a list holds the ends of names."""
        if isinstance(listed := self._settings.get(key, ()), str):
            return bool(listed and self._match(key, rf"(?:{listed})\Z", name))
        return any(f".{name}".endswith(f".{end}") for end in listed)

    def _match(self, key: str, expression: str, name: Any) -> re.Match | None:
        try:
            return re.match(expression, name)
        except re.error as error:
            raise ValueError(f"{key} in '{self._file}' is no regular expression: {error}") from error

    def _require(self, key: str, value: Any, holds: bool) -> None:
        if not holds:
            raise ValueError(f"{key} is {value!r} in '{self._file}', which ep_moe cannot apply")


def factor_keys(path: str, index: int = 0, wrappers: int = 1) -> tuple[str, str]:
    """The names of a and b for the `index`-th adapted parameter of the module at `path`, which has `wrappers`."""
    stem = f"{PREFIX}{path}{BASE_LAYER * (wrappers - 1 - index)}"
    return f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"


def base_key(name: str, wrappers: dict[str, int]) -> str:
    """The name of one of the base model's tensors, given how many wrappers each module has."""
    parts = name.split(".")
    inner = (BASE_LAYER * wrappers.get(".".join(parts[: end + 1]), 0) for end in range(len(parts)))
    return PREFIX + ".".join(part + steps for part, steps in zip(parts, inner, strict=True))


def join_experts(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """From [E, rank, in] and [E, out, rank] to [E · rank, in] and [out, rank · E], where the expert is fastest."""
    return a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)


def split_experts(a: Tensor, b: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    return a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts)).permute(2, 0, 1)


def exact_patterns(values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A `rank_pattern` or `alpha_pattern` for just these names."""
    return {f"^{re.escape(name)}": value for name, value in values}


def header_for(tensors: dict[str, Tensor], base: str) -> dict[str, str]:
    """The checksum is in the file itself, so it goes when PEFT saves other adapters in its place."""
    ours = {"ep_moe_version": str(_VERSION), "ep_moe_checksum": str(checksum(tensors)), "ep_moe_base": base}
    return {"format": "pt", **ours}


def base_of(folder: Path) -> tuple[str | None, str | None]:
    """The sample of the base model's weights that `header_for` was given, and that model's name."""
    with open_tensors(folder / WEIGHTS) as opened:
        sample = (opened.metadata() or {}).get("ep_moe_base")
    name = read_json(folder / CONFIG).get("base_model_name_or_path")
    return sample, name if isinstance(name, str) else None


def is_exported(file: Path) -> bool:
    """Whether `export_adapters` wrote this file of weights. Raises for one of a later version."""
    try:
        with open_tensors(file) as opened:
            header = opened.metadata() or {}
    except (FileNotFoundError, ValueError):
        return False
    if "ep_moe_version" in header:
        check_format(file, {"format": _FORMAT, "version": header["ep_moe_version"]}, _FORMAT, _VERSION)
    return "ep_moe_version" in header


def read_weights(file: Path) -> dict[str, Tensor]:
    if not file.exists() and file.with_suffix(".bin").exists():
        raise ValueError(f"'{file.with_suffix('.bin')}' is a pickle, which ep_moe does not read: save safetensors")
    with open_tensors(file) as opened:
        header = opened.metadata() or {}
        tensors = {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118 (it is no dict)
    if is_exported(file) and header.get("ep_moe_checksum") != str(checksum(tensors)):
        raise ValueError(f"'{file}' is damaged: it does not match its checksum")
    return tensors
