"""A group's peer memory: areas that all ranks can reach, a barrier, and the stream that every transfer runs on.

The stream keeps all ranks' barriers in one order. Between transfers an area is free: a rank that has passed a
transfer's last barrier knows that no other still reads what it will write next.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.comm.barrier import MAX_RANKS, PAD_WORDS, Verdict, barrier
from ep_moe.kernels.comm.buffers import LINE, Destinations, Peers
from ep_moe.kernels.comm.transfer import collect_into, pack_into
from ep_moe.parallel.collectives import all_gather_object
from ep_moe.parallel.dispatch.pending import Pending
from ep_moe.parallel.dispatch.transports import symmetric_memory
from ep_moe.parallel.dispatch.transports.symmetric_memory import NoPeerMemoryError, raise_together
from ep_moe.parallel.host_exchange import HostExchange, open_host_exchange

_T = TypeVar("_T")

_AREA_STEP = 32 * 2**20
_TRIAL_SECONDS = 60
_TRIAL_WIDTH = 1024  # fp32 values in a row
_CAUSES = {
    Verdict.FAILED: "gave up on an earlier transfer",
    Verdict.REFUSED: "refused its input or failed in its experts: its own error names the cause",
    Verdict.DISAGREED: "was in another layer or pass, or differed in shape, dtype or grad mode",
    Verdict.LATE: "did not come within the time limit",
}

_channels: dict[tuple[dist.ProcessGroup, torch.device], "Channel"] = {}


class Area(NamedTuple):
    buffer: Tensor  # bytes
    peers: Peers


class Channel:
    def __init__(self, group: dist.ProcessGroup, device: torch.device, hosts: HostExchange) -> None:
        self.group, self.device, self.hosts = group, device, hosts
        self.rank, self.ranks = group.rank(), group.size()
        self.obstacle: str | None = None  # why an area could not be had
        self._streams: Any = torch.get_device_module(device)
        # A high priority lets a transfer take the first multiprocessors that the experts free.
        self._stream = self._streams.Stream(**({"device": device} if device.type == "cuda" else {}), priority=-1)
        self._areas: dict[Hashable, list[Area]] = {}  # outgrown ones stay, as CUDA graphs may point into them
        self._held: set[int] = set()
        with torch.inference_mode(False):
            self.failed = torch.zeros((), dtype=torch.bool, device=device)
            self._report = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._pad = self._allocate(8 * PAD_WORDS)
        self._restart()
        self._try_rows()

    @property
    def report(self) -> int:
        """Not 0 once a barrier has failed. The device writes it to the host's memory, so reading does not wait."""
        return int(self._report)

    def free_lane(self) -> int:
        """Numbers areas that nothing holds, so that micro-batches in flight together each get their own."""
        return next(lane for lane in range(len(self._held) + 1) if lane not in self._held)

    @contextmanager
    def holding(self, lane: int) -> Iterator[None]:
        self._held.add(lane)
        try:
            yield
        finally:
            self._held.remove(lane)

    def area(self, name: Hashable, size: int) -> Area:
        """At least `size` bytes. All ranks ask together, and only growing waits for the device."""
        areas = self._areas.setdefault(name, [])
        if not areas or len(areas[-1].buffer) < size:
            if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("peer memory cannot grow while a CUDA graph is captured: run the call once before")
            wanted = max(size, len(areas[-1].buffer) * 3 // 2 if areas else 1)
            try:
                areas.append(self._allocate(cdiv(wanted, _AREA_STEP) * _AREA_STEP))
            except NoPeerMemoryError as error:
                self.obstacle = str(error)
                raise
        return areas[-1]

    def barrier(self, terms: int, seconds: float) -> None:
        """Call it inside `start`."""
        pad = self._pad.buffer.view(torch.int64)
        barrier(pad, self._pad.peers, self._report, self.rank, self.ranks, terms, seconds)

    def start(self, transfer: Callable[[], None], result: _T) -> Pending[_T]:
        """Run `transfer`, which allocates nothing that outlives it, on the channel's stream after the work so far."""
        origin = self._streams.current_stream(self.device)
        self._stream.wait_stream(origin)
        with self._streams.stream(self._stream):
            transfer()
        done = self._stream.record_event()

        def join(_its_tensors: object = transfer) -> None:
            origin.wait_event(done)
            if (current := self._streams.current_stream(self.device)) != origin:
                current.wait_event(done)

        return Pending(lambda: result, join)

    def _allocate(self, size: int) -> Area:
        with torch.inference_mode(False), torch.device("cpu"):
            buffer, addresses = symmetric_memory.allocate(size, self.group, self.device)
            distances = torch.tensor([(address - addresses[self.rank]) // LINE.value for address in addresses])
            return Area(buffer, Peers(distances.to(self.device), self.failed))

    def _restart(self) -> None:
        """Forget any failure, and see that a barrier works."""
        self._settle()
        for state in (self._pad.buffer, self.failed, self._report):
            state.zero_()
        self._settle()
        self.start(lambda: self.barrier(Verdict.DISAGREED, _TRIAL_SECONDS), None).wait()
        self._settle()
        raise_together("a trial barrier did not pass" if self.report else None, self.group)

    def _try_rows(self) -> None:
        """Write a row to every rank and read one back. Some PCIe hosts report peer access, and then lose the data."""
        self._trial = self._allocate(self.ranks * _TRIAL_WIDTH * 4)
        buffer, peers = self._trial.buffer.view(torch.float32).view(self.ranks, -1), self._trial.peers
        numbers = torch.arange(self.ranks * buffer.numel(), dtype=torch.float32, device=self.device)
        rows = numbers.view(self.ranks, *buffer.shape) + 1  # [sender, receiver, width]
        everyone = torch.arange(self.ranks, dtype=torch.int32, device=self.device)[:, None]
        destinations, returned = Destinations(everyone, torch.full_like(everyone, self.rank)), torch.zeros_like(buffer)
        arrived = torch.zeros_like(buffer)

        def transfer() -> None:
            pack_into(buffer, None, peers, rows[self.rank], destinations)
            self.barrier(Verdict.DISAGREED, _TRIAL_SECONDS)
            arrived.copy_(buffer)
            buffer.copy_(rows[:, self.rank]).neg_()
            self.barrier(Verdict.DISAGREED, _TRIAL_SECONDS)
            collect_into(returned, buffer, peers, destinations)

        self.start(transfer, None).wait()
        for verb, wrong in (("written by", arrived != rows[:, self.rank]), ("read from", returned != -rows[self.rank])):
            culprits = wrong.any(1).nonzero().flatten().tolist()
            obstacle = f"rank {self.rank} got wrong trial rows, {verb} ranks {culprits}" if culprits else None
            raise_together(obstacle, self.group)

    def _settle(self) -> None:
        self._streams.synchronize(self.device)
        all_gather_object(None, self.group)


def open_channel(group: dist.ProcessGroup, device: torch.device) -> Channel:
    """All ranks call it, and all get the group's channel in working order, or NoPeerMemoryError."""
    raise_together(symmetric_memory.obstacle_here(device, group.size()), group)
    if (hosts := open_host_exchange(group)) is None:
        raise NoPeerMemoryError("the ranks are not on one host, or do not share its /dev/shm")
    if (channel := _channels.get((group, device))) is None:
        raise_together(symmetric_memory.obstacle_between(group, device), group)
        return _channels.setdefault((group, device), Channel(group, device, hosts))
    channel.hosts, channel.obstacle = hosts, None
    torch.get_device_module(device).synchronize(device)
    if any(all_gather_object(channel.report, group)):
        channel._restart()
    return channel


def raise_reported(report: int) -> None:
    if report:
        verdict, culprit = divmod(report, MAX_RANKS.value)
        raise RuntimeError(
            f"a dispatch over peer memory failed, and results since then are NaN: rank {culprit} of the expert group "
            f"{_CAUSES[Verdict(verdict)]}"
        )
