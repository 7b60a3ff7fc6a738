"""Qwen2-MoE and Qwen1.5-MoE: a shared expert scaled by a sigmoid, biases on q, k and v, and windows by layer."""

from typing import Any

from ep_moe.models.attention import GQA
from ep_moe.models.decoder import Decoder
from ep_moe.models.families.qwen3 import is_dense
from ep_moe.models.layers import MLP, Gate, SigmoidGatedMLP, SparseMLP
from ep_moe.models.settings import window_of
from ep_moe.moe.router import RouterConfig

RENAMES = {r"\.shared_expert\.": ".shared_experts.", r"\.shared_expert_gate\.": ".shared_experts.output_gate."}


def build(config: Any) -> Decoder:
    def attention(layer: int) -> GQA:
        window = window_of(config, layer)  # by default, from use_sliding_window and max_window_layers
        return GQA(config, qkv_bias=config.qkv_bias, window=window)

    blocks = [(attention(layer), feed_forward(config, layer)) for layer in range(config.num_hidden_layers)]
    return Decoder(config, blocks, renames=RENAMES)


def feed_forward(config: Any, layer: int) -> MLP | SparseMLP:
    if is_dense(config, layer):
        return MLP(config, config.intermediate_size)
    return sparse_mlp(config, normalize=config.norm_topk_prob)


def sparse_mlp(config: Any, *, normalize: bool) -> SparseMLP:
    gate = Gate(config, config.num_experts, RouterConfig(normalize=normalize))
    shared = SigmoidGatedMLP(config, config.shared_expert_intermediate_size)
    return SparseMLP(config, gate, config.moe_intermediate_size, shared)
