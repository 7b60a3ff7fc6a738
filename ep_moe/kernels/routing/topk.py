"""Score the experts and choose the best K for each token, in one kernel.

logits [T, E] -> weights fp32 [T, K] and ids [T, K], best first, lower id first on ties.
A row stays in registers while K rounds of argmax each mask out one expert, so the ids are distinct whatever the logits.
NaN ranks highest: it reaches the weights instead of being routed around.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.ops import contiguous, custom_op
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import launch, use_kernel

SCORES = ("softmax", "sigmoid")
_FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)
_TAKEN = tl.constexpr(1 - 2**31)  # below the key of any float


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    indices_type: torch.dtype | None = None,
    scoring_func: str = "softmax",
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(topk_weights, topk_ids, token_expert_indices)`, each [T, K]. The weights are differentiable.

    `hidden_states` only supplies T and the device. `token_expert_indices[t, j]` is `j·T + t`.
    """
    tokens = hidden_states.shape[0]
    checks.check_shape("gating_output", gating_output, tokens, "experts")
    checks.check_float("gating_output", gating_output)
    checks.check_operands(hidden_states=hidden_states, gating_output=gating_output)
    checks.check_expert_count("the number of experts in gating_output", gating_output.shape[1])
    checks.check_range("topk", topk, 1, gating_output.shape[1], "the number of experts")
    checks.check_choice("scoring_func", scoring_func, SCORES)
    checks.check_choice("indices_type", indices_type, (None, torch.int32, torch.int64, torch.uint32))
    id_dtype = indices_type or torch.int32
    options = (scoring_func, bool(renormalize), 1.0, 1, 1, 2, id_dtype)
    weights, ids = choose_experts(gating_output, None, None, topk, *options)
    indices = torch.arange(topk * tokens, dtype=torch.int32, device=ids.device).view(topk, tokens)
    return weights.float(), ids, indices.T.contiguous()


def _empty_results(
    logits: Tensor, bias: Tensor | None, forced: Tensor | None, top_k: int, *options: Any
) -> tuple[Tensor, Tensor]:
    shape, dtype = (logits.shape[0], top_k), torch.promote_types(logits.dtype, torch.float32)
    return logits.new_empty(shape, dtype=dtype), logits.new_empty(shape, dtype=options[-1])


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.score, ctx.normalize, ctx.scale = inputs[4:7]
    ctx.save_for_backward(inputs[0], output[1])


def _backward(ctx: Any, d_weights: Tensor, d_ids: Tensor | None) -> tuple:
    logits, ids = ctx.saved_tensors
    if use_kernel(logits):
        return _choose_grad(d_weights, logits, ids, ctx.score, ctx.normalize, ctx.scale), *[None] * 10
    ids, scores = ids.long(), _scores(logits, ctx.score)
    chosen, d_chosen = scores.gather(1, ids), d_weights * ctx.scale
    # Gradients by log-score, which stay finite however small the scores are.
    if ctx.normalize:
        normalized = chosen / _divisor(chosen)
        d_log = normalized * (d_chosen - (d_chosen * normalized).sum(-1, keepdim=True))
    else:
        d_log = chosen * d_chosen
    d_logits = torch.zeros_like(scores).scatter(1, ids, d_log)
    if ctx.score == "sigmoid":
        d_logits = d_logits * (1 - scores)
    elif not ctx.normalize:  # normalising cancels the softmax's denominator
        d_logits = d_logits - scores * d_log.sum(-1, keepdim=True)
    return d_logits.to(logits.dtype), *[None] * 10


@custom_op("choose_experts_backward", lambda d_weights, logits, *_: logits.new_empty(logits.shape))
def _choose_grad(d_weights: Tensor, logits: Tensor, ids: Tensor, score: str, normalize: bool, scale: float) -> Tensor:
    d_logits, (tokens, experts) = logits.new_empty(logits.shape), logits.shape
    lanes = next_power_of_2(experts)
    rows = max(1, 512 // lanes)
    launch(
        _choose_grad_kernel, cdiv(tokens, rows), logits,
        d_weights.contiguous(), logits.contiguous(), ids.contiguous(), d_logits, tokens, scale,
        EXPERTS=experts, TOP_K=ids.shape[1], SIGMOID=score == "sigmoid", NORMALIZE=normalize, ROWS=rows, LANES=lanes,
    )  # fmt: skip
    return d_logits


@custom_op("choose_experts", _empty_results, _backward, _save)
def choose_experts(
    logits: Tensor,
    bias: Tensor | None,
    forced: Tensor | None,
    top_k: int,
    score: str,
    normalize: bool,
    scale: float,
    num_groups: int,
    top_groups: int,
    group_voters: int,
    id_dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Choose by score + bias within the `top_groups` best groups, and weight by score alone.

    A group ranks by the sum of its `group_voters` (1 or 2) best experts.
    A token takes its row of `forced` [T, K] instead, unless that holds -1.
    """
    if use_kernel(logits):
        weights, ids = _empty_results(logits, bias, forced, top_k, id_dtype)
        tokens, experts = logits.shape
        groups, members = next_power_of_2(num_groups), next_power_of_2(experts // num_groups)
        rows = max(1, 512 // (groups * members))
        launch_pdl(
            _choose_kernel, cdiv(tokens, rows), logits,
            logits.contiguous(), contiguous(bias), contiguous(forced), weights, ids, tokens, scale,
            EXPERTS=experts, TOP_K=top_k, SIGMOID=score == "sigmoid", NORMALIZE=normalize,
            NUM_GROUPS=num_groups, TOP_GROUPS=top_groups, VOTERS=min(group_voters, experts // num_groups),
            ROWS=rows, GROUPS=groups, MEMBERS=members, SLOTS=next_power_of_2(top_k),
        )  # fmt: skip
        return weights, ids
    scores = _scores(logits, score)
    ids = _choose_reference(scores, bias, top_k, num_groups, top_groups, group_voters)
    if forced is not None:
        ids = torch.where((forced >= 0).all(1, keepdim=True), forced, ids)
    chosen = scores.gather(1, ids)
    weights = (chosen / _divisor(chosen) if normalize else chosen) * scale
    return weights, ids.to(id_dtype, memory_format=torch.contiguous_format, copy=True)


def _scores(logits: Tensor, score: str) -> Tensor:
    return widen(logits).sigmoid() if score == "sigmoid" else widen(logits).softmax(-1)


def _divisor(chosen: Tensor) -> Tensor:
    total = chosen.sum(-1, keepdim=True)
    return total.where(total != 0, 1.0)  # every sigmoid may underflow


def _choose_reference(
    scores: Tensor, bias: Tensor | None, top_k: int, num_groups: int, top_groups: int, voters: int
) -> Tensor:
    def best(values: Tensor, count: int) -> Tensor:
        return values.argsort(dim=-1, descending=True, stable=True)[..., :count]

    biased = (scores if bias is None else scores + bias).nan_to_num(_FLOAT_MAX.value)
    if top_groups < num_groups:
        biased = biased.unflatten(1, (num_groups, -1))
        group_score = biased.gather(2, best(biased, voters)).sum(2).nan_to_num()
        kept = torch.zeros_like(group_score, dtype=torch.bool).scatter_(1, best(group_score, top_groups), True)
        biased = biased.where(kept[..., None], -torch.inf).flatten(1)
    return best(biased, top_k)


@triton.jit
def _finite(biased):
    """NaN becomes the highest value, and -inf is left free to mean "masked out"."""
    return tl.where(biased != biased, _FLOAT_MAX, tl.minimum(tl.maximum(biased, -_FLOAT_MAX), _FLOAT_MAX))


@triton.jit
def _keys_of(values):
    """Integers in the order of the floats. A warp reduces integers in one instruction, and floats in five shuffles."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _score_rows(row, SIGMOID: tl.constexpr):
    if SIGMOID:
        scores = tl.sigmoid(row)
    else:
        scores = tl.exp(row - tl.max(row, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    return scores


@triton.jit
def _first_best(biased, index, AXIS: tl.constexpr):
    best = tl.max(biased, AXIS, keep_dims=True)
    return tl.min(tl.where(biased == best, index, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _limit_to_groups(biased, group, member, NUM_GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, VOTERS: tl.constexpr):
    group_score = tl.max(biased, 2, keep_dims=True)
    if VOTERS > 1:
        group_score += tl.max(
            tl.where(member == _first_best(biased, member, 2), -float("inf"), biased), 2, keep_dims=True
        )
    group_score = tl.where(group < NUM_GROUPS, _finite(group_score), -float("inf"))
    for _ in range(TOP_GROUPS):
        group_score = tl.where(group == _first_best(group_score, group, 1), -float("inf"), group_score)
    return tl.where(group_score == -float("inf"), biased, -float("inf"))


@triton.jit
def _take_best(
    keys, scores, lane, forced, TOP_K: tl.constexpr, SLOTS: tl.constexpr, NORMALIZE: tl.constexpr,
    SIZE: tl.constexpr = 1, MEMBERS: tl.constexpr = 1,
):  # fmt: skip
    """The scores and the lanes [rows, SLOTS] of each row's best keys."""
    slot, bits = tl.arange(0, SLOTS)[None, :], scores.to(tl.int32, bitcast=True)
    chosen, chosen_lane = tl.zeros((keys.shape[0], SLOTS), tl.float32), tl.zeros((keys.shape[0], SLOTS), tl.int32)
    if forced is not None:
        is_forced = tl.min(tl.load(forced + slot, slot < TOP_K, other=0), 1, keep_dims=True) >= 0
    for turn in range(TOP_K):
        best = _first_best(keys, lane, 1)
        if forced is not None:
            given = tl.load(forced + turn).to(tl.int32)
            best = tl.where(is_forced, given // SIZE * MEMBERS + given % SIZE, best)
        score = tl.sum(tl.where(lane == best, bits, 0), 1, keep_dims=True).to(tl.float32, bitcast=True)
        chosen, chosen_lane = tl.where(slot == turn, score, chosen), tl.where(slot == turn, best, chosen_lane)
        keys = tl.where(lane == best, _TAKEN, keys)
    if NORMALIZE:
        total = tl.sum(chosen, 1, keep_dims=True)
        chosen /= tl.where(total != 0, total, 1.0)
    return chosen, chosen_lane


@triton.jit
def load_logits(logits, EXPERTS: tl.constexpr, LANES: tl.constexpr, WARPS: tl.constexpr):
    """One token's logits and their keys [WARPS, LANES], and the lanes. Each warp has a copy, so none waits for another.

    Without a bias or groups, the logits rank as their scores do.
    """
    lane = tl.arange(0, LANES)[None, :].broadcast_to(WARPS, LANES)
    row = tl.load(logits + lane, lane < EXPERTS, other=-float("inf"))
    return row, tl.where(lane < EXPERTS, _keys_of(_finite(row)), _TAKEN), lane


@triton.jit
def find_expert(loaded, place):
    """The id in that place of the ranking, from what `load_logits` gave."""
    _, keys, lane = loaded
    for _turn in range(place):
        keys = tl.where(lane == _first_best(keys, lane, 1), _TAKEN, keys)
    return tl.max(_first_best(keys, lane, 1).reshape(keys.shape[0]), 0)


@triton.jit
def find_experts(loaded, TOP_K: tl.constexpr, SLOTS: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr):
    """The weights and the ids [WARPS, SLOTS], in the places that `find_expert` gives."""
    row, keys, lane = loaded
    return _take_best(keys, _score_rows(row, SIGMOID), lane, None, TOP_K, SLOTS, NORMALIZE)


@triton.jit(do_not_specialize=["tokens"])
def _choose_kernel(
    logits, bias, forced, weights, ids, tokens, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, VOTERS: tl.constexpr,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, SLOTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    # Each group is padded to a power of two, which keeps the experts in order.
    SIZE: tl.constexpr = EXPERTS // NUM_GROUPS
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, GROUPS * MEMBERS)[None, :]
    exists = (lane // MEMBERS < NUM_GROUPS) & (lane % MEMBERS < SIZE)
    expert = lane // MEMBERS * SIZE + lane % MEMBERS
    row = tl.load(logits + tl.minimum(token, tokens - 1) * EXPERTS + expert, exists, other=-float("inf")).to(tl.float32)
    scores = _score_rows(row, SIGMOID)

    biased = scores
    if bias is not None:
        biased += tl.load(bias + expert, exists, other=0.0).to(tl.float32)
    biased = tl.where(exists, _finite(biased), -float("inf"))
    if TOP_GROUPS < NUM_GROUPS:
        group, member = tl.arange(0, GROUPS)[None, :, None], tl.arange(0, MEMBERS)[None, None, :]
        biased = _limit_to_groups(biased.reshape(ROWS, GROUPS, MEMBERS), group, member, NUM_GROUPS, TOP_GROUPS, VOTERS)
        biased = biased.reshape(ROWS, GROUPS * MEMBERS)

    if forced is not None:
        forced += tl.minimum(token, tokens - 1) * TOP_K
    chosen, chosen_lane = _take_best(_keys_of(biased), scores, lane, forced, TOP_K, SLOTS, NORMALIZE, SIZE, MEMBERS)
    slot = tl.arange(0, SLOTS)[None, :]
    inside = (token < tokens) & (slot < TOP_K)
    tl.store(weights + token * TOP_K + slot, chosen * scale, inside)
    tl.store(ids + token * TOP_K + slot, chosen_lane // MEMBERS * SIZE + chosen_lane % MEMBERS, inside)


@triton.jit(do_not_specialize=["tokens"])
def _choose_grad_kernel(
    d_weights, logits, ids, d_logits, tokens, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr,
    ROWS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """`_backward`'s formula, with each token's gradients spread over its row of experts."""
    token, expert = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    last = tl.minimum(token, tokens - 1)
    row = tl.load(logits + last * EXPERTS + expert, expert < EXPERTS, other=-float("inf")).to(tl.float32)
    scores = _score_rows(row, SIGMOID)
    chosen, d_chosen = tl.zeros((ROWS, LANES), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    for turn in range(TOP_K):
        here = expert == tl.load(ids + last * TOP_K + turn).to(tl.int32)
        chosen = tl.where(here, scores, chosen)
        d_chosen = tl.where(here, scale * tl.load(d_weights + last * TOP_K + turn).to(tl.float32), d_chosen)
    if NORMALIZE:
        total = tl.sum(chosen, 1, keep_dims=True)
        chosen /= tl.where(total != 0, total, 1.0)
        d_chosen -= tl.sum(d_chosen * chosen, 1, keep_dims=True)
    grad = chosen * d_chosen
    if SIGMOID:
        grad *= 1 - scores
    elif not NORMALIZE:
        grad -= scores * tl.sum(grad, 1, keep_dims=True)
    tl.store(d_logits + token * EXPERTS + expert, grad, (token < tokens) & (expert < EXPERTS))
