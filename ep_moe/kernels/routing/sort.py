"""A stable counting sort of token-expert pairs by expert, with no host sync.

ids [T, K] hold R = T·K pairs. Local experts come first, then other ranks' experts, then invalid ids.
A pair's position is the number of pairs that precede it. Few pairs count that directly, in one launch.
Many pairs are cut into chunks: one prefix sum over a [key, chunk] table of counts gives each chunk its bases.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.checks import check_values
from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.common.ops import contiguous, writes_into
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import launch, use_kernel

_DIRECT_PAIRS = 4096
_CHUNK = 256


class Order(NamedTuple):
    offsets: Tensor  # int64 [L + 1]: local expert i owns positions offsets[i] to offsets[i + 1]
    positions: Tensor  # int32 [T, K]: each pair's sorted position, a full permutation
    pairs: Tensor  # int32 [R]: the pair at each position, or R from offsets[L] on


def table_size(num_pairs: int, num_experts: int, num_local: int) -> int:
    """Entries of int32 workspace that always suffice for `sort_into`."""
    return 1 + (num_local + num_experts + 1) * cdiv(num_pairs, _CHUNK)


def sort_pairs(ids: Tensor, num_experts: int, num_local: int | None = None, expert_map: Tensor | None = None) -> Order:
    num_local = num_experts if num_local is None else num_local
    order = empty_order(ids, num_local)
    sort_into(*order, None, ids, num_experts, expert_map)
    return order


def sort_at_most(ids: Tensor, num_experts: int, max_pairs: int) -> Order:
    """`sort_pairs` for buffers of `max_pairs` rows, which must hold all the pairs whose ids are in range."""
    order = sort_pairs(ids, num_experts)
    if max_pairs < ids.numel():
        check_values(order.offsets[-1] <= max_pairs, "more ids are in range than max_pairs allows")
    return order


def empty_order(ids: Tensor, num_local: int) -> Order:
    return Order(
        ids.new_empty(num_local + 1, dtype=torch.int64),
        ids.new_empty(ids.shape, dtype=torch.int32),
        ids.new_empty(ids.numel(), dtype=torch.int32),
    )


@writes_into("offsets", "positions", "pairs", "table")
def sort_into(
    offsets: Tensor,
    positions: Tensor,
    pairs: Tensor,
    table: Tensor | None,
    ids: Tensor,
    num_experts: int,
    expert_map: Tensor | None,
) -> None:
    num_pairs, num_local = ids.numel(), len(offsets) - 1
    if not use_kernel(ids):
        _sort_reference(Order(offsets, positions, pairs), ids.flatten(), num_experts, expert_map)
        return

    first_remote = 0 if expert_map is None else num_local  # without a map, every id is its own key
    expert_map = contiguous(expert_map)
    keys = (ids.contiguous(), expert_map, num_pairs, (num_experts, num_local, first_remote))
    if num_pairs <= _DIRECT_PAIRS:
        programs = cdiv(num_pairs + num_local + 1, 16)
        launch_pdl(_direct_kernel, programs, ids, *keys, offsets, positions, pairs, BLOCK=16, OTHERS=512)
        return

    chunks = cdiv(num_pairs, _CHUNK)
    size = 1 + (first_remote + num_experts + 1) * chunks
    table = positions.new_zeros(size) if table is None else table[:size].zero_()
    launch(_count_kernel, chunks, ids, *keys, table, CHUNK=_CHUNK)
    torch.cumsum(table, 0, dtype=torch.int32, out=table)
    launch(_place_kernel, chunks, ids, *keys, table, offsets, positions, pairs, CHUNK=_CHUNK, num_warps=8)


def _sort_reference(order: Order, ids: Tensor, num_experts: int, expert_map: Tensor | None) -> None:
    num_pairs, num_local = len(ids), len(order.offsets) - 1
    valid = (ids >= 0) & (ids < num_experts)
    expert = ids.long().where(valid, 0)
    local = expert if expert_map is None else expert_map[expert].long()
    keys = local.where((local >= 0) & (local < num_local), num_experts + expert).where(valid, 2 * num_experts)
    keys, pairs = keys.sort(stable=True)
    order.offsets.copy_(torch.searchsorted(keys, torch.arange(num_local + 1, device=ids.device)))
    order.positions.view(-1)[pairs] = torch.arange(num_pairs, dtype=torch.int32, device=ids.device)
    order.pairs.copy_(pairs.where(keys < num_local, num_pairs))


@triton.jit
def _load_keys(ids, expert_map, pair, num_pairs, counts):
    num_experts, num_local, first_remote = counts
    expert = tl.load(ids + pair, pair < num_pairs, other=-1)
    valid = (expert >= 0) & (expert < num_experts)
    key = tl.where(valid, expert, 0).to(tl.int32)
    if expert_map is not None:
        local = tl.load(expert_map + key)
        key = tl.where((local >= 0) & (local < num_local), local.to(tl.int32), first_remote + key)
    return tl.where(valid, key, first_remote + num_experts)


@triton.jit
def _store_order(positions, pairs, pair, position, is_local, num_pairs):
    tl.store(positions + pair, position, pair < num_pairs)
    tl.store(pairs + position, tl.where(is_local, pair, num_pairs), pair < num_pairs)


@triton.jit(do_not_specialize=["num_pairs"])
def _direct_kernel(
    ids, expert_map, num_pairs, counts, offsets, positions, pairs,
    BLOCK: tl.constexpr, OTHERS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)
    # Lanes past the last pair stand just before an expert's first pair, so their position is its offset.
    lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_pair = lane < num_pairs
    key = tl.where(is_pair, _load_keys(ids, expert_map, lane, num_pairs, counts), lane - num_pairs)
    rank = key * num_pairs + tl.where(is_pair, lane, 0)
    before = tl.zeros((BLOCK, OTHERS), tl.int32)
    for first in range(0, num_pairs, OTHERS):
        other = first + tl.arange(0, OTHERS)
        other_rank = _load_keys(ids, expert_map, other, num_pairs, counts) * num_pairs + other
        before += (other_rank[None, :] < rank[:, None]).to(tl.int32)
    position = tl.sum(before, 1)
    _store_order(positions, pairs, lane, position, key < counts[1], num_pairs)
    tl.store(offsets + key, position, ~is_pair & (key <= counts[1]))


@triton.jit(do_not_specialize=["num_pairs"])
def _count_kernel(ids, expert_map, num_pairs, counts, table, CHUNK: tl.constexpr):
    chunk = tl.program_id(0)
    pair = chunk * CHUNK + tl.arange(0, CHUNK)
    key = _load_keys(ids, expert_map, pair, num_pairs, counts)
    # Shifted by one, so that the inclusive prefix sum reads as an exclusive one. Integer atomics are exact.
    tl.atomic_add(table + 1 + key.to(tl.int64) * tl.num_programs(0) + chunk, 1, pair < num_pairs, sem="relaxed")


@triton.jit(do_not_specialize=["num_pairs"])
def _place_kernel(ids, expert_map, num_pairs, counts, table, offsets, positions, pairs, CHUNK: tl.constexpr):
    chunk, chunks = tl.program_id(0), tl.num_programs(0)
    lane = tl.arange(0, CHUNK)
    pair = chunk * CHUNK + lane
    key = _load_keys(ids, expert_map, pair, num_pairs, counts)
    base = tl.load(table + key.to(tl.int64) * chunks + chunk)
    earlier = (key[:, None] == key[None, :]) & (lane[:, None] < lane[None, :])
    _store_order(positions, pairs, pair, base + tl.sum(earlier.to(tl.int32), 0), key < counts[1], num_pairs)
    for first in range(chunk * CHUNK, counts[1] + 1, chunks * CHUNK):
        expert = first + lane
        exists = expert <= counts[1]
        tl.store(offsets + expert, tl.load(table + expert.to(tl.int64) * chunks, exists), exists)
