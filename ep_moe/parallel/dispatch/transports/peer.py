"""Trips through peer memory: a sender writes its tokens into the other ranks' boxes, and reads their results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

import torch
from torch import Tensor

from ep_moe.kernels.comm.address import Homes, Runs, address_into, empty_stops
from ep_moe.kernels.comm.barrier import Verdict, as_terms
from ep_moe.kernels.comm.buffers import Layout, Peers, Stops
from ep_moe.kernels.comm.collect import collect_into
from ep_moe.kernels.comm.copy import publish_into, unpack_into
from ep_moe.kernels.comm.pack import pack_into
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
        self, channel: Channel, terms: Terms, homes: Homes, lengths: list[int], differentiable: bool, seconds: float
    ) -> None:
        """Each rank's tokens take `lengths[rank]` rows of every box."""
        self._channel, self._homes, self._seconds = channel, homes, seconds
        self._fp8, self._checksum = bool(terms.fp8), terms.checksum
        self._runs = Runs(channel.rank, channel.ranks, lengths[channel.rank], sum(lengths[: channel.rank]), step=0)
        self.rows, self.differentiable = sum(lengths), differentiable
        self.pairs: int | None = None

    def reserve(self, x: Tensor, weights: Tensor) -> None:
        """Get the memory now, while the dispatch can still take another transport."""
        self._views("in", message_layout(x, weights, fp8=False))

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Pending[Arrival]:
        message, stops, write = self._posting(x, ids, weights)
        kept = Message(*(None if part is None else part.new_empty(part.shape) for part in message))  # type: ignore[arg-type]

        def read() -> None:
            kept.slots.copy_(message.slots)
            kept.weights.copy_(message.weights)
            if kept.scales is None or message.scales is None:
                self._unpack(kept.values, message.values, kept.slots)
            else:
                self._unpack(kept.values.view(torch.uint8), message.values.view(torch.uint8), kept.slots)
                self._unpack(kept.scales, message.scales, kept.slots)

        arrival = Arrival(kept.values, kept.weights, kept.scales, Marks(*stops, kept.slots))
        return self._channel.start(self._whole(_Stage.SEND, write, read), arrival)

    def scatter(self, marks: Marks, x: Tensor) -> Pending[Tensor]:
        raise_reported(self._channel.report)
        (box,), peers = self._views("in", Layout.of(x))
        out = x.new_empty(box.shape)
        steps = lambda: pack_into(box, None, peers, x, marks.stops), lambda: self._unpack(out, box, marks.slots)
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

    def _posting(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Message, Stops, Callable[[], None]]:
        parts, peers = self._views("in", message_layout(x, weights, self._fp8))
        message, stops = Message(*parts), empty_stops(ids)

        def write() -> None:
            address_into(stops, message.weights, message.slots, peers, self._runs, ids, weights, self._homes)
            pack_into(message.values, message.scales, peers, x, stops)

        return message, stops, write

    def _returning(
        self, area: str, marks: Marks, parts: tuple[Tensor, ...]
    ) -> tuple[list[Tensor], Callable[[], None], Callable[[], None]]:
        boxes, peers = self._views(area, Layout.of(*parts))
        sums = [part.new_empty(len(marks.stop_ranks), part.shape[1]) for part in parts]

        def write() -> None:
            for box, part in zip(boxes, parts, strict=True):
                publish_into(box, part, marks.slots, peers.failed)

        def read() -> None:
            for out, box in zip(sums, boxes, strict=True):
                collect_into(out, box, peers, marks.stops)

        return sums, write, read

    def _views(self, area: str, layout: Layout) -> tuple[list[Tensor], Peers]:
        box, peers = self._channel.area((area, self._lane()), self.rows * layout.row_bytes)
        return layout.views(box, self.rows), peers

    def _lane(self) -> int:
        return self._channel.free_lane()

    def _unpack(self, out: Tensor, box: Tensor, slots: Tensor) -> None:
        unpack_into(out, box, None, slots, self._channel.failed)

    def _barrier(self, stage: _Stage) -> None:
        self._channel.barrier(as_terms(self._checksum + stage), self._seconds)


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
        message, stops, write = self._posting(x, ids, weights)
        slots, weights_here = (part.new_empty(part.shape) for part in (message.slots, message.weights))

        def transfer() -> None:
            write()
            self._barrier(_Stage.SEND_BRIEFLY)
            slots.copy_(message.slots)
            weights_here.copy_(message.weights)

        return self._channel.start(
            transfer, Arrival(message.values, weights_here, message.scales, Marks(*stops, slots))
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
