"""GLM-5.3-Flash's text model: KDA and sparse latent attention, clamped MLPs, and hyper-connections."""

from typing import Any

from ep_moe.models.attention import CachedKDA, CachedSparseMLA
from ep_moe.models.decoder import Decoder
from ep_moe.models.families.deepseek import draft_layers, feed_forward, indexer, latent_sizes
from ep_moe.models.families.kimi_linear import KDA_RENAMES, delta_attention
from ep_moe.models.settings import require, text_config_of

_RENAMES = KDA_RENAMES | {r"^model\.language_model\.": "model.", r"\.hc_(attn|ffn)_": r".\1_hc."}


def build(multimodal: Any) -> Decoder:
    config = text_config_of(multimodal)

    def attention(kind: str, selects: str) -> CachedKDA | CachedSparseMLA:
        require("an entry of layer_types", kind, "linear_attention", "indexed_attention", "deepseek_sparse_attention")
        if kind == "linear_attention":
            layer = delta_attention(config, config.linear_lower_bound)
            layer.forget_gate.A_log.data = layer.forget_gate.A_log.flatten()  # stored flat even without a bound
            return layer
        pools = {"pool_size": config.index_kpool, "select_tail": config.index_kpool_always_select_tail}
        own = None if selects == "shared" else indexer(config, **pools)
        return CachedSparseMLA(**latent_sizes(config), rope=None, eps=config.rms_norm_eps, indexer=own)

    kinds = zip(config.layer_types, config.indexer_types, config.mlp_layer_types, strict=True)
    blocks = [(attention(kind, selects), feed_forward(config, mlp == "sparse")) for kind, selects, mlp in kinds]
    if next((layer.indexer is None for layer, _ in blocks if isinstance(layer, CachedSparseMLA)), False):
        raise ValueError("indexer_types marks the first sparse layer as shared, but no layer before it selects")
    unused = [*draft_layers(config), r"^model\.visual\.", r"\.shared_head\."]
    return Decoder(config, blocks, renames=_RENAMES, unused=unused, hyper_connected=True)
