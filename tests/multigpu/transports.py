"""The dispatcher options that select each transport, with and without static shapes. A new transport adds its own."""

import pytest
import torch

from ep_moe.parallel import Dispatcher
from ep_moe.sharding.inference import keep_local_experts
from ep_moe.sharding.split import plan_splits

MAX_TOKENS = 300 if torch.cuda.is_available() else 6  # the interpreter runs a program for each row
TRANSPORTS = {
    "variable": {"peer_memory": False},
    "padded": {"peer_memory": False, "max_tokens": MAX_TOKENS},
    "peer": {"peer_memory": True},
    "peer_static": {"peer_memory": True, "max_tokens": MAX_TOKENS},
}
WORLDS = [2, pytest.param(4, marks=pytest.mark.slow_on_cpu)]


def split_for_training(model, transport, **options):
    """With no FSDP, so an expert's gradient is that of the sum of the ranks' losses."""
    keep_local_experts(plan_splits(model, lambda experts: Dispatcher(experts, **TRANSPORTS[transport] | options)))
    return model
