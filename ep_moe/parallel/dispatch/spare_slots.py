"""The ranks' spare slots: the exchange of the load that a plan needs, and the transfers of experts and their gradients.

Over peer memory, the plan stays on the device, and all layers share one set of slots. Otherwise the host reads the
plan, and the experts travel by all-to-all.

Shapes: W ranks, E experts on each, S spare slots on each. The tensors have the expert first, and are dense in memory.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.tensors import cdiv, widen
from ep_moe.kernels.comm.barrier import as_tag
from ep_moe.kernels.comm.buffers import LINE, Peers
from ep_moe.kernels.comm.spare import add_returned, lend_into, share_into
from ep_moe.kernels.routing.sort import sort_pairs
from ep_moe.kernels.routing.spare_plan import Plan, empty_plan, plan_into
from ep_moe.parallel.dispatch.transports.peer_buffers import PeerBuffers
from ep_moe.parallel.dispatch.types import Pending


class SpareTransfers(Protocol):
    """All ranks make the same calls in the same order."""

    def plan(self, ids: Tensor) -> Plan:
        """From all ranks' ids [T, K]."""

    def lend(self, borrowed: Tensor, own: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """Each [E, ...] -> [S, ...]: this rank's copies, valid until the next call. An empty slot holds anything."""

    def give_back(self, borrowed: Tensor, grads: Sequence[Tensor]) -> Pending[list[Tensor]]:
        """Each [E + S, ...] -> [E, ...], in place: the own experts' gradients, with those of their copies added."""


class OverPeerMemory(SpareTransfers):
    def __init__(
        self, buffers: PeerBuffers, timeout: float, checksum: int, owned: int, slots: int, optional: bool = False
    ) -> None:
        """Ranks whose `checksum` differs fail at their next barrier. `optional` is as in `PeerBuffers.get`."""
        self._buffers, self._timeout, self._checksum, self._optional = buffers, timeout, checksum, optional
        self._owned, self._slots, self._first = owned, slots, buffers.rank * owned

    def reserve(self, own: Sequence[Tensor], trained: Sequence[Tensor]) -> None:
        """Get the memory now, while the layer can still do without it."""
        self._table()
        self._views("spare slots", own)
        if trained:
            self._views("spare gradients", trained)

    def plan(self, ids: Tensor) -> Plan:
        buffers, (table, peers) = self._buffers, self._table()
        order, plan = sort_pairs(ids, buffers.ranks * self._owned), empty_plan(ids, buffers.ranks, self._slots)
        with buffers.on_stream():
            share_into(table, peers, order.offsets, buffers.rank)
            self._barrier(0)
            plan_into(plan, table, ids, order, buffers.rank)  # the dispatch's barrier then frees the table
        return buffers.pending(plan, inputs=(ids, order)).wait()

    def lend(self, borrowed: Tensor, own: Sequence[Tensor]) -> Pending[list[Tensor]]:
        views, peers = self._views("spare slots", own)
        with self._buffers.on_stream():
            for slots in views:
                if (
                    slots.dtype == torch.uint8
                ):  # a packed tile may reach into an empty slot, which must decode to no NaN
                    slots.zero_()
            self._barrier(1)  # every rank has finished with the last layer's copies
            for slots, tensor in zip(views, own, strict=True):
                lend_into(_as_rows(slots), peers, _as_rows(tensor), borrowed, self._first)
            self._barrier(1)
        return self._buffers.pending(views, inputs=(borrowed, own))

    def give_back(self, borrowed: Tensor, grads: Sequence[Tensor]) -> Pending[list[Tensor]]:
        views, peers = self._views("spare gradients", grads)
        sums = [grad[: self._owned] for grad in grads]
        with self._buffers.on_stream():
            for slots, grad in zip(views, grads, strict=True):
                slots.copy_(grad[self._owned :])
            self._barrier(2)
            for slots, total in zip(views, sums, strict=True):
                add_returned(_as_rows(total), _as_rows(slots), peers, borrowed, self._first)
            self._barrier(2)
        return self._buffers.pending(sums, inputs=borrowed)

    def _table(self) -> tuple[Tensor, Peers]:
        ranks = self._buffers.ranks
        size = 8 * ranks * (ranks * self._owned + 1)
        memory, peers = self._buffers.get("load", size, optional=self._optional)
        return memory[:size].view(torch.int64).view(ranks, -1), peers

    def _views(self, name: str, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Peers]:
        sizes = [cdiv(self._slots * tensor[0].nbytes, LINE.value) * LINE.value for tensor in tensors]
        memory, peers = self._buffers.get(name, sum(sizes), optional=self._optional)
        parts = zip(memory[: sum(sizes)].split(sizes), tensors, strict=True)
        return [_shaped_like(tensor, part.view(tensor.dtype), self._slots) for part, tensor in parts], peers

    def _barrier(self, stage: int) -> None:
        self._buffers.barrier(as_tag(self._checksum + stage), self._timeout)


class ByAllToAll(SpareTransfers):
    def __init__(self, group: dist.ProcessGroup, owned: int, slots: int) -> None:
        self._group, self._owned, self._slots = group, owned, slots

    def plan(self, ids: Tensor) -> Plan:
        ranks = self._group.size()
        order, plan = sort_pairs(ids, ranks * self._owned), empty_plan(ids, ranks, self._slots)
        table = order.offsets.new_empty(ranks, len(order.offsets))
        dist.all_to_all_single(table, order.offsets.repeat(ranks, 1), group=self._group)
        plan_into(plan, table, ids, order, self._group.rank())
        return plan._replace(borrowed=plan.borrowed.cpu())

    def lend(self, borrowed: Tensor, own: Sequence[Tensor]) -> Pending[list[Tensor]]:
        lent, held = self._by_rank(borrowed)
        transfers = [self._start(_as_rows(tensor), lent, held) for tensor in own]

        def finish() -> list[Tensor]:
            copies = [
                _shaped_like(tensor, tensor.new_zeros(self._slots * tensor[0].numel()), self._slots) for tensor in own
            ]
            for slots, transfer in zip(copies, transfers, strict=True):
                for slot, row in transfer.wait():
                    _as_rows(slots)[slot] = row
            return copies

        return Pending(finish)

    def give_back(self, borrowed: Tensor, grads: Sequence[Tensor]) -> Pending[list[Tensor]]:
        lent, held = self._by_rank(borrowed)
        transfers = [self._start(_as_rows(grad)[self._owned :], held, lent) for grad in grads]

        def finish() -> list[Tensor]:
            for grad, transfer in zip(grads, transfers, strict=True):
                rows, totals = _as_rows(grad), dict[int, Tensor]()
                for expert, row in transfer.wait():
                    totals[expert] = widen(totals.get(expert, rows[expert])) + row
                for expert, total in totals.items():
                    rows[expert] = total
            return [grad[: self._owned] for grad in grads]

        return Pending(finish)

    def _by_rank(self, borrowed: Tensor) -> tuple[list[list[int]], list[list[int]]]:
        """For each rank: the own experts that it borrows from this one, and this one's slots that hold its experts."""
        plan, rank, owned = borrowed.tolist(), self._group.rank(), self._owned
        lent = [[expert % owned for expert in experts if expert // owned == rank] for experts in plan]
        held = [
            [slot for slot, expert in enumerate(plan[rank]) if expert // owned == owner] for owner in range(len(plan))
        ]
        return lent, held

    def _start(self, rows: Tensor, sent: list[list[int]], places: list[list[int]]) -> Pending[list[tuple[int, Tensor]]]:
        """Send each rank the rows that `sent` lists for it. Each row that arrives comes with its entry of `places`."""
        leaving = torch.cat([rows[:0], *(rows[index, None] for indices in sent for index in indices)])
        flat = [place for each in places for place in each]
        arriving = rows.new_empty(len(flat), rows.shape[1])
        work = dist.all_to_all_single(arriving, leaving, [*map(len, places)], [*map(len, sent)], self._group, True)
        return Pending(lambda: list(zip(flat, arriving, strict=True)), work.wait)


def _as_rows(tensor: Tensor) -> Tensor:
    """[experts, N], in the order of its memory."""
    size = tensor[0].numel()
    return tensor.as_strided((len(tensor), size), (size, 1))


def _shaped_like(tensor: Tensor, memory: Tensor, experts: int) -> Tensor:
    return memory.as_strided((experts, *tensor.shape[1:]), (tensor[0].numel(), *tensor.stride()[1:]))
