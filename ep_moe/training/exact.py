"""Sets up exact mode for training. Its settings are read from the Engine's model, so the two sides cannot differ."""

from typing import Any

from torch import nn

from ep_moe.hf.documents import transformers_model
from ep_moe.hf.fusion.exact import LayerSettings, check_can_be_exact
from ep_moe.models.exact import check_family, heads_of, make_exact
from ep_moe.models.families import build_model
from ep_moe.models.layers import SparseMLP


def exact_settings(model: nn.Module, fuse: bool) -> list[LayerSettings]:
    """For each layer. Refuses a model that cannot be exact."""
    if not hasattr(inner := transformers_model(model), "lm_head"):
        raise ValueError(f"model is a {type(model).__name__}, but exact mode needs a transformers language model")
    if not fuse:
        raise ValueError("fuse is False, but exact mode replaces the model's own layers")
    check_family(inner.config)
    check_can_be_exact(inner)
    make_exact(twin := build_model(inner.config))
    return [
        LayerSettings(heads_of(attention), mlp.activation, mlp.gate.router if isinstance(mlp, SparseMLP) else None)
        for attention, mlp in ((layer.self_attn, layer.mlp) for layer in twin.layers)
    ]


def exact_dispatch(model: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """The dispatcher's options, where each pair travels as a token. Peer memory would save rows for all of them."""
    top_k, max_tokens = transformers_model(model).config.num_experts_per_tok, options["max_tokens"]
    return options | {"max_tokens": max_tokens and max_tokens * top_k, "peer_memory": False}
