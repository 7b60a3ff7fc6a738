"""Where experts live, and how tokens reach them."""

from ep_moe.kernels import determine_expert_map
from ep_moe.parallel.dispatch.dispatcher import Dispatcher
from ep_moe.parallel.dispatch.types import Dispatched, Pending
from ep_moe.parallel.placement.planner import plan_placements
from ep_moe.parallel.placement.table import Placements
from ep_moe.parallel.startup import init_distributed

__all__ = [
    "Dispatched",
    "Dispatcher",
    "Pending",
    "Placements",
    "determine_expert_map",
    "init_distributed",
    "plan_placements",
]
