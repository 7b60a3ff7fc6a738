"""The front end's side of the ranks: it spreads prompts over them, hands back their tokens, and notices their end."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

from ep_moe.engine import SamplingParams
from ep_moe.engine.scheduler import Stats
from ep_moe.server import messages
from ep_moe.server.errors import ApiError
from ep_moe.server.messages import Abort, Add, Failed, Output, Ready, Report, Stop, Stopped, Wake
from ep_moe.server.metrics import Metrics

Prompt = tuple[list[int], SamplingParams]


class Results:
    """Of one HTTP request. They collect here, so that a client that reads slowly holds up no rank."""

    def __init__(self, prompts: Sequence[Prompt], arrived: float) -> None:
        self.arrived: float | None = arrived  # None after the first token
        self.unanswered = len(prompts)  # prompts that their rank has neither accepted nor refused
        self.unfinished = sum(params.n for _, params in prompts)
        self.error: ApiError | None = None
        self.outputs: dict[int, list[Output]] = {}  # by choice
        self.changed = asyncio.Event()

    async def accepted(self) -> None:
        while self.unanswered:
            await self._change()

    async def take(self, to_the_end: bool) -> dict[int, list[Output]]:
        """What has come since the last call, or nothing if all has been taken."""
        while self.unfinished and (to_the_end or not self.outputs):
            await self._change()
        if self.error is not None:
            raise self.error
        outputs, self.outputs = self.outputs, {}
        return outputs

    async def _change(self) -> None:
        if self.error is not None:
            raise self.error
        self.changed.clear()
        await self.changed.wait()


@dataclass
class _Placed:
    """A prompt on its rank."""

    rank: int
    results: Results
    first_choice: int
    length: int
    unfinished: int


class Router:
    def __init__(self, world: int, max_queue: int, metrics: Metrics) -> None:
        self._world, self._max_queue, self._metrics = world, max_queue, metrics
        self._links: dict[int, asyncio.StreamWriter] = {}
        self._placed: dict[int, _Placed] = {}
        self._loads = [0] * world  # samples that have not ended
        self._reserved = 0  # for requests that are being tokenised
        self._ids, self._woken, self._stopped = count(), 0, 0
        self._has_told_to_stop = False
        self.readiness: dict[int, Ready] = {}
        self.stats: dict[int, Stats] = {}
        self.is_ready, self.should_stop, self.has_ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.failure: str | None = None

    @property
    def queued(self) -> int:
        return sum(self._loads) + self._reserved

    async def follow(self, rank: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Until the rank ends."""
        self._links[rank] = writer
        while True:
            match message := await messages.read_async(reader):
                case Report():
                    self._take(rank, message)
                case Wake(period) if period > self._woken and not self._has_told_to_stop:
                    self._woken = period
                    self._tell_all(message)
                case Ready():
                    self.readiness[rank], self.stats[rank] = message, message.stats
                    if len(self.readiness) == self._world:
                        self.is_ready.set()
                case Stop():
                    self.should_stop.set()
                case Stopped():
                    self._stopped += 1
                    return self.has_ended.set() if self._stopped == self._world else None
                case Failed(cause):
                    return self.fail(f"rank {rank} failed: {cause}")
                case None:
                    return self.fail(f"rank {rank} has died")

    def fail(self, cause: str) -> None:
        self.failure = self.failure or cause
        self.should_stop.set()
        self.has_ended.set()

    def stop_workers(self) -> None:
        self._has_told_to_stop = True
        self._tell_all(Stop())

    @contextmanager
    def reserve(self) -> Iterator[None]:
        """A place in the queue, for a request whose samples are not yet known."""
        self._check_room(1)
        self._reserved += 1
        try:
            yield
        finally:
            self._reserved -= 1

    @contextmanager
    def run(self, prompts: Sequence[Prompt], arrived: float) -> Iterator[Results]:
        """Each prompt goes to the rank with the fewest samples. Leaving the block aborts what has not ended."""
        results, ids = Results(prompts, arrived), []
        self._check_room(results.unfinished)
        try:
            for index, (prompt, params) in enumerate(prompts):
                ids.append(request_id := next(self._ids))
                rank = min(range(self._world), key=lambda at: (self._loads[at], (at - request_id) % self._world))
                self._placed[request_id] = _Placed(rank, results, index * params.n, len(prompt), params.n)
                self._loads[rank] += params.n
                self._tell(rank, Add(request_id, prompt, params))
            yield results
        finally:
            for request_id in ids:
                if (placed := self._placed.pop(request_id, None)) is not None:
                    self._loads[placed.rank] -= placed.unfinished
                    self._tell(placed.rank, Abort(request_id))

    def _check_room(self, samples: int) -> None:
        if self.queued + samples > self._max_queue:
            message = f"the queue holds {self.queued} of its {self._max_queue} samples, and has no room for {samples}"
            raise ApiError(429, message, "rate_limit_exceeded")

    def _take(self, rank: int, report: Report) -> None:
        self.stats[rank] = report.stats
        for request_id, refusal in report.verdicts.items():
            if (placed := self._placed.get(request_id)) is None:
                continue
            if refusal is None:
                placed.results.unanswered -= 1
                self._metrics.prompt_tokens.labels(rank).inc(placed.length)
            else:
                placed.results.error = ApiError(400, refusal)
            placed.results.changed.set()
        self._metrics.new_tokens.labels(rank).inc(sum(output.token_id is not None for output in report.outputs))
        for output in report.outputs:
            if (placed := self._placed.get(output.id)) is not None:
                self._hand_back(placed, output)

    def _hand_back(self, placed: _Placed, output: Output) -> None:
        results = placed.results
        results.outputs.setdefault(placed.first_choice + output.sample, []).append(output)
        results.changed.set()
        if results.arrived is not None:
            self._metrics.first_token.observe(time.monotonic() - results.arrived)
            results.arrived = None
        if output.error is not None:
            results.error = ApiError(500, output.error)
        if output.finish_reason is not None:
            results.unfinished -= 1
            placed.unfinished -= 1
            self._loads[placed.rank] -= 1
            if not placed.unfinished:
                del self._placed[output.id]

    def _tell_all(self, message: Any) -> None:
        for rank in self._links:
            self._tell(rank, message)

    def _tell(self, rank: int, message: Any) -> None:
        if self.failure is None:
            self._links[rank].write(messages.framed(message))
