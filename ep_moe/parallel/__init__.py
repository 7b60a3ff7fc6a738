"""Where experts live, and how tokens reach them. docs/distributed.md describes it."""

from ep_moe.kernels import determine_expert_map
from ep_moe.parallel.dispatch import AllToAllDispatcher, Dispatched
from ep_moe.parallel.exchange import Pending
from ep_moe.parallel.startup import init_distributed

__all__ = ["AllToAllDispatcher", "Dispatched", "Pending", "determine_expert_map", "init_distributed"]
