"""Mixtral: the plain stack."""

from typing import Any

from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import Choice, Gate, SparseMLP
from ep_moe.models.settings import grouped_attention

RENAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


def build(config: Any) -> Decoder:
    blocks = [
        (
            grouped_attention(config, window=config.sliding_window),
            SparseMLP(config, Gate(config, config.num_local_experts, Choice()), config.intermediate_size),
        )
        for _ in range(config.num_hidden_layers)
    ]
    return Decoder(config, blocks, renames=RENAMES)
