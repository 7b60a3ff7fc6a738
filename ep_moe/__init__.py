"""Expert-parallel Mixture-of-Experts layers on Triton kernels."""

from ep_moe import integrations, kernels, parallel
from ep_moe.integrations.sharding import shard_experts
from ep_moe.moe import Experts, MoE, Router, Routing

__version__ = "0.1.0"

__all__ = ["Experts", "MoE", "Router", "Routing", "integrations", "kernels", "parallel", "shard_experts"]
