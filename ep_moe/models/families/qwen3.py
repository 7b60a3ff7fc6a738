"""Qwen3-MoE: each head's queries and keys are normalised, and some layers may be dense."""

from typing import Any

from ep_moe.models.attention import GQA
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import MLP, Gate, SparseMLP
from ep_moe.moe.router import RouterConfig


def build(config: Any) -> Decoder:
    def mlp(layer: int) -> MLP | SparseMLP:
        if is_dense(config, layer):
            return MLP(config, config.intermediate_size)
        gate = Gate(config, config.num_experts, RouterConfig(normalize=config.norm_topk_prob))
        return SparseMLP(config, gate, config.moe_intermediate_size)

    options = {"bias": config.attention_bias, "qk_norm": "head", "window": config.sliding_window}
    return Decoder(config, [(GQA(config, **options), mlp(layer)) for layer in range(config.num_hidden_layers)])


def is_dense(config: Any, layer: int) -> bool:
    return layer in config.mlp_only_layers or not config.num_experts or (layer + 1) % config.decoder_sparse_step != 0
