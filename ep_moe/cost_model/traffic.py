"""The rows that a router with no favourites sends between ranks. A token goes once to each rank that it needs."""

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch

from ep_moe._utils.tensors import cdiv
from ep_moe.cost_model.sizes import Sizes
from ep_moe.kernels.routing.expert_map import owned_experts
from ep_moe.kernels.routing.topk import choose_experts

_LINE, _FP8_GROUP = 128, 128
_SAMPLED_TOKENS = 8192


class Rows(NamedTuple):
    """For each token of a rank's batch, on the rank that has the most. A link counts its busier direction."""

    packed: float  # for all ranks, itself included
    received: float
    inside_node: float
    between_nodes: float


def row_bytes(sizes: Sizes, fp8: bool) -> tuple[int, int]:
    """Of a row that goes out, with an fp32 weight and an int32 slot for each choice, and of one that comes back."""
    values = sizes.hidden + 4 * cdiv(sizes.hidden, _FP8_GROUP) if fp8 else 2 * sizes.hidden
    return cdiv(values + 8 * sizes.top_k, _LINE) * _LINE, 2 * sizes.hidden


def count_rows(sizes: Sizes, ep_size: int, gpus: int, gpus_per_node: int, imbalance: float = 1.0) -> Rows:
    """Consecutive ranks share a set of experts, and a node. The busiest receives `imbalance` times its share."""
    reach = _reach(sizes, ep_size)
    arriving = np.minimum(reach * imbalance, 1)
    inside = between = 0.0
    # Later sets of ranks lie across their nodes as one of these does.
    for first in range(0, min(gpus, math.lcm(ep_size, gpus_per_node)), ep_size):
        node = np.arange(first, first + ep_size) // gpus_per_node
        apart = node[:, None] != node
        near = ~apart & ~np.eye(ep_size, dtype=bool)
        inside = max(inside, *(near @ reach), *(near.sum(1) * arriving))
        between = max(between, *(apart @ reach), *(apart.sum(1) * arriving))
    return Rows(float(reach.sum()), float(ep_size * arriving.max()), float(inside), float(between))


def _reach(sizes: Sizes, ep_size: int) -> np.ndarray:
    """The share of the tokens that need each rank."""
    held = [owned_experts(ep_size, rank, sizes.experts) for rank in range(ep_size)]
    ranks = np.repeat(np.arange(ep_size), [len(experts) for experts in held])[_sample_routing(sizes)]
    needed = np.zeros((len(ranks), ep_size), bool)
    np.put_along_axis(needed, ranks, True, 1)
    # Ranks whose experts lie alike in the router's groups differ only by noise, which a maximum would pick up.
    group_size = sizes.experts // sizes.choice.num_groups
    kinds = [sorted(Counter(expert // group_size for expert in experts).values()) for experts in held]
    shares = needed.mean(0)
    return np.array([shares[[other == kind for other in kinds]].mean() for kind in kinds])


@functools.cache
def _sample_routing(sizes: Sizes) -> np.ndarray:
    """ids [tokens, K] by the model's own rule: one that keeps the best groups spreads a token over nearly all those."""
    logits = np.random.RandomState(0).standard_normal((_SAMPLED_TOKENS, sizes.experts))
    _, ids = choose_experts(torch.from_numpy(logits).float(), None, None, sizes.top_k, *sizes.choice, torch.int64)
    return ids.numpy()
