"""OLMoE: queries and keys are normalised over all heads together, and may be clipped."""

from typing import Any

from ep_moe.models.attention import GQA
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import Gate, SparseMLP
from ep_moe.moe.router import RouterConfig


def build(config: Any) -> Decoder:
    router = RouterConfig(normalize=config.norm_topk_prob)
    blocks = [
        (
            GQA(config, bias=config.attention_bias, qk_norm="joint", clip=config.clip_qkv),
            SparseMLP(config, Gate(config, config.num_experts, router), config.intermediate_size),
        )
        for _ in range(config.num_hidden_layers)
    ]
    return Decoder(config, blocks)
