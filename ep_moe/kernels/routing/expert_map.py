"""Which rank owns which expert."""

import torch
from torch import Tensor

from ep_moe._utils.checks import check_choice, check_range


def owned_experts(ep_size: int, ep_rank: int, num_experts: int, strategy: str = "linear") -> range:
    """A rank's experts in local order. The first `num_experts % ep_size` ranks own one more."""
    if strategy == "round_robin":
        return range(ep_rank, num_experts, ep_size)
    base, extra = divmod(num_experts, ep_size)
    start = ep_rank * base + min(ep_rank, extra)
    return range(start, start + base + (ep_rank < extra))


def determine_expert_map(
    ep_size: int,
    ep_rank: int,
    global_num_experts: int,
    expert_placement_strategy: str = "linear",
    num_fused_shared_experts: int = 0,
    return_expert_mask: bool = False,
) -> tuple[int, Tensor | None, Tensor | None]:
    """Return `(local_num_experts, expert_map, expert_mask)`; with one rank, `(E, None, None)`.

    `expert_map` is int32 [E]: each expert's local id, or -1. With `return_expert_mask`, the mask is int32
    [E + S + 1] (1 for owned experts and the S fused shared ones, then a 0) and the map gains the shared experts.
    """
    check_range("ep_size", ep_size, 1)
    check_range("ep_rank", ep_rank, 0, ep_size - 1)
    check_range("global_num_experts", global_num_experts, 1)
    check_range("num_fused_shared_experts", num_fused_shared_experts, 0)
    check_choice("expert_placement_strategy", expert_placement_strategy, ("linear", "round_robin"))
    if ep_size == 1:
        return global_num_experts, None, None

    owned = owned_experts(ep_size, ep_rank, global_num_experts, expert_placement_strategy)
    local_ids = [owned.index(expert) if expert in owned else -1 for expert in range(global_num_experts)]
    mask = None
    if return_expert_mask:
        local_ids += range(len(owned), len(owned) + num_fused_shared_experts)
        mask = torch.tensor([local >= 0 for local in local_ids] + [False], dtype=torch.int32)
    return len(owned), torch.tensor(local_ids, dtype=torch.int32), mask
