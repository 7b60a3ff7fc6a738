"""The table of families. Each is a function from transformers' config to a `Decoder` without weights."""

from collections.abc import Callable
from typing import Any

import torch

from ep_moe.hf.configs import SAME_ARCHITECTURE
from ep_moe.models.decoder import Decoder
from ep_moe.models.families import (
    deepseek,
    gemma4,
    glm4,
    glm5,
    glm_dsa,
    gpt_oss,
    granite,
    kimi_k25,
    kimi_linear,
    minimax,
    mixtral,
    olmoe,
    qwen2,
    qwen3,
    qwen3_next,
)
from ep_moe.models.settings import UnsupportedModelError, require

_FAMILIES: dict[str, Callable[[Any], Decoder]] = {
    "deepseek_v2": deepseek.build_v2,
    "deepseek_v3": deepseek.build_v3,
    "deepseek_v32": deepseek.build_v32,
    "gemma4": gemma4.build,
    "gemma4_text": gemma4.build,
    "glm4_moe": glm4.build,
    "glm4_moe_lite": glm4.build_flash,
    "glm5_next": glm5.build,
    "glm_moe_dsa": glm_dsa.build,
    "gpt_oss": gpt_oss.build,
    "granitemoe": granite.build,
    "kimi_k25": kimi_k25.build,
    "kimi_linear": kimi_linear.build,
    "minimax_m2": minimax.build,
    "mixtral": mixtral.build,
    "olmoe": olmoe.build,
    "qwen2_moe": qwen2.build,
    "qwen3_5_moe": qwen3_next.build_qwen3_5,
    "qwen3_5_moe_text": qwen3_next.build_qwen3_5,
    "qwen3_moe": qwen3.build,
    "qwen3_next": qwen3_next.build,
}


def config_of(name: str, settings: dict[str, Any]) -> Any:
    """transformers' config for the contents of a config.json."""
    import transformers

    family = SAME_ARCHITECTURE.get(settings.get("model_type", ""), settings.get("model_type"))
    check_family(name, family)
    return transformers.CONFIG_MAPPING[family].from_dict(settings | {"model_type": family})


def check_family(name: str, family: str | None) -> None:
    if family not in _FAMILIES:
        known = ", ".join(sorted(_FAMILIES | SAME_ARCHITECTURE))
        raise UnsupportedModelError(f"'{name}' has model_type {family!r}, but the Engine runs only {known}")


def build_model(config: Any) -> Decoder:
    """On the meta device."""
    require("is_causal", getattr(config.get_text_config(), "is_causal", True), True)  # every family's masks read it
    with torch.device("meta"):
        return _FAMILIES[config.model_type](config).requires_grad_(False)
