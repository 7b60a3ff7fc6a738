"""Reads the parts of a transformers config that families share, and refuses what our layers would get wrong."""

import copy
from typing import Any

from ep_moe.attention import Rope, Yarn
from ep_moe.kernels.common.activations import Activation

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


class UnsupportedModelError(ValueError):
    """transformers may run the model, but the Engine does not."""


def require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise UnsupportedModelError(f"{name} is {value!r}, but the Engine runs only {', '.join(map(repr, supported))}")


def require_defaults(config: Any, **defaults: object) -> None:
    """For settings that published configs hold but transformers does not read: they must be absent, or as given."""
    for name, default in defaults.items():
        require(name, getattr(config, name, default), default)


def text_config_of(whole: Any) -> Any:
    """Of a model that may have a vision tower too. Its own config then says whether the head is tied."""
    config = copy.copy(getattr(whole, "text_config", whole))
    config.tie_word_embeddings = whole.tie_word_embeddings
    return config


def activation_of(config: Any) -> Activation:
    require("hidden_act", config.hidden_act, *_ACTIVATIONS)
    # Only some families have a limit. The others ignore the key, even if their config.json holds it.
    limit = config.swiglu_limit if hasattr(type(config), "swiglu_limit") else None
    return Activation(_ACTIVATIONS[config.hidden_act], None if limit is None else float(limit))


def rope_of(config: Any, *, interleaved: bool, partial: bool = False) -> Rope:
    """`partial` says that the caller applies the partial_rotary_factor."""
    given = config.rope_parameters
    require("rope_type", given["rope_type"], "default", "yarn")
    yarn = None
    if given["rope_type"] == "yarn":
        require("RoPE's attention_factor", given.get("attention_factor"), None)
        if not partial:
            require("RoPE's partial_rotary_factor", given.get("partial_rotary_factor", 1.0), 1.0)
        trained = given["original_max_position_embeddings"]
        tuning = {
            name: given[name] for name in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim") if given.get(name)
        }
        tuning["truncate"] = bool(given.get("truncate", True))
        yarn = Yarn(given["factor"] or config.max_position_embeddings / trained, trained, **tuning)
    return Rope(given["rope_theta"], yarn, interleaved)


def rotary_dim_of(config: Any, head_dim: int) -> int:
    """How many of a head's first channels RoPE turns, in a family that reads partial_rotary_factor."""
    factor = config.rope_parameters.get("partial_rotary_factor", 1.0)
    width = int(head_dim * factor)
    if width % 2 or not 0 < width <= head_dim:
        raise UnsupportedModelError(
            f"partial_rotary_factor is {factor}, so RoPE turns {width} of {head_dim} channels: expected whole pairs"
        )
    return width


def window_of(config: Any, layer: int) -> int | None:
    """The layer's sliding window, in a family that has layer_types."""
    kind = config.layer_types[layer]
    require(f"layer_types[{layer}]", kind, "full_attention", "sliding_attention")
    if kind == "sliding_attention" and config.sliding_window is None:
        raise ValueError(f"layer_types[{layer}] is {kind!r}, but sliding_window is None")
    return config.sliding_window if kind == "sliding_attention" else None


def longest_sequence(config: Any) -> int:
    """YaRN is often switched on without a change to max_position_embeddings."""
    given = getattr(config, "rope_parameters", None) or {}
    if given.get("rope_type") != "yarn":
        return config.max_position_embeddings
    return max(config.max_position_embeddings, int((given["factor"] or 0) * given["original_max_position_embeddings"]))
