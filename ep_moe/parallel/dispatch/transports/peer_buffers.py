"""A group's peer memory: buffers in torch's symmetric memory, a barrier, and the stream that every transfer runs on.

The one stream keeps all ranks' barriers in one order. Between transfers a buffer is free: a rank that has passed a
transfer's last barrier knows that no other rank still reads what it will write next.

With `members`, a group is cut into nodes, and a rank reaches only its own node's buffers. All ranks of the group still
allocate together, and equally much.
"""

import os
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe._utils.torch_compat import group_on_store, symmetric_bytes, symmetric_memory
from ep_moe.kernels.comm.barrier import MAX_RANKS, PAD_WORDS, Verdict, barrier
from ep_moe.kernels.comm.buffers import LINE, Destinations, Peers
from ep_moe.kernels.comm.transfer import collect_into, pack_into
from ep_moe.parallel.collectives import all_gather_object
from ep_moe.parallel.dispatch.transports.base import TransportUnavailableError, raise_together
from ep_moe.parallel.dispatch.types import Pending
from ep_moe.parallel.host_exchange import HostExchange, open_host_exchange

_T = TypeVar("_T")

_SIZE_STEP = 32 * 2**20  # bytes
_TRIAL_TAG, _TRIAL_SECONDS = Verdict.DISAGREED, 60  # the lowest ordinary tag
_TRIAL_WIDTH = 1024  # fp32 values in a row
_NO_MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"
_CAUSES = {
    Verdict.FAILED: "gave up on an earlier transfer",
    Verdict.REFUSED: "refused its input or failed in its experts: its own error names the cause",
    Verdict.DISAGREED: "was in another layer or pass, or differed in shape, dtype or grad mode",
    Verdict.LATE: "did not come within the time limit",
}

_opened: dict[Hashable, "PeerBuffers"] = {}  # all dispatchers of a group share one
_rendezvous = 0  # so far in this process


class Buffer(NamedTuple):
    memory: Tensor  # this rank's bytes
    peers: Peers


class PeerBuffers:
    def __init__(
        self, group: dist.ProcessGroup, device: torch.device, hosts: HostExchange, members: Sequence[int]
    ) -> None:
        self.group, self.device, self.hosts, self.members = group, device, hosts, members
        self.rank, self.ranks = members.index(group.rank()), len(members)
        self.failure: str | None = None  # why a buffer could not be allocated
        self._streams: Any = torch.get_device_module(device)
        # A high priority lets a transfer take the first multiprocessors that the experts free.
        self._stream = self._streams.Stream(**({"device": device} if device.type == "cuda" else {}), priority=-1)
        self._buffers: dict[Hashable, list[Buffer]] = {}  # outgrown ones stay, as CUDA graphs may point into them
        self._held_lanes: set[int] = set()
        with torch.inference_mode(False):
            self._failed = torch.zeros((), dtype=torch.bool, device=device)
            self._status = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._pad = self._allocate(8 * PAD_WORDS)
        self._restart()
        self._try_rows()

    @property
    def status(self) -> int:
        """Not 0 once a barrier has failed. The device writes it to the host's memory, so reading does not wait."""
        return int(self._status)

    @property
    def nbytes(self) -> int:
        return sum(len(buffer.memory) for buffers in self._buffers.values() for buffer in buffers)

    def free_lane(self) -> int:
        """The first lane that is not held. A lane is a set of buffers: each micro-batch in flight needs its own."""
        return next(lane for lane in range(len(self._held_lanes) + 1) if lane not in self._held_lanes)

    def hold(self, lane: int, scope: ExitStack) -> None:
        self._held_lanes.add(lane)
        scope.callback(self._held_lanes.remove, lane)

    def get(self, name: Hashable, size: int, *, optional: bool = False) -> Buffer:
        """A buffer of at least `size` bytes. All ranks ask together, and only growing waits for the device.

        If an `optional` one cannot be had, the dispatch keeps its peer memory.
        """
        buffers = self._buffers.setdefault(name, [])
        if not buffers or len(buffers[-1].memory) < size:
            if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("peer memory cannot grow while a CUDA graph is captured: run the call once before")
            wanted = max(size, len(buffers[-1].memory) * 3 // 2 if buffers else 1)
            try:
                buffers.append(self._allocate(cdiv(wanted, _SIZE_STEP) * _SIZE_STEP))
            except TransportUnavailableError as error:
                self.failure = self.failure if optional else str(error)
                raise
        return buffers[-1]

    def on_stream(self) -> AbstractContextManager:
        """Run a transfer on its stream, after the work so far. It must allocate nothing that outlives the block."""
        self._stream.wait_stream(self._streams.current_stream(self.device))
        return self._streams.stream(self._stream)

    def pending(self, result: _T, inputs: object) -> Pending[_T]:
        """Call it right after the `on_stream` block, with all tensors that the block used and `result` does not hold.

        They are kept until their own stream has waited for the transfer, or the allocator could reuse them too early.
        """
        return pending_on(self._stream, self.device, result, inputs)

    def barrier(self, tag: int, timeout: float) -> None:
        """Call it inside `on_stream`."""
        barrier(self._pad.memory.view(torch.int64), self._pad.peers, self._status, self.rank, self.ranks, tag, timeout)

    def barrier_alone(self, tag: int, timeout: float) -> None:
        """A barrier outside any transfer, for which the current stream waits."""
        with self.on_stream():
            self.barrier(tag, timeout)
        self.pending(None, inputs=()).wait()

    def synchronize(self) -> None:
        self._streams.synchronize(self.device)

    def _allocate(self, size: int) -> Buffer:
        with torch.inference_mode(False), torch.device("cpu"):
            memory, addresses = allocate_symmetric(size, self.group, self.device, self.members)
            distances = torch.tensor([(address - addresses[self.rank]) // LINE.value for address in addresses])
            return Buffer(memory, Peers(distances.to(self.device), self._failed))

    def _restart(self) -> None:
        """Forget any failure, and see that a barrier works."""
        self._synchronize_all_ranks()
        for state in (self._pad.memory, self._failed, self._status):
            state.zero_()
        self._synchronize_all_ranks()
        self.barrier_alone(_TRIAL_TAG, _TRIAL_SECONDS)
        self._synchronize_all_ranks()
        raise_together("a trial barrier did not pass" if self.status else None, self.group)

    def _try_rows(self) -> None:
        """Write a row to every rank and read one back. Some PCIe hosts report peer access, and then lose the data."""
        self._trial = self._allocate(self.ranks * _TRIAL_WIDTH * 4)
        buffer, peers = self._trial.memory.view(torch.float32).view(self.ranks, -1), self._trial.peers
        numbers = torch.arange(self.ranks * buffer.numel(), dtype=torch.float32, device=self.device)
        rows = numbers.view(self.ranks, *buffer.shape) + 1  # [sender, receiver, width]
        ranks = torch.arange(self.ranks, dtype=torch.int32, device=self.device)[:, None]
        destinations = Destinations(ranks, torch.full_like(ranks, self.rank))
        returned, arrived = torch.zeros_like(buffer), torch.zeros_like(buffer)
        with self.on_stream():
            pack_into(buffer, None, peers, rows[self.rank], destinations)
            self.barrier(_TRIAL_TAG, _TRIAL_SECONDS)
            arrived.copy_(buffer)
            buffer.copy_(rows[:, self.rank]).neg_()
            self.barrier(_TRIAL_TAG, _TRIAL_SECONDS)
            collect_into(returned, buffer, peers, destinations)
        self.pending(None, inputs=()).wait()
        for verb, wrong in (("written by", arrived != rows[:, self.rank]), ("read from", returned != -rows[self.rank])):
            culprits = [self.members[index] for index in wrong.any(1).nonzero().flatten().tolist()]
            obstacle = f"rank {self.group.rank()} got wrong trial rows, {verb} ranks {culprits}" if culprits else None
            raise_together(obstacle, self.group)

    def _synchronize_all_ranks(self) -> None:
        self.synchronize()
        all_gather_object(None, self.group)


def pending_on(stream: Any, device: torch.device, result: _T, inputs: object) -> Pending[_T]:
    """For the work so far on `stream`. `inputs` are kept until the current stream has waited for it."""
    streams: Any = torch.get_device_module(device)
    origin, done = streams.current_stream(device), stream.record_event()

    def join(_kept_alive: object = inputs) -> None:
        origin.wait_event(done)
        if (current := streams.current_stream(device)) != origin:
            current.wait_event(done)

    return Pending(lambda: result, join)


def open_peer_buffers(
    group: dist.ProcessGroup, device: torch.device, members: Sequence[int] | None = None
) -> PeerBuffers:
    """All ranks call it, and all get the group's buffers in working order, or TransportUnavailableError."""
    members = tuple(members or range(group.size()))
    if (hosts := open_host_exchange(group, members)) is None:
        raise TransportUnavailableError("the ranks are not on one host, or do not share its /dev/shm")
    key = group, device, tuple(all_gather_object(members, group))  # so that all ranks find it, or none
    if (buffers := _opened.get(key)) is None:
        raise_together(obstacle_between(group, device, members), group)
        return _opened.setdefault(key, PeerBuffers(group, device, hosts, members))
    buffers.hosts, buffers.failure = hosts, None
    buffers.synchronize()
    if any(all_gather_object(buffers.status, group)):
        buffers._restart()
    return buffers


def check_status(status: int, members: Sequence[int] = range(MAX_RANKS.value)) -> None:
    if status:
        verdict, culprit = divmod(status, MAX_RANKS.value)
        raise RuntimeError(
            f"a dispatch over peer memory failed, and results since then are NaN: rank {members[culprit]} of the "
            f"expert group {_CAUSES[Verdict(verdict)]}"
        )


def obstacle_here(device: torch.device, ranks: int) -> str | None:
    """What rules peer memory out, as far as this rank can tell alone."""
    if os.environ.get("EP_MOE_PEER_MEMORY") == "0":
        return "EP_MOE_PEER_MEMORY is 0"
    # Administrators set these where transfers between cards hang or corrupt data.
    if (disabled := os.environ.get("NCCL_P2P_DISABLE", "")) not in ("", "0"):
        return f"NCCL_P2P_DISABLE is {disabled}"
    if (level := os.environ.get("NCCL_P2P_LEVEL", "")).upper() in ("LOC", "0"):
        return f"NCCL_P2P_LEVEL is {level}"
    if device.type != "cuda" or torch.version.hip is not None:
        return "peer memory needs NVIDIA GPUs"
    if ranks > MAX_RANKS.value:
        return f"peer memory serves at most {MAX_RANKS.value} ranks"
    if (backend := symmetric_memory().get_backend(device)) != "CUDA":
        return f"torch's symmetric memory is set to the backend {backend}, not CUDA"
    return None


def obstacle_between(
    group: dist.ProcessGroup, device: torch.device, members: Sequence[int] | None = None
) -> str | None:
    """What keeps this rank from the other ranks' cards, which are on its host."""
    visible = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    cards = all_gather_object(visible[device.index], group)
    cards = cards if members is None else [cards[rank] for rank in members]
    if not set(cards) <= set(visible):
        return "a rank cannot see the others' GPUs (CUDA_VISIBLE_DEVICES)"
    if len(set(cards)) < len(cards) and os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
        return "ranks share a GPU, and TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES is not 1"
    for other in set(map(visible.index, cards)) - {device.index}:
        if not torch.cuda.can_device_access_peer(device.index, other):
            return f"GPU {device.index} has no peer access to GPU {other}"
    return None


def allocate_symmetric(
    size: int, group: dist.ProcessGroup, device: torch.device, members: Sequence[int] | None = None
) -> tuple[Tensor, list[int]]:
    """Allocate `size` bytes on each rank. Returns this rank's, and every member's address in this process."""
    global _rendezvous
    if len(set(all_gather_object(size, group))) > 1:
        raise ValueError("the ranks of the expert group disagree on the size of a dispatch")
    # torch counts a process's rendezvous across all groups, and ranks whose counts differ would never meet.
    if len(set(all_gather_object(_rendezvous, group))) > 1:
        raise TransportUnavailableError("some of the ranks also use peer memory in another group")
    obstacle = None
    torch.cuda.empty_cache()  # this memory does not come from torch's allocator
    try:
        buffer = symmetric_bytes(size, device)
    except RuntimeError as error:
        obstacle = f"{size / 2**20:.0f} MiB of it could not be allocated: {_first_line(error)}"
    raise_together(obstacle, group)
    _rendezvous += 1
    try:
        node = group if members is None or len(members) == group.size() else group_on_store(group, tuple(members))
        with torch.cuda.device(device), _without_multicast():
            addresses = symmetric_memory().rendezvous(buffer, node).buffer_ptrs
    except RuntimeError as error:
        obstacle = f"torch could not share it: {_first_line(error)}"
    raise_together(obstacle, group)
    return buffer, addresses


@contextmanager
def _without_multicast() -> Iterator[None]:
    """No kernel of ours uses multicast, and setting it up can hang on hosts with an NVSwitch."""
    before = os.environ.get(_NO_MULTICAST)
    os.environ[_NO_MULTICAST] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_MULTICAST]
        else:
            os.environ[_NO_MULTICAST] = before


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
