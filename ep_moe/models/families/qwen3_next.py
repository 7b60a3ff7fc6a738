"""Qwen3-Next, and the text model of Qwen3.5 and 3.6: Gated DeltaNet in most layers, and gated attention in the others.

The norms are zero-centred, but for Gated DeltaNet's own. For text, Qwen3.5's three axes of RoPE hold the same position.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ep_moe.models.attention import GQA
from ep_moe.models.decoder import Decoder
from ep_moe.models.families import qwen2
from ep_moe.models.gated_delta import GatedDeltaNet
from ep_moe.models.settings import require, require_defaults, text_config_of

_RENAMES = qwen2.RENAMES | {r"^model\.language_model\.": "model.", r"\.linear_attn\.": ".self_attn."}


def build(config: Any) -> Decoder:
    mlps = [qwen2.feed_forward(config, layer) for layer in range(config.num_hidden_layers)]
    return _decoder(config, mlps, interleaved=True)


def build_qwen3_5(whole: Any) -> Decoder:
    config = text_config_of(whole)
    require("mlp_only_layers", getattr(config, "mlp_only_layers", None), None, [])
    mlps = [qwen2.sparse_mlp(config, normalize=True) for _ in range(config.num_hidden_layers)]
    return _decoder(config, mlps, interleaved=False)


def _decoder(config: Any, mlps: Sequence[nn.Module], interleaved: bool) -> Decoder:
    require_defaults(config, attn_output_gate=True, use_sliding_window=False)
    require("output_gate_type", getattr(config, "output_gate_type", None), None, "silu", "swish")

    def attention(kind: str) -> GatedDeltaNet | GQA:
        require("an entry of layer_types", kind, "linear_attention", "full_attention")
        if kind == "linear_attention":
            return GatedDeltaNet(config, interleaved=interleaved)
        return GQA(config, bias=config.attention_bias, qk_norm="head", zero_centred=True, partial_rope=True, gated=True)

    blocks = [(attention(kind), mlp) for kind, mlp in zip(config.layer_types, mlps, strict=True)]
    return Decoder(config, blocks, renames=_RENAMES, unused=[r"^mtp\.", r"^model\.visual\."], zero_centred=True)
