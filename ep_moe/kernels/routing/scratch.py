"""Preallocated buffers for `moe_permute` and `moe_prepare_scatter`."""

import torch
from torch import Tensor

from ep_moe._utils.checks import MAX_PAIRS, check_expert_count, check_range
from ep_moe.kernels.routing.sort import Order, sort_into, table_size
from ep_moe.kernels.routing.workspace import current_workspace_manager, resolve_device


class MoEPermuteScratch:
    """Every buffer that permuting up to `max_num_tokens` tokens needs, allocated once.

    Results are views of the front of these buffers, valid until the next call that uses this scratch.
    Give `hidden_size` and `hidden_dtype` for it to hold the permuted rows too.
    """

    def __init__(
        self,
        max_num_tokens: int,
        topk: int,
        num_experts: int,
        num_local_experts: int,
        device: torch.device | str,
        hidden_size: int | None = None,
        hidden_dtype: torch.dtype | None = None,
    ) -> None:
        check_range("topk", topk, 1)
        check_range("max_num_tokens", max_num_tokens, 0, MAX_PAIRS // topk, "the limit on token-expert pairs")
        check_expert_count("num_experts", num_experts)
        check_range("num_local_experts", num_local_experts, 0, num_experts, "num_experts")
        if (hidden_size is None) != (hidden_dtype is None):
            raise ValueError(f"hidden_size is {hidden_size} and hidden_dtype {hidden_dtype}, expected both or neither")
        self.max_num_tokens, self.topk = max_num_tokens, topk
        self.num_experts, self.num_local_experts = num_experts, num_local_experts
        self.hidden_size, self.hidden_dtype = hidden_size, hidden_dtype
        self.device = resolve_device(device)

        rows = max_num_tokens * topk
        with torch.inference_mode(False):  # or the buffers could not be written outside inference mode
            self.token_expert_indices = torch.arange(rows, dtype=torch.int32, device=self.device)
            indices = self.token_expert_indices
            self.expert_first_token_offset = indices.new_empty(num_local_experts + 1, dtype=torch.int64)
            self.permuted_idx = indices.new_empty(rows)
            self.inv_permuted_idx = indices.new_empty(rows)
            self._table = indices.new_empty(table_size(rows, num_experts, num_local_experts))
            self.permuted_hidden_states: Tensor | None = None
            if hidden_size is not None:
                self.permuted_hidden_states = indices.new_empty(rows, hidden_size, dtype=hidden_dtype)

    def _expect(self, **came: object) -> None:
        for name, value in came.items():
            expected = getattr(self, name)
            if expected is not None and value != expected:
                raise ValueError(f"the call has {name} {value}, but the scratch was made for {expected}")

    def _sort(self, ids: Tensor, expert_map: Tensor | None) -> Order:
        self._expect(topk=ids.shape[1], device=ids.device)
        check_range("the number of tokens", ids.shape[0], 0, self.max_num_tokens, "the scratch's max_num_tokens")
        rows = ids.numel()
        positions = self.inv_permuted_idx[:rows].view(ids.shape)
        order = Order(self.expert_first_token_offset, positions, self.permuted_idx[:rows])
        sort_into(*order, self._table, ids, self.num_experts, expert_map)
        return order


def get_moe_permute_scratch(
    *,
    max_num_tokens: int,
    topk: int,
    num_experts: int,
    num_local_experts: int,
    device: torch.device | str,
    hidden_size: int | None = None,
    hidden_dtype: torch.dtype | None = None,
) -> MoEPermuteScratch:
    """The active workspace manager's scratch for these arguments and the current lane; a new one without a manager."""
    device = resolve_device(device)
    arguments = (max_num_tokens, topk, num_experts, num_local_experts, device, hidden_size, hidden_dtype)
    manager = current_workspace_manager()
    if manager is None:
        return MoEPermuteScratch(*arguments)
    if device != manager.device:
        raise ValueError(f"device is {device}, expected the workspace manager's {manager.device}")
    return manager.get(f"MoEPermuteScratch{arguments}", lambda: MoEPermuteScratch(*arguments))
