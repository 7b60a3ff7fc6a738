"""Corrects what a supported release of transformers reads wrongly from a published config."""

import copy
from typing import Any


def with_partial_rope(config: Any) -> Any:
    """MiniMax M2 publishes `rotary_dim`, which transformers 5.17 ignores: it would rotate the whole of each head."""
    rotated = getattr(config, "rotary_dim", None) if config.model_type == "minimax_m2" else None
    if rotated is None or "partial_rotary_factor" in config.rope_parameters:
        return config
    config = copy.deepcopy(config)
    config.rope_parameters["partial_rotary_factor"] = rotated / config.head_dim
    return config
