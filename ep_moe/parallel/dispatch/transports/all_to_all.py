"""Trips by NCCL's or gloo's all-to-all."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe.kernels.comm.address import (
    ReplicaTable,
    SenderRows,
    address_into,
    empty_destinations,
    locate,
    without_repeats,
)
from ep_moe.kernels.comm.buffers import Destinations, Peers
from ep_moe.kernels.comm.transfer import collect_into, pack_into
from ep_moe.kernels.routing.sort import sort_pairs
from ep_moe.parallel.dispatch.handshake import shake_hands
from ep_moe.parallel.dispatch.header import Terms
from ep_moe.parallel.dispatch.pending import Pending
from ep_moe.parallel.dispatch.transports.base import Arrival, Marks, Message, message_layout


class _AllToAllTrip:
    def __init__(self, group: dist.ProcessGroup, terms: Terms, sent: list[int], received: list[int]) -> None:
        self._group, self._fp8, self._sent, self._received = group, bool(terms.fp8), sent, received
        self.rows = sum(received)

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Pending[Arrival]:
        layout = message_layout(x, weights, self._fp8)
        buffer = self._new_box(x, layout.row_bytes, torch.uint8)
        message = Message(*layout.views(buffer, len(buffer)))
        destinations = self._address(message, ids, weights)
        pack_into(message.values, message.scales, Peers(), x, destinations)

        def unpack(arrived: Tensor) -> Arrival:
            values, weights, slots, scales = Message(*layout.views(arrived, self.rows))
            return Arrival(values, weights.contiguous(), scales, Marks(*destinations, slots.contiguous()))

        return self._start(buffer, self._sent, self._received).then(unpack)

    def scatter(self, marks: Marks, x: Tensor) -> Pending[Tensor]:
        buffer = self._new_box(x, x.shape[1], x.dtype)
        pack_into(buffer, None, Peers(), x, marks.destinations)
        return self._start(buffer, self._sent, self._received)

    def gather(self, marks: Marks, *parts: Tensor) -> Pending[list[Tensor]]:
        def collect(buffer: Tensor) -> Tensor:
            out = buffer.new_empty(len(marks.dest_ranks), buffer.shape[1])
            collect_into(out, buffer, Peers(), marks.destinations)
            return out

        sums = [self._start(part.contiguous(), self._received, self._sent).then(collect) for part in parts]
        return Pending(lambda: [each.wait() for each in sums])

    def _start(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Pending[Tensor]:
        arrival = rows.new_empty(sum(received), rows.shape[1])
        work = dist.all_to_all_single(arrival, rows, received, sent, self._group, async_op=True)
        return Pending(work.wait).then(lambda _: arrival)

    def _new_box(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def _address(self, message: Message, ids: Tensor, weights: Tensor) -> Destinations:
        """Fill in the weights and the slots."""
        raise NotImplementedError


class ExactTrip(_AllToAllTrip):
    """Only real rows travel, so the host waits for the device once, to count them."""

    def __init__(self, group: dist.ProcessGroup, terms: Terms, replicas: ReplicaTable, ids: Tensor) -> None:
        world = group.size()
        ranks, slots = locate(ids, replicas, group.rank())
        leaders = without_repeats(ranks).contiguous()
        order = sort_pairs(leaders, world)
        pairs = (ranks.flatten() == torch.arange(world, device=ids.device)[:, None]).sum(1)
        counts = shake_hands(group, torch.stack([order.offsets.diff(), pairs], 1), terms)
        super().__init__(group, terms, counts.sent, counts.received)
        self.pairs: int | None = counts.pairs
        self.differentiable = counts.needs_grad
        self._plan = ranks, slots, Destinations(leaders, order.positions), order.pairs[: sum(counts.sent)]

    def _new_box(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        return like.new_empty(sum(self._sent), width, dtype=dtype)

    def _address(self, message: Message, ids: Tensor, weights: Tensor) -> Destinations:
        ranks, slots, destinations, leaders = self._plan
        del self._plan  # the trip lives until backward
        tokens = leaders // ids.shape[1]
        message.weights.copy_(weights[tokens])
        message.slots.copy_(slots[tokens].where(ranks[tokens] == ranks.flatten()[leaders, None], -1))
        return destinations


class PaddedTrip(_AllToAllTrip):
    """Every rank sends every rank `length` rows, whatever the routing."""

    def __init__(self, group: dist.ProcessGroup, terms: Terms, replicas: ReplicaTable, length: int) -> None:
        world = group.size()
        super().__init__(group, terms, [length] * world, [length] * world)
        self._replicas, self._sender_rows = replicas, SenderRows(group.rank(), world, length, first=0, step=length)
        self.pairs: int | None = None
        self.differentiable = bool(terms.grad_enabled and not terms.fp8)

    def _new_box(self, like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        return like.new_zeros(self.rows, width, dtype=dtype)

    def _address(self, message: Message, ids: Tensor, weights: Tensor) -> Destinations:
        destinations = empty_destinations(ids)
        address_into(
            destinations, message.weights, message.slots, Peers(), self._sender_rows, ids, weights, self._replicas
        )
        return destinations
