"""Corrects what a supported release of transformers reads wrongly from a published config."""

import copy
import os
from typing import Any

SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}  # so its remote code need not run


def load_config(name: str | os.PathLike, revision: str | None = None, **overrides: Any) -> Any:
    """As `AutoConfig.from_pretrained`, without remote code."""
    import transformers

    settings = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)[0]
    if family := SAME_ARCHITECTURE.get(settings.get("model_type", "")):
        return transformers.CONFIG_MAPPING[family].from_dict(settings | {"model_type": family}, **overrides)
    return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False, **overrides)


def with_partial_rope(config: Any) -> Any:
    """MiniMax M2 publishes `rotary_dim`, which transformers 5.17 ignores: it would rotate the whole of each head."""
    rotated = getattr(config, "rotary_dim", None) if config.model_type == "minimax_m2" else None
    if rotated is None or "partial_rotary_factor" in config.rope_parameters:
        return config
    config = copy.deepcopy(config)
    config.rope_parameters["partial_rotary_factor"] = rotated / config.head_dim
    return config
