"""Kimi Linear: KDA in most layers, and in the others latent attention without RoPE."""

from typing import Any

from ep_moe.models.attention import CachedKDA, CachedMLA
from ep_moe.models.decoder import Decoder
from ep_moe.models.families import mixtral
from ep_moe.models.families.deepseek import feed_forward, latent_sizes
from ep_moe.models.settings import require, require_defaults

KDA_RENAMES = {r"\.self_attn\.(f_a_proj|f_b_proj|dt_bias|A_log)": r".self_attn.forget_gate.\1"}


def build(config: Any) -> Decoder:
    require_defaults(config, moe_router_activation_func="sigmoid", mla_use_nope=True)
    require("gate_lower_bound", getattr(config, "linear_attn_config", {}).get("gate_lower_bound"), None)

    def attention(kind: str) -> CachedKDA | CachedMLA:
        require("an entry of layer_types", kind, "linear_attention", "full_attention")
        if kind == "linear_attention":
            return delta_attention(config, None)
        return CachedMLA(**latent_sizes(config), rope=None)

    kinds = zip(config.layer_types, config.mlp_layer_types, strict=True)
    blocks = [(attention(kind), feed_forward(config, mlp == "sparse")) for kind, mlp in kinds]
    return Decoder(config, blocks, renames=KDA_RENAMES | mixtral.RENAMES)


def delta_attention(config: Any, lower_bound: float | None) -> CachedKDA:
    require("hidden_act", config.hidden_act, "silu")  # it follows the convolution too
    heads, width, taps = config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim
    return CachedKDA(config.hidden_size, heads, width, lower_bound=lower_bound, conv_size=taps, eps=config.rms_norm_eps)
