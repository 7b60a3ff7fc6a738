"""Sort tokens by expert and bring them back, optionally in preallocated buffers. Signatures follow vLLM's.

T tokens, K experts per token, H hidden width, R = T·K pairs, L local experts, V pairs whose expert is local.
"""

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import needs_grad
from ep_moe.kernels.routing.rows import combine, combine_into, spread, spread_into
from ep_moe.kernels.routing.sort import Order, sort_into, sort_pairs, table_size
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
        checks.check_range("topk", topk, 1)
        checks.check_range(
            "max_num_tokens", max_num_tokens, 0, checks.MAX_PAIRS // topk, "the limit on token-expert pairs"
        )
        checks.check_expert_count("num_experts", num_experts)
        checks.check_range("num_local_experts", num_local_experts, 0, num_experts, "num_experts")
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

    def _expect(self, **given: object) -> None:
        for name, value in given.items():
            expected = getattr(self, name)
            if expected is not None and value != expected:
                raise ValueError(f"the call has {name} {value}, but the scratch was made for {expected}")

    def _sort(self, ids: Tensor, expert_map: Tensor | None) -> Order:
        self._expect(topk=ids.shape[1], device=ids.device)
        checks.check_range("the number of tokens", ids.shape[0], 0, self.max_num_tokens, "the scratch's max_num_tokens")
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


def moe_permute_unpermute_supported() -> bool:
    """Always true: the operators need no compiled extension."""
    return True


def moe_permute(
    hidden_states: Tensor,
    a1q_scale: Tensor | None,
    topk_ids: Tensor,
    n_expert: int,
    n_local_expert: int = -1,
    expert_map: Tensor | None = None,
    permuted_hidden_states: Tensor | None = None,
    scratch: MoEPermuteScratch | None = None,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    """Copy each token once per local expert, grouped by expert and in order of token within a group.

    Returns the rows [R, H] (unspecified from V on), `a1q_scale` (permuted if it is [T, G]), the experts' offsets
    [L + 1], each pair's position [R], and the pair at each position [R] (R from V on).
    """
    checks.check_shape("hidden_states", hidden_states, "tokens", "hidden")
    if not hidden_states.is_floating_point():
        raise ValueError(f"hidden_states has dtype {hidden_states.dtype}, expected fp32, fp16, bf16 or fp8")
    tokens, hidden = hidden_states.shape
    checks.check_ids("topk_ids", topk_ids, tokens)
    checks.check_expert_count("n_expert", n_expert)
    num_local = n_expert if n_local_expert == -1 else n_local_expert
    checks.check_range("n_local_expert", num_local, 0, n_expert, "n_expert")
    _check_map(expert_map, topk_ids, n_expert)
    rows, num_rows = permuted_hidden_states, topk_ids.numel()
    checks.check_operands(hidden_states=hidden_states, topk_ids=topk_ids, permuted_hidden_states=rows)
    if rows is not None:
        checks.check_shape("permuted_hidden_states", rows, num_rows, hidden)
        checks.check_same_dtype(hidden_states=hidden_states, permuted_hidden_states=rows)
    if a1q_scale is not None and a1q_scale.ndim > 1:
        checks.check_shape("a1q_scale", a1q_scale, tokens, "groups")
        checks.check_operands(hidden_states=hidden_states, a1q_scale=a1q_scale)

    if scratch is None:
        offsets, positions, pairs = sort_pairs(topk_ids, n_expert, num_local, expert_map)
    else:
        scratch._expect(
            num_experts=n_expert, num_local_experts=num_local, hidden_size=hidden, hidden_dtype=hidden_states.dtype
        )
        offsets, positions, pairs = scratch._sort(topk_ids, expert_map)
        if rows is None and scratch.permuted_hidden_states is not None:
            rows = scratch.permuted_hidden_states.detach()[:num_rows]  # no call's history stays on the buffer

    if needs_grad(hidden_states):
        # Cloned, because a scratch overwrites its indices before backward reads them.
        fresh = spread(hidden_states, positions.clone(), offsets.clone(), num_rows)
        rows = fresh if rows is None else rows.copy_(fresh)
    else:
        rows = hidden_states.new_empty(num_rows, hidden) if rows is None else rows
        spread_into(rows, hidden_states, positions, offsets)
    if a1q_scale is not None and a1q_scale.ndim > 1:
        a1q_scale = a1q_scale.index_select(0, pairs.clamp(max=num_rows - 1) // topk_ids.shape[1])
    return rows, a1q_scale, offsets, positions.view(-1), pairs


def moe_prepare_scatter(
    topk_ids: Tensor, expert_map: Tensor | None, scratch: MoEPermuteScratch
) -> tuple[Tensor, Tensor]:
    """`moe_permute`'s sort alone. Returns the offsets [L + 1] and the positions [T, K], both inside `scratch`."""
    checks.check_ids("topk_ids", topk_ids)
    _check_map(expert_map, topk_ids, scratch.num_experts)
    offsets, positions, _ = scratch._sort(topk_ids, expert_map)
    return offsets, positions


def moe_unpermute(
    out: Tensor,
    permuted_hidden_states: Tensor,
    topk_weights: Tensor,
    inv_permuted_idx: Tensor,
    expert_first_token_offset: Tensor | None = None,
) -> None:
    """Overwrite `out` [T, H] with each token's weighted sum of rows. Given offsets, rows from V on are skipped."""
    rows, offsets = permuted_hidden_states, expert_first_token_offset
    checks.check_shape("out", out, "tokens", "hidden")
    checks.check_float("out", out)
    checks.check_shape("topk_weights", topk_weights, out.shape[0], "top_k")
    checks.check_float("topk_weights", topk_weights)
    num_pairs = topk_weights.numel()
    checks.check_shape("permuted_hidden_states", rows, "rows", out.shape[1])
    checks.check_same_dtype(out=out, permuted_hidden_states=rows)
    checks.check_shape("inv_permuted_idx", inv_permuted_idx.flatten(), num_pairs)
    checks.check_dtype("inv_permuted_idx", inv_permuted_idx, checks.INDEX_DTYPES)
    checks.check_operands(
        out=out,
        permuted_hidden_states=rows,
        topk_weights=topk_weights,
        inv_permuted_idx=inv_permuted_idx,
        expert_first_token_offset=offsets,
    )
    if offsets is None:
        checks.check_range("the number of permuted rows", rows.shape[0], num_pairs)
    else:
        checks.check_shape("expert_first_token_offset", offsets, "local experts + 1")
        checks.check_range("the length of expert_first_token_offset", offsets.shape[0], 1)
        checks.check_dtype("expert_first_token_offset", offsets, checks.INDEX_DTYPES)
        if rows.shape[0] < num_pairs:
            checks.check_values(offsets[-1] <= rows.shape[0], "permuted_hidden_states has fewer rows than the offsets")

    positions = inv_permuted_idx.reshape(topk_weights.shape)
    if needs_grad(out, rows, topk_weights):
        out.copy_(combine(rows, positions.clone(), None if offsets is None else offsets.clone(), topk_weights))
    else:
        combine_into(out, rows, positions, offsets, topk_weights)


def _check_map(expert_map: Tensor | None, ids: Tensor, num_experts: int) -> None:
    if expert_map is not None:
        checks.check_shape("expert_map", expert_map, "experts")
        checks.check_range("the length of expert_map", expert_map.shape[0], num_experts)
        checks.check_dtype("expert_map", expert_map, checks.INDEX_DTYPES)
        checks.check_operands(topk_ids=ids, expert_map=expert_map)
