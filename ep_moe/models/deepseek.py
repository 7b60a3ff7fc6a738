"""DeepSeek-V2 and V3, and so Kimi K2: latent attention, dense first layers, and shared experts."""

from typing import Any

from torch import Tensor

from ep_moe.attention import MLA, LatentCache
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import MLP, Choice, Gate, SparseMLP
from ep_moe.models.settings import require, rope_of


def build_v2(config: Any) -> Decoder:
    require("topk_method", config.topk_method, "greedy", "group_limited_greedy")
    groups, kept = (1, 1) if config.topk_method == "greedy" else (config.n_group, config.topk_group)
    choice = Choice("softmax", False, config.routed_scaling_factor, groups, kept, group_voters=1)
    return _build(config, choice, interleaved=True, selection_bias=False, mlp_bias=config.mlp_bias)


def build_v3(config: Any) -> Decoder:
    choice = Choice("sigmoid", config.norm_topk_prob, config.routed_scaling_factor, config.n_group, config.topk_group)
    return _build(config, choice, interleaved=config.rope_interleave, selection_bias=True, mlp_bias=False)


class _Attention(MLA):
    def new_cache(self, num_blocks: int, block_size: int, like: Tensor) -> LatentCache:
        widths = self.kv_lora_rank, self.qk_rope_head_dim
        return LatentCache(num_blocks, block_size, *widths, device=like.device, dtype=like.dtype)


def _build(config: Any, choice: Choice, *, interleaved: bool, selection_bias: bool, mlp_bias: bool) -> Decoder:
    def attention() -> _Attention:
        return _Attention(
            config.hidden_size,
            config.num_attention_heads,
            q_lora_rank=config.q_lora_rank,
            kv_lora_rank=config.kv_lora_rank,
            qk_nope_head_dim=config.qk_nope_head_dim,
            qk_rope_head_dim=config.qk_rope_head_dim,
            v_head_dim=config.v_head_dim,
            rope=rope_of(config, interleaved=interleaved),
            bias=config.attention_bias,
        )

    def mlp(layer: int) -> MLP | SparseMLP:
        if layer < config.first_k_dense_replace:
            return MLP(config, config.intermediate_size, mlp_bias)
        width, shared = config.moe_intermediate_size, config.n_shared_experts
        gate = Gate(config, config.n_routed_experts, choice, selection_bias)
        return SparseMLP(config, gate, width, MLP(config, shared * width, mlp_bias) if shared else None)

    blocks = [(attention(), mlp(layer)) for layer in range(config.num_hidden_layers)]
    return Decoder(config, blocks, spare_layers=getattr(config, "num_nextn_predict_layers", 0) or 0)
