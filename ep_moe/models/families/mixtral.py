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
    blocks = plain_blocks(config, config.num_local_experts, RouterConfig(), window=config.sliding_window)
    return Decoder(config, blocks, renames=RENAMES)


def plain_blocks(config: Any, num_experts: int, router: RouterConfig, **attention: Any) -> list[tuple[GQA, SparseMLP]]:
    """Every layer has `GQA` with the options `attention`, and routed experts of the config's `intermediate_size`."""
    return [
        (GQA(config, **attention), SparseMLP(config, Gate(config, num_experts, router), config.intermediate_size))
        for _ in range(config.num_hidden_layers)
    ]
