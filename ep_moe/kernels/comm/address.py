"""Finds the rank and slot that serve each pair, and writes the routing into the destinations' buffers.

In `address_into`, each sender owns a fixed range of rows in every rank's buffer, and its token t is row t of that
range. So nothing has to be counted or sorted. A row that holds no token has -1 in all its slots.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.comm.buffers import Destinations, Peers, row_pointer, unless_failed
from ep_moe.kernels.common.runtime import launch, use_kernel


class ReplicaTable(NamedTuple):
    """A placement on the device: where each expert's replicas are."""

    offsets: Tensor  # int32 [E + 1]: expert e's replicas are locations[offsets[e] : offsets[e + 1]]
    locations: Tensor  # int32 [slots, 2]: rank and slot


class SenderRows(NamedTuple):
    """The `length` rows that `sender` owns for rank r start at row `first + r * step`."""

    sender: int
    ranks: int
    length: int
    first: int
    step: int


def locate(ids: Tensor, replicas: ReplicaTable, sender: int) -> tuple[Tensor, Tensor]:
    """The rank and slot [T, K] that serve each id, or -1. Consecutive tokens take an expert's replicas in turn."""
    valid = (ids >= 0) & (ids < len(replicas.offsets) - 1)
    expert = ids.where(valid, 0)
    replica = replicas.offsets[expert]
    if len(replicas.locations) >= len(replicas.offsets):
        turn = torch.arange(sender, sender + ids.shape[0], device=ids.device)[:, None]
        replica = replica + turn % replicas.offsets.diff()[expert]
    rank, slot = replicas.locations.T[:, replica].where(valid, -1)
    return rank, slot


def without_repeats(ranks: Tensor) -> Tensor:
    return ranks.masked_fill((ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(2), -1)


def empty_destinations(ids: Tensor) -> Destinations:
    return Destinations(ids.new_empty(ids.shape, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32))


def address_into(
    destinations: Destinations, out_weights: Tensor, out_slots: Tensor, peers: Peers, rows: SenderRows,
    ids: Tensor, weights: Tensor, replicas: ReplicaTable,
) -> None:  # fmt: skip
    """Fill `destinations`, and the weights and slots of all the rows that the sender owns."""
    tokens, top_k = ids.shape
    if use_kernel(out_weights):
        lanes = next_power_of_2(top_k)
        block = max(256 // lanes, 1)
        launch(
            _address_kernel, cdiv(rows.length, block), ids,
            *destinations, out_weights, out_slots, out_slots.stride(0), *peers, *rows,
            ids.contiguous(), weights.contiguous(), tokens, *replicas, len(replicas.offsets) - 1,
            TOP_K=top_k, LANES=lanes, BLOCK=block,
        )  # fmt: skip
        return
    ranks, slots = locate(ids, replicas, rows.sender)
    destinations.ranks.copy_(without_repeats(ranks))
    token = torch.arange(tokens, device=ids.device)[:, None]
    destinations.rows.copy_(rows.first + destinations.ranks * rows.step + token)
    for rank in range(rows.ranks):
        own = slice(rows.first + rank * rows.step, rows.first + rank * rows.step + rows.length)
        out_weights[own], out_slots[own] = 0, -1
        out_weights[own][:tokens], out_slots[own][:tokens] = weights, slots.where(ranks == rank, -1)


@triton.jit(do_not_specialize=["sender", "ranks", "length", "first", "step", "tokens", "experts"])
def _address_kernel(
    dest_ranks, dest_rows, out_weights, out_slots, stride, distances, failed, sender, ranks, length, first, step,
    ids, weights, tokens, offsets, locations, experts, TOP_K: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, LANES)[None, :]
    pair, exists = token * TOP_K + lane, (token < tokens) & (lane < TOP_K)
    expert = tl.load(ids + pair, exists, other=-1)
    weight = tl.load(weights + pair, exists, other=0.0)
    valid = (expert >= 0) & (expert < experts)
    replica = tl.load(offsets + expert, valid, other=0)
    replica += (token + sender) % (tl.load(offsets + expert + 1, valid, other=1) - replica)
    owner = tl.load(locations + 2 * replica, valid, other=-1)
    slot = tl.load(locations + 2 * replica + 1, valid, other=-1)

    dest = tl.full((BLOCK, LANES), -1, tl.int32)
    in_range = (token < unless_failed(length, failed)) & (lane < TOP_K)
    for rank in range(ranks):
        leader = tl.min(tl.where(owner == rank, lane, LANES), 1, keep_dims=True)
        dest = tl.where(lane == leader, rank, dest)
        row = first + rank * step + token
        tl.store(row_pointer(out_weights, stride, distances, rank, row, True) + lane, weight, in_range)
        here = tl.where(owner == rank, slot, -1)
        tl.store(row_pointer(out_slots, stride, distances, rank, row, True) + lane, here, in_range)
    tl.store(dest_ranks + pair, dest, exists)
    tl.store(dest_rows + pair, first + dest * step + token, exists)
