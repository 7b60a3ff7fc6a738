"""Trips through peer memory: a sender writes its tokens into the other ranks' buffers, and reads their results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

import torch
from torch import Tensor

from ep_moe.kernels.comm.address import ReplicaTable, SenderRows, address_into, empty_destinations
from ep_moe.kernels.comm.barrier import Verdict, as_tag
from ep_moe.kernels.comm.buffers import Destinations, Layout, Peers
from ep_moe.kernels.comm.transfer import collect_into, pack_into, publish_into, unpack_into
from ep_moe.parallel.dispatch.header import Terms
from ep_moe.parallel.dispatch.pending import Pending
from ep_moe.parallel.dispatch.transports.base import Arrival, Marks, Message, message_layout
from ep_moe.parallel.dispatch.transports.peer_buffers import Channel, raise_reported


class _Stage(IntEnum):
    """Part of a barrier's terms, so that ranks at different stages do not pass it."""

    SEND = 0
    SCATTER = auto()
    GATHER = auto()
    GATHER_TWO = auto()
    SEND_BRIEFLY = auto()
    RETURN_BRIEFLY = auto()


class PeerTrip:
    """Each transfer is whole: write, barrier, read, barrier. So any number of trips can be open, in any order."""

    def __init__(
        self,
        channel: Channel,
        terms: Terms,
        replicas: ReplicaTable,
        lengths: list[int],
        differentiable: bool,
        seconds: float,
    ) -> None:
        """Each rank's tokens take `lengths[rank]` rows of every buffer."""
        self._channel, self._replicas, self._seconds = channel, replicas, seconds
        self._fp8, self._checksum = bool(terms.fp8), terms.checksum
        self._sender_rows = SenderRows(
            channel.rank, channel.ranks, lengths[channel.rank], sum(lengths[: channel.rank]), step=0
        )
        self.rows, self.differentiable = sum(lengths), differentiable
        self.pairs: int | None = None

    def reserve(self, x: Tensor, weights: Tensor) -> None:
        """Get the memory now, while the dispatch can still take another transport."""
        self._views("in", message_layout(x, weights, fp8=False))

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Pending[Arrival]:
        message, destinations, write = self._posting(x, ids, weights)
        kept = Message(*(None if part is None else part.new_empty(part.shape) for part in message))  # type: ignore[arg-type]

        def read() -> None:
            kept.slots.copy_(message.slots)
            kept.weights.copy_(message.weights)
            if kept.scales is None or message.scales is None:
                self._unpack(kept.values, message.values, kept.slots)
            else:
                self._unpack(kept.values.view(torch.uint8), message.values.view(torch.uint8), kept.slots)
                self._unpack(kept.scales, message.scales, kept.slots)

        arrival = Arrival(kept.values, kept.weights, kept.scales, Marks(*destinations, kept.slots))
        return self._channel.start(self._whole(_Stage.SEND, write, read), arrival)

    def scatter(self, marks: Marks, x: Tensor) -> Pending[Tensor]:
        raise_reported(self._channel.report)
        (buffer,), peers = self._views("in", Layout.of(x))
        out = x.new_empty(buffer.shape)
        steps = (
            lambda: pack_into(buffer, None, peers, x, marks.destinations),
            lambda: self._unpack(out, buffer, marks.slots),
        )
        return self._channel.start(self._whole(_Stage.SCATTER, *steps), out)

    def gather(self, marks: Marks, *parts: Tensor) -> Pending[list[Tensor]]:
        sums, write, read = self._returning("in", marks, parts)
        return self._channel.start(self._whole(_Stage.GATHER_TWO if parts[1:] else _Stage.GATHER, write, read), sums)

    def _whole(self, stage: _Stage, write: Callable[[], None], read: Callable[[], None]) -> Callable[[], None]:
        def transfer() -> None:
            for step in (write, read):
                step()
                self._barrier(stage)

        return transfer

    def _posting(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Message, Destinations, Callable[[], None]]:
        parts, peers = self._views("in", message_layout(x, weights, self._fp8))
        message, destinations = Message(*parts), empty_destinations(ids)

        def write() -> None:
            address_into(
                destinations, message.weights, message.slots, peers, self._sender_rows, ids, weights, self._replicas
            )
            pack_into(message.values, message.scales, peers, x, destinations)

        return message, destinations, write

    def _returning(
        self, area: str, marks: Marks, parts: tuple[Tensor, ...]
    ) -> tuple[list[Tensor], Callable[[], None], Callable[[], None]]:
        buffers, peers = self._views(area, Layout.of(*parts))
        sums = [part.new_empty(len(marks.dest_ranks), part.shape[1]) for part in parts]

        def write() -> None:
            for buffer, part in zip(buffers, parts, strict=True):
                publish_into(buffer, part, marks.slots, peers.failed)

        def read() -> None:
            for out, buffer in zip(sums, buffers, strict=True):
                collect_into(out, buffer, peers, marks.destinations)

        return sums, write, read

    def _views(self, area: str, layout: Layout) -> tuple[list[Tensor], Peers]:
        buffer, peers = self._channel.area((area, self._lane()), self.rows * layout.row_bytes)
        return layout.views(buffer, self.rows), peers

    def _lane(self) -> int:
        return self._channel.free_lane()

    def _unpack(self, out: Tensor, buffer: Tensor, slots: Tensor) -> None:
        unpack_into(out, buffer, None, slots, self._channel.failed)

    def _barrier(self, stage: _Stage) -> None:
        self._channel.barrier(as_tag(self._checksum + stage), self._seconds)


class BriefPeerTrip(PeerTrip):
    """For one `send` and one `gather` without gradients, inside `holding`. It takes two barriers, not four.

    The experts read the tokens where they landed, so rows that hold none have any values. Results go through a second
    area, and each barrier then also frees the area that the other transfer uses.
    """

    def reserve(self, x: Tensor, weights: Tensor) -> None:
        self._own_lane = self._channel.free_lane()
        self._views("in", message_layout(x, weights, self._fp8))
        self._views("out", Layout.of(x))

    @contextmanager
    def holding(self) -> Iterator[None]:
        with self._channel.holding(self._own_lane):
            yield

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Pending[Arrival]:
        message, destinations, write = self._posting(x, ids, weights)
        slots, weights_here = (part.new_empty(part.shape) for part in (message.slots, message.weights))

        def transfer() -> None:
            write()
            self._barrier(_Stage.SEND_BRIEFLY)
            slots.copy_(message.slots)
            weights_here.copy_(message.weights)

        return self._channel.start(
            transfer, Arrival(message.values, weights_here, message.scales, Marks(*destinations, slots))
        )

    def gather(self, marks: Marks, *parts: Tensor) -> Pending[list[Tensor]]:
        sums, write, read = self._returning("out", marks, parts)

        def transfer() -> None:
            write()
            self._barrier(_Stage.RETURN_BRIEFLY)
            read()

        return self._channel.start(transfer, sums)

    def _lane(self) -> int:
        return self._own_lane


def refuse(channel: Channel, seconds: float) -> None:
    """Take the place of the next barrier, which then fails on all ranks, unless all of them refuse."""
    channel.start(lambda: channel.barrier(Verdict.REFUSED, seconds), None).wait()
