"""Gemma 4's MoE, alone or as the text model of the multimodal one.

Most layers have a sliding window. The others have wider heads, of which RoPE turns only a part.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ep_moe.attention import Rope
from ep_moe.attention.rope import turns_per_position
from ep_moe.models.attention import GQA
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import MLP, SparseMLP
from ep_moe.models.sandwich import SandwichDecoder, ScaledGate
from ep_moe.models.settings import require, text_config_of, window_of

_RENAMES = {
    r"^model\.language_model\.": "model.",
    r"\.mlp\.": ".mlp.shared_experts.",
    r"\.experts\.": ".mlp.experts.",
    r"\.router\.(proj\.)?": ".mlp.gate.",
}


def build(whole: Any) -> Decoder:
    config = text_config_of(whole)
    require("enable_moe_block", config.enable_moe_block, True)
    require("hidden_size_per_layer_input", config.hidden_size_per_layer_input or 0, 0)
    require("hidden_activation", config.hidden_activation, "gelu_pytorch_tanh", "gelu", "silu")
    config.hidden_act, config.num_experts_per_tok = config.hidden_activation, config.top_k_experts
    layers = range(config.num_hidden_layers)
    sharing = layers[max(len(layers) - config.num_kv_shared_layers, 0) :]  # they read an earlier layer's cache
    if not set(config.layer_types) <= set(config.layer_types[: sharing.start]):
        raise ValueError(f"num_kv_shared_layers is {config.num_kv_shared_layers}, so a layer has no cache to share")

    def mlp(layer: int) -> SparseMLP:
        dense = MLP(config, config.intermediate_size * (2 if config.use_double_wide_mlp and layer in sharing else 1))
        return SparseMLP(config, ScaledGate(config), config.moe_intermediate_size, dense)

    blocks = [(_Attention(config, layer, layer in sharing), mlp(layer)) for layer in layers]
    unused = [r"^model\.(vision_tower|audio_tower|embed_vision|embed_audio)\."]
    unused += [rf"^model\.layers\.{layer}\.self_attn\.[kv]_(proj|norm)\." for layer in sharing]
    scales = {"embedding_scale": config.hidden_size**0.5, "logit_cap": config.final_logit_softcapping}
    return SandwichDecoder(config, blocks, renames=_RENAMES, unused=unused, **scales)


class _Attention(GQA):
    def __init__(self, config: Any, layer: int, shares: bool) -> None:
        window, own = window_of(config, layer), config.per_layer_config[layer]
        rope = config.rope_parameters[config.layer_types[layer]]
        require("rope_type", rope["rope_type"], "default", "proportional")
        sizes = SimpleNamespace(
            hidden_size=config.hidden_size, num_attention_heads=config.num_attention_heads, head_dim=own.head_dim,
            num_key_value_heads=own.num_key_value_heads, rms_norm_eps=config.rms_norm_eps,
            rope_parameters=rope | {"rope_type": "default"},
        )  # fmt: skip
        projections: Any = "q" if shares else "qk" if config.attention_k_eq_v and window is None else "qkv"
        super().__init__(
            sizes, scale=1.0, bias=config.attention_bias, qk_norm="head", window=window, v_norm=True,
            projections=projections,
        )  # fmt: skip
        given = rope if rope["rope_type"] == "proportional" else {}
        self._pairs = int(given.get("partial_rotary_factor", 1.0) * own.head_dim // 2)
        self._factor = given.get("factor", 1.0)

    def turns(self, device: torch.device) -> Tensor:
        return _proportional_turns(self.rope, self.head_dim, self._pairs, self._factor, device)


@functools.cache  # never evicted: CUDA graphs hold their addresses
def _proportional_turns(rope: Rope, width: int, pairs: int, factor: float, device: torch.device) -> Tensor:
    """Unlike partial RoPE, it keeps the pairs and the frequencies of the whole head, and stops the slower pairs."""
    turns = turns_per_position(rope, width, device) / factor
    turns[pairs:] = 0
    return turns
