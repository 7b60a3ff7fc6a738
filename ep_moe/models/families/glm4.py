"""GLM-4.5 to 4.7, with partial RoPE, and GLM-4.7-Flash, with latent attention. Both have DeepSeek-V3's experts."""

from typing import Any

from ep_moe.models.attention import GQA, CachedMLA
from ep_moe.models.decoder import Decoder
from ep_moe.models.families.deepseek import draft_layers, feed_forward, latent_sizes
from ep_moe.models.settings import require, rope_of


def build(config: Any) -> Decoder:
    options = {"qkv_bias": config.attention_bias, "qk_norm": "head" if config.use_qk_norm else None}
    blocks = [
        (GQA(config, **options, partial_rope=True), feed_forward(config, layer >= config.first_k_dense_replace))
        for layer in range(config.num_hidden_layers)
    ]
    return Decoder(config, blocks, unused=draft_layers(config))


def build_flash(config: Any) -> Decoder:
    require("partial_rotary_factor", config.rope_parameters.get("partial_rotary_factor", 1.0), 1.0)
    rope = rope_of(config, interleaved=config.rope_interleave)
    blocks = [
        (CachedMLA(**latent_sizes(config), rope=rope), feed_forward(config, kind == "sparse"))
        for kind in config.mlp_layer_types
    ]
    return Decoder(config, blocks, unused=draft_layers(config))
