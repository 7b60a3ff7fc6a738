"""GLM-5 to 5.3: DeepSeek-V3.2 with interleaved RoPE in the indexer too, and layers that share an earlier selection."""

from typing import Any

from ep_moe.models.attention import CachedSparseMLA
from ep_moe.models.decoder import Decoder
from ep_moe.models.families.deepseek import draft_layers, feed_forward, indexer, latent_sizes
from ep_moe.models.settings import require, require_defaults, rope_of


def build(config: Any) -> Decoder:
    require_defaults(config, rope_interleave=True, indexer_rope_interleave=True, moe_layer_freq=1)
    require("indexer_types[0]", config.indexer_types[0], "full")  # no layer before it selects
    rope = rope_of(config, interleaved=True)

    def attention(selects: str) -> CachedSparseMLA:
        require("an entry of indexer_types", selects, "full", "shared")
        own = indexer(config, rope=rope, rope_dim=config.qk_rope_head_dim) if selects == "full" else None
        return CachedSparseMLA(**latent_sizes(config), rope=rope, indexer=own)

    kinds = zip(config.indexer_types, config.mlp_layer_types, strict=True)
    blocks = [(attention(selects), feed_forward(config, mlp == "sparse")) for selects, mlp in kinds]
    # A config may make layers share that were trained with indexers of their own.
    sharing = [layer for layer, selects in enumerate(config.indexer_types) if selects == "shared"]
    unused = [rf"^model\.layers\.{layer}\.self_attn\.indexer\." for layer in sharing]
    return Decoder(config, blocks, unused=[*draft_layers(config), *unused])
