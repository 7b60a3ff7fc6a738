"""The Engine's models: one short file for each family, over shared layers. They only run forward."""

import os
from collections.abc import Callable
from typing import Any

import torch

from ep_moe.models import deepseek, granite, mixtral, olmoe, qwen3
from ep_moe.models.decoder import Decoder
from ep_moe.models.settings import UnsupportedModelError

_FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "deepseek_v2": deepseek.build_v2,
    "deepseek_v3": deepseek.build_v3,
    "granitemoe": granite.build,
    "mixtral": mixtral.build,
    "olmoe": olmoe.build,
    "qwen3_moe": qwen3.build,
}
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}  # which spares its remote code


def read_config(name_or_path: str | os.PathLike, revision: str | None = None) -> Any:
    """The transformers config of a model in one of our families."""
    import transformers

    name = os.fspath(name_or_path)
    if os.path.isfile(name):
        raise ValueError(f"the model '{name}' is a file: give the folder that holds config.json and the weights")
    settings, _ = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)
    if not settings:
        raise FileNotFoundError(f"the model '{name}' has no config.json")
    family = settings.pop("model_type", None)
    family = _SAME_ARCHITECTURE.get(family, family)
    if family not in _FAMILIES:
        known = ", ".join(sorted(_FAMILIES | _SAME_ARCHITECTURE))
        raise UnsupportedModelError(f"'{name}' has model_type {family!r}, but the Engine runs only {known}")
    return transformers.CONFIG_MAPPING[family].from_dict(settings)


def build_model(config: Any) -> Decoder:
    """On the meta device."""
    if quantization := getattr(config, "quantization_config", None):
        raise ValueError(f"the model is quantised ({quantization.get('quant_method')}): expected bf16, fp16 or fp32")
    with torch.device("meta"):
        return _FAMILIES[config.model_type](config)
