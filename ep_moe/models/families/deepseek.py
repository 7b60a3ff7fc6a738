"""DeepSeek-V2, V3 (and so Kimi K2) and V3.2: latent attention, dense first layers, and shared experts."""

from dataclasses import replace
from typing import Any

from ep_moe.attention import Indexer, Rope
from ep_moe.models.attention import CachedMLA, CachedSparseMLA
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import MLP, Gate, SparseMLP
from ep_moe.models.settings import require, require_defaults, rope_of
from ep_moe.moe.router import RouterConfig


def build_v2(config: Any) -> Decoder:
    require("topk_method", config.topk_method, "greedy", "group_limited_greedy")
    require_defaults(config, scoring_func="softmax")
    require("norm_topk_prob", bool(config.norm_topk_prob), False)
    groups, kept = (1, 1) if config.topk_method == "greedy" else (config.n_group, config.topk_group)
    router = RouterConfig("softmax", False, config.routed_scaling_factor, groups, kept, group_voters=1)
    return Decoder(config, latent_blocks(config, rope_of(config, interleaved=True), router))


def build_v3(config: Any) -> Decoder:
    rope = rope_of(config, interleaved=config.rope_interleave)
    return Decoder(config, latent_blocks(config, rope), unused=draft_layers(config))


def latent_blocks(
    config: Any, rope: Rope, router: RouterConfig | None = None
) -> list[tuple[CachedMLA, MLP | SparseMLP]]:
    routed = (layer >= config.first_k_dense_replace for layer in range(config.num_hidden_layers))
    return [(CachedMLA(**latent_sizes(config), rope=rope), feed_forward(config, each, router)) for each in routed]


def build_v32(config: Any) -> Decoder:
    require_defaults(config, rope_interleave=True, indexer_rope_interleave=False)
    rope = rope_of(config, interleaved=True)
    rotation = {"rope": replace(rope, interleaved=False), "rope_dim": config.qk_rope_head_dim}
    blocks = [
        (
            CachedSparseMLA(**latent_sizes(config), rope=rope, indexer=indexer(config, **rotation)),
            feed_forward(config, kind == "sparse"),
        )
        for kind in config.mlp_layer_types
    ]
    return Decoder(config, blocks, unused=draft_layers(config))


def latent_sizes(config: Any) -> dict[str, Any]:
    names = "hidden_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    others = {"num_heads": config.num_attention_heads, "bias": config.attention_bias}
    return {name: getattr(config, name) for name in names} | others


def indexer(config: Any, **options: Any) -> Indexer:
    sizes = {"num_heads": config.index_n_heads, "head_dim": config.index_head_dim, "top_k": config.index_topk}
    return Indexer(config.hidden_size, config.q_lora_rank, **sizes, **options)


def feed_forward(config: Any, routed: bool, router: RouterConfig | None = None) -> MLP | SparseMLP:
    """The default router is V3's: by sigmoid scores and a selection bias, among the best groups."""
    bias = config.model_type == "deepseek_v2" and config.mlp_bias
    if not routed:
        return MLP(config, config.intermediate_size, bias)
    v3 = router is None
    if router is None:
        require_defaults(config, scoring_func="sigmoid", topk_method="noaux_tc")
        router = RouterConfig(
            "sigmoid", config.norm_topk_prob, config.routed_scaling_factor, config.n_group, config.topk_group
        )
    gate = Gate(config, config.num_local_experts if v3 else config.n_routed_experts, router, selection_bias=v3)
    width, shared = config.moe_intermediate_size, config.n_shared_experts
    return SparseMLP(config, gate, width, MLP(config, shared * width, bias) if shared else None)


def draft_layers(config: Any, setting: str = "num_nextn_predict_layers") -> list[str]:
    """They follow the last layer in a checkpoint, and serve speculative decoding only."""
    count = getattr(config, setting, 1) or 0
    return [rf"^model\.layers\.{config.num_hidden_layers + extra}\." for extra in range(count)]
