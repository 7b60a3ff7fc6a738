"""Mixtral: the plain stack."""

from typing import Any

from ep_moe.models.attention import GQA
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import Gate, SparseMLP
from ep_moe.moe.router import RouterConfig

RENAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
}


def build(config: Any) -> Decoder:
    blocks = [
        (
            GQA(config, window=config.sliding_window),
            SparseMLP(config, Gate(config, config.num_local_experts, RouterConfig()), config.intermediate_size),
        )
        for _ in range(config.num_hidden_layers)
    ]
    return Decoder(config, blocks, renames=RENAMES)
