"""Decides what each step runs. It plans one step ahead, before the tokens of the last one have reached the host."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from ep_moe.engine.blocks import BlockPool
from ep_moe.engine.requests import Request


class Chunk(NamedTuple):
    """A request's tokens `start` to `end`. If they are its last, the step samples the next."""

    request: Request
    start: int
    end: int
    samples: bool
    # For a recurrent model: the snapshot that its state starts as, and the one that it is copied to afterwards.
    restores: int | None = None
    saves: int | None = None


class Scheduler:
    """First come, first served. When blocks run out the youngest request gives up its own, and is computed again."""

    def __init__(self, requests: Iterable[Request], pool: BlockPool, max_batch_size: int, max_step_tokens: int) -> None:
        self._pool, self._max_step_tokens = pool, max_step_tokens
        self._waiting = deque(requests)
        self._running: list[Request] = []  # oldest first
        self._seats = list(range(max_batch_size))

    @property
    def is_done(self) -> bool:
        return not (self._waiting or self._running)

    def next_step(self) -> list[Chunk]:
        """Single tokens come first. The step is empty if nothing can run before the last one's tokens are known."""
        while sum(map(self._pool.lacking, ready := self._unfinished())) > self._pool.free:
            if any(request.awaited for request in self._running):  # some may stop, and free their blocks
                return []
            self._waiting.appendleft(self._running[-1])
            self.retire(self._running[-1])
        for running in ready:
            self._pool.grow(running)

        if self._pool.snapshots is not None:
            self._pool.snapshots.unwritten.clear()
        chunks, budget = [], self._max_step_tokens
        turns = deque(sorted(ready, key=lambda request: request.length - request.cached > 1))
        while budget and (request := turns.popleft() if turns else self._admit()):
            chunks.append(self._take(request, budget))
            budget -= chunks[-1].end - chunks[-1].start
        # With more snapshots in a step than there are places, a place belongs to the one that was planned last.
        last = {chunk.saves: chunk for chunk in chunks}
        chunks = [chunk if last[chunk.saves] is chunk else chunk._replace(saves=None) for chunk in chunks]
        return sorted(chunks, key=lambda chunk: chunk.end - chunk.start > 1)

    def accept(self, request: Request, token: int, logprob: float) -> None:
        request.add(token, logprob)
        request.awaited -= 1

    def retire(self, request: Request) -> None:
        """A launched step may still use its blocks and seat, but ends before any that uses them next."""
        self._running.remove(request)
        self._seats.append(request.seat)
        self._pool.release(request)

    def abort(self) -> None:
        """Drop every request. Between steps, each findable block is written or launched, and so stays findable."""
        self._waiting.clear()
        while self._running:
            self.retire(self._running[-1])

    def _unfinished(self) -> list[Request]:
        return [request for request in self._running if request.length < request.max_length]

    def _take(self, request: Request, budget: int) -> Chunk:
        start, snapshots, size = request.cached, self._pool.snapshots, self._pool.block_size
        end = min(request.length, start + budget, *(mark for mark in request.landmarks if mark > start))
        restores = saves = None
        if snapshots is not None:
            if start and request.is_new:
                restores = snapshots.use(request.digests[start // size - 1])
            if end in request.landmarks and request.digests[end // size - 1] not in snapshots:
                saves = snapshots.add(request.digests[end // size - 1])
        chunk = Chunk(request, start, end, end == request.length, restores, saves)
        request.cached, request.awaited, request.is_new = end, request.awaited + chunk.samples, False
        self._pool.share(request)
        return chunk

    def _admit(self) -> Request | None:
        # A spare block for each running request, or the newcomer would soon be pre-empted.
        if not (self._waiting and self._seats and self._pool.admit(self._waiting[0], spare=len(self._running))):
            return None
        request = self._waiting.popleft()
        request.seat, request.is_new = self._seats.pop(), True
        self._running.append(request)
        return request
