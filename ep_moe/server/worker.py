"""A rank's loop: take the front end's requests, step the Engine with the other ranks, and report the tokens.

Idle workers wait on their sockets and not in a collective, so they use no CPU or GPU, and nothing times out.
"""

import json
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from ep_moe.engine import Engine, SamplingParams, Token
from ep_moe.engine.grammar import Grammar
from ep_moe.server import messages
from ep_moe.server.messages import Abort, Add, Failed, Model, Output, Ready, Report, Stop, Stopped, Wake

_SIGNAL_SECONDS = 0.2  # how often an idle worker looks for a signal
_THREADS = 2  # for large schemas, and as many for the others, which so never wait behind a large one
_LARGE = 8192  # characters


class _Compiled(NamedTuple):
    request: Add
    refusal: str | None


class Link:
    """A rank's connection to the front end. If that ends unasked, so does this process."""

    def __init__(self, connection: socket.socket, rank: int) -> None:
        self._connection, self.rank = connection, rank
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._is_closed = False
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: Any) -> None:
        with suppress(OSError):  # the listener sees it too
            self._connection.sendall(messages.framed(message))

    def close(self, last: Stopped | Failed) -> None:
        self._is_closed = True
        self.send(last)

    def _listen(self) -> None:
        stream = self._connection.makefile("rb")
        while (message := messages.read(stream)) is not None:
            self.inbox.put(message)
        if not self._is_closed:
            print(f"error: rank {self.rank} ends, since the server's front end has", file=sys.stderr, flush=True)
            os._exit(1)  # the main thread may be in a collective with a dead rank


class Worker:
    def __init__(self, engine: Engine, link: Link) -> None:
        self._engine, self._link, self._vocabulary = engine, link, engine._vocabulary
        self._compilers = {is_large: ThreadPoolExecutor(_THREADS) for is_large in (False, True)}
        self._compiling: set[int] = set()
        self._engine_ids: dict[int, int] = {}  # by the front end's id
        self._ids: dict[int, int] = {}  # by the Engine's
        self._samples_left: dict[int, int] = {}
        self._verdicts: dict[int, str | None] = {}
        self._stats = engine.stats()
        self._period, self._woken, self._is_stopping = 1, 0, False

    def run(self, defaults: SamplingParams, is_signalled: Callable[[], bool]) -> None:
        """Until the front end says to stop. All ranks call it."""
        with suppress(ValueError):  # the first grammar indexes the vocabulary, which would hold up running requests
            Grammar({}, self._vocabulary)
        model = Model(pickle.dumps(self._vocabulary), defaults) if self._link.rank == 0 else None
        self._link.send(Ready(self._engine.max_seq_len, self._stats, model))
        has_asked_to_stop, asked_to_wake = False, 0
        while (is_busy := self._woken == self._period) or not self._is_stopping:
            self._take_messages(wait=not is_busy)
            if not has_asked_to_stop and (has_asked_to_stop := is_signalled()):
                self._link.send(Stop())
            if self._woken == self._period:
                self._report(self._engine.step())
                self._period += not self._engine.has_work()  # right after a step, it is the same on all ranks
                continue
            if self._engine.has_work() and asked_to_wake < self._period:
                self._link.send(Wake(asked_to_wake := self._period))
            self._report([])

    def _take_messages(self, wait: bool) -> None:
        inbox = self._link.inbox
        with suppress(Empty):
            if wait:
                self._take(inbox.get(timeout=_SIGNAL_SECONDS))
            for _ in range(inbox.qsize()):  # and no more, or a flood would keep the step waiting
                self._take(inbox.get_nowait())

    def _take(self, message: Any) -> None:
        match message:
            case Add() if message.params.json_schema is not None:
                self._compiling.add(message.id)
                self._compilers[len(json.dumps(message.params.json_schema)) > _LARGE].submit(self._compile, message)
            case Add():
                self._add(message)
            case _Compiled(request, refusal) if request.id in self._compiling:
                self._compiling.remove(request.id)
                if refusal is None:
                    self._add(request)
                else:
                    self._verdicts[request.id] = refusal
            case Abort(request_id):
                self._drop(request_id)
            case Wake(period):
                self._woken = max(self._woken, period)
            case Stop():
                self._is_stopping = True
                for request_id in [*self._compiling, *self._engine_ids]:
                    self._drop(request_id)

    def _compile(self, request: Add) -> None:
        """In a thread, while the others' steps go on. `add_request` then finds the grammar in the cache."""
        refusal = None
        try:
            if request.id in self._compiling:
                Grammar(request.params.json_schema, self._vocabulary)
        except BaseException as error:  # a panic in the grammar library is no Exception
            refusal = str(error)
        self._link.inbox.put(_Compiled(request, refusal))

    def _add(self, request: Add) -> None:
        try:
            engine_id = self._engine.add_request(request.prompt, request.params)
        except (ValueError, TypeError) as error:
            self._verdicts[request.id] = str(error)
            return
        self._engine_ids[request.id], self._ids[engine_id] = engine_id, request.id
        self._samples_left[request.id], self._verdicts[request.id] = request.params.n, None

    def _drop(self, request_id: int) -> None:
        self._compiling.discard(request_id)
        if (engine_id := self._engine_ids.pop(request_id, None)) is not None:
            self._engine.abort(engine_id)
            del self._ids[engine_id], self._samples_left[request_id]

    def _report(self, tokens: list[Token]) -> None:
        outputs, stats = [self._output(token) for token in tokens], self._engine.stats()
        if outputs or self._verdicts or stats != self._stats:
            self._link.send(Report(self._verdicts, outputs, stats))
            self._verdicts, self._stats = {}, stats

    def _output(self, token: Token) -> Output:
        request_id = self._ids[token.index]
        scores = token.logprob, token.top_logprobs, token.prompt_logprobs, token.prompt_top_logprobs
        output = Output(request_id, token.sample, token.token_id, token.text or "", *scores)
        if token.completion is None:
            return output
        self._samples_left[request_id] -= 1
        if not self._samples_left[request_id]:
            self._drop(request_id)
        return output._replace(finish_reason=token.completion.finish_reason, error=token.completion.error)
