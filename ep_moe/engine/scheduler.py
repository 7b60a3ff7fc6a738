"""Continuous batching with chunked prefill and preemption: which tokens of which requests each step runs.

A step is scheduled before the tokens that the last one sampled have reached the host.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ep_moe._utils.checks import check_range
from ep_moe.engine.block_manager import BlockManager
from ep_moe.engine.requests import Request
from ep_moe.engine.window_blocks import WindowPool


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_step_tokens: int
    max_seq_len: int
    block_size: int
    num_blocks: int
    window_pool: WindowPool | None = None  # without one, layers with a window keep all tokens too

    def __post_init__(self) -> None:
        check_range("max_batch_size", self.max_batch_size, 1, 4096)
        check_range("max_step_tokens", self.max_step_tokens, 1)
        check_range("block_size", self.block_size, 1, 1024)

    @property
    def workspace_tokens(self) -> int:
        """The cached tokens that MLA expands at a time."""
        return max(self.max_step_tokens, self.max_batch_size * self.block_size)

    @property
    def num_states(self) -> int:
        """A recurrent layer has a state for each request slot, and then a few for snapshots."""
        return self.max_batch_size + max(self.max_batch_size // 8, 2)


class Chunk(NamedTuple):
    """A request's tokens `start` to `end`. If they are its last, the step samples the next."""

    request: Request
    start: int
    end: int
    samples: bool
    # For a recurrent model: the snapshot that its state starts as, and the one that it is copied to afterwards.
    restores: int | None = None
    saves: int | None = None
    scored: range = range(0)  # the positions whose logits give the log-probability of the prompt's next token


class Stats(NamedTuple):
    """Of one rank. Each of a request's `n` samples counts, and a preempted one waits."""

    running: int
    waiting: int
    free_blocks: int  # with those that only the prefix cache holds
    total_blocks: int


class Scheduler:
    """First come, first served. When blocks run out, the youngest request is preempted, and recomputed later."""

    def __init__(self, limits: Limits, *, reuse_prefixes: bool, is_recurrent: bool) -> None:
        self._limits = limits
        snapshot_slots = range(limits.max_batch_size, limits.num_states) if is_recurrent else None
        self.blocks = BlockManager(
            limits.num_blocks, limits.block_size, reuse_prefixes, snapshot_slots, limits.window_pool
        )
        self.reset()

    def reset(self) -> None:
        """Forget every request and the prefix cache. Unlike `abort`, it is safe in the middle of a step."""
        self._waiting: OrderedDict[Request, None] = OrderedDict()  # a queue that any request can leave at once
        self._running: list[Request] = []  # oldest first
        self._free_slots = list(range(self._limits.max_batch_size))
        self.blocks.clear()

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self._running)

    def stats(self) -> Stats:
        return Stats(len(self._running), len(self._waiting), self.blocks.num_free, self.blocks.num_blocks)

    def add(self, requests: Iterable[Request]) -> None:
        self._waiting.update(dict.fromkeys(requests))

    def schedule(self) -> list[Chunk]:
        """Decodes come first. The step is empty if nothing can run before the last one's tokens are known."""
        while not self.blocks.start_step(ready := self._unfinished()):
            if any(request.num_in_flight for request in self._running):  # some may stop, and free their blocks
                return []
            self.release(youngest := self._running[-1])
            self._waiting[youngest] = None
            self._waiting.move_to_end(youngest, last=False)
        for running in ready:
            self.blocks.grow(running)

        if self.blocks.snapshots is not None:
            self.blocks.snapshots.unwritten.clear()
        chunks, budget = [], self._limits.max_step_tokens
        queue = deque(sorted(ready, key=lambda request: request.length - request.num_computed > 1))
        while budget and (request := queue.popleft() if queue else self._admit()):
            chunks.append(self._next_chunk(request, budget))
            budget -= chunks[-1].end - chunks[-1].start
        # A step may ask for more snapshots than there are slots. Each slot goes to the last chunk that took it.
        last = {chunk.saves: chunk for chunk in chunks}
        chunks = [chunk if last[chunk.saves] is chunk else chunk._replace(saves=None) for chunk in chunks]
        return sorted(chunks, key=lambda chunk: chunk.end - chunk.start > 1)

    def release(self, request: Request) -> None:
        """A launched step may still use its blocks and slot, but ends before any step that uses them next."""
        self._running.remove(request)
        self._free_slots.append(request.slot)
        self.blocks.release(request)

    def abort(self, requests: Iterable[Request]) -> None:
        """Drop them. The prefix cache stays: between steps, all its blocks are written or launched."""
        dropped = {request for request in requests if request.finish_reason is None}
        for request in dropped:
            request.finish_reason = "stop"  # so that a token in flight is ignored
            self._waiting.pop(request, None)
        for request in [request for request in reversed(self._running) if request in dropped]:
            self.release(request)

    def _unfinished(self) -> list[Request]:
        return [request for request in self._running if request.length < request.max_length]

    def _next_chunk(self, request: Request, budget: int) -> Chunk:
        start, snapshots, size = request.num_computed, self.blocks.snapshots, self._limits.block_size
        end = min(request.length, start + budget, *(at for at in request.snapshot_positions if at > start))
        restores = saves = None
        if snapshots is not None:
            if start and request.just_admitted:
                restores = snapshots.use(request.block_hashes[start // size - 1])
            if end in request.snapshot_positions and request.block_hashes[end // size - 1] not in snapshots:
                saves = snapshots.add(request.block_hashes[end // size - 1])
        chunk = Chunk(request, start, end, end == request.length, restores, saves)
        if (scores := request.prompt_scores) is not None:
            chunk = chunk._replace(scored=range(scores.num_scheduled, min(end, len(scores.logprobs))))
            scores.num_scheduled += len(chunk.scored)
        request.num_computed, request.just_admitted = end, False
        request.num_in_flight += chunk.samples
        self.blocks.add_chunk(request)
        return chunk

    def _admit(self) -> Request | None:
        request = next(iter(self._waiting), None)
        # Keep a spare block for each running request, or the new one would soon be preempted.
        if request is None or not (self._free_slots and self.blocks.admit(request, spare=len(self._running))):
            return None
        del self._waiting[request]
        request.slot, request.just_admitted = self._free_slots.pop(), True
        self._running.append(request)
        return request
