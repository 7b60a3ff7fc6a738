"""Finds the rank and slot that serve each pair, and tells every rank of a fixed-size dispatch.

A sender owns a run of rows in each rank's box, and its token t is row t of the run. So nothing is counted or sorted,
and a row that no token fills is known by its slots, which are all -1.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.comm.buffers import Peers, Stops, row_pointer, unless_failed
from ep_moe.kernels.common.runtime import launch, use_kernel


class Homes(NamedTuple):
    firsts: Tensor  # int32 [E + 1]: expert e's copies are places[firsts[e] : firsts[e + 1]]
    places: Tensor  # int32 [slots, 2]: rank and slot


class Runs(NamedTuple):
    """The sender's run for rank r starts at row `first + r * step`."""

    sender: int
    ranks: int
    length: int
    first: int
    step: int


def locate(ids: Tensor, homes: Homes, sender: int) -> tuple[Tensor, Tensor]:
    """The rank and slot [T, K] that serve each id, or -1. Consecutive tokens take an expert's copies in turn."""
    valid = (ids >= 0) & (ids < len(homes.firsts) - 1)
    expert = ids.where(valid, 0)
    home = homes.firsts[expert]
    if len(homes.places) >= len(homes.firsts):
        turn = torch.arange(sender, sender + ids.shape[0], device=ids.device)[:, None]
        home = home + turn % homes.firsts.diff()[expert]
    rank, slot = homes.places.T[:, home].where(valid, -1)
    return rank, slot


def without_repeats(ranks: Tensor) -> Tensor:
    return ranks.masked_fill((ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(2), -1)


def empty_stops(ids: Tensor) -> Stops:
    return Stops(ids.new_empty(ids.shape, dtype=torch.int32), ids.new_empty(ids.shape, dtype=torch.int32))


def address_into(
    stops: Stops, box_weights: Tensor, box_slots: Tensor, peers: Peers, runs: Runs,
    ids: Tensor, weights: Tensor, homes: Homes,
) -> None:  # fmt: skip
    """Fill `stops`, and the weights and slots of every row in the sender's runs."""
    tokens, top_k = ids.shape
    if use_kernel(box_weights):
        lanes = next_power_of_2(top_k)
        block = max(256 // lanes, 1)
        launch(
            _address_kernel, cdiv(runs.length, block), ids,
            *stops, box_weights, box_slots, box_slots.stride(0), *peers, *runs, ids.contiguous(), weights.contiguous(),
            tokens, *homes, len(homes.firsts) - 1, TOP_K=top_k, LANES=lanes, BLOCK=block,
        )  # fmt: skip
        return
    ranks, slots = locate(ids, homes, runs.sender)
    stops.ranks.copy_(without_repeats(ranks))
    stops.rows.copy_(runs.first + stops.ranks * runs.step + torch.arange(tokens, device=ids.device)[:, None])
    for rank in range(runs.ranks):
        run = slice(runs.first + rank * runs.step, runs.first + rank * runs.step + runs.length)
        box_weights[run], box_slots[run] = 0, -1
        box_weights[run][:tokens], box_slots[run][:tokens] = weights, slots.where(ranks == rank, -1)


@triton.jit(do_not_specialize=["sender", "ranks", "length", "first", "step", "tokens", "experts"])
def _address_kernel(
    stop_ranks, stop_rows, box_weights, box_slots, stride, distances, failed, sender, ranks, length, first, step,
    ids, weights, tokens, firsts, places, experts, TOP_K: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, lane = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, LANES)[None, :]
    pair, exists = token * TOP_K + lane, (token < tokens) & (lane < TOP_K)
    expert = tl.load(ids + pair, exists, other=-1)
    weight = tl.load(weights + pair, exists, other=0.0)
    valid = (expert >= 0) & (expert < experts)
    home = tl.load(firsts + expert, valid, other=0)
    home += (token + sender) % (tl.load(firsts + expert + 1, valid, other=1) - home)
    owner, slot = tl.load(places + 2 * home, valid, other=-1), tl.load(places + 2 * home + 1, valid, other=-1)

    stop = tl.full((BLOCK, LANES), -1, tl.int32)
    in_run = (token < unless_failed(length, failed)) & (lane < TOP_K)
    for rank in range(ranks):
        leader = tl.min(tl.where(owner == rank, lane, LANES), 1, keep_dims=True)
        stop = tl.where(lane == leader, rank, stop)
        row = first + rank * step + token
        tl.store(row_pointer(box_weights, stride, distances, rank, row, True) + lane, weight, in_run)
        here = tl.where(owner == rank, slot, -1)
        tl.store(row_pointer(box_slots, stride, distances, rank, row, True) + lane, here, in_run)
    tl.store(stop_ranks + pair, stop, exists)
    tl.store(stop_rows + pair, first + stop * step + token, exists)
