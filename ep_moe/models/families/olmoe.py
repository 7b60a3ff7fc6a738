"""OLMoE: queries and keys are normalised over all heads together, and may be clipped."""

from typing import Any

from ep_moe.models.decoder import Decoder
from ep_moe.models.families.mixtral import plain_blocks
from ep_moe.moe.router import RouterConfig


def build(config: Any) -> Decoder:
    router = RouterConfig(normalize=config.norm_topk_prob)
    attention = {"bias": config.attention_bias, "qk_norm": "joint", "clip": config.clip_qkv}
    return Decoder(config, plain_blocks(config, config.num_experts, router, **attention))
