"""Granite MoE: the plain stack, with a factor on the embeddings, the scores, each block's output and the logits."""

from typing import Any

from ep_moe.models.decoder import Decoder
from ep_moe.models.families.mixtral import plain_blocks
from ep_moe.moe.router import RouterConfig

_RENAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
    r"\.router\.(layer\.)?": ".gate.",
}


def build(config: Any) -> Decoder:
    attention = {"scale": config.attention_multiplier, "bias": config.attention_bias}
    return Decoder(
        config,
        plain_blocks(config, config.num_local_experts, RouterConfig(), **attention),
        renames=_RENAMES,
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
