"""One request for completions, from its first byte to its last, however it ends."""

import asyncio
import logging
import pickle
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from starlette.types import Receive, Send

from ep_moe.protocol.parsing import Template, own_template
from ep_moe.protocol.responses import Responses
from ep_moe.server.answers import Answer, encoded, event
from ep_moe.server.errors import ApiError
from ep_moe.server.metrics import Metrics
from ep_moe.server.requests import RequestReader
from ep_moe.server.router import Router
from ep_moe.server.settings import Settings

_LEFT = 499  # nginx's status for a client that has gone
_BODIES = 32  # all bodies in memory may together be as large as so many of the largest
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}
_PIECE = 1 << 18  # bytes that a client must read within its timeout


class _ClientLeftError(Exception):
    pass


class _Reply:
    def __init__(self, send: Send, timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self._has_begun = self._is_stream = False

    async def whole(self, status: int, body: bytes, headers: Mapping[str, str]) -> None:
        await self._begin(status, {"content-type": "application/json", "content-length": str(len(body)), **headers})
        await self.write(body, is_last=True)

    async def begin_stream(self) -> None:
        await self._begin(200, _STREAM_HEADERS)
        self._is_stream = True

    async def write(self, body: bytes, is_last: bool = False) -> None:
        # Events go out whole, so that an error can follow any of them.
        size = len(body) if self._is_stream else _PIECE
        for start in range(0, len(body), size or 1):
            more = not is_last or start + size < len(body)
            try:
                async with asyncio.timeout(self._timeout):
                    await self._send(
                        {"type": "http.response.body", "body": body[start : start + size], "more_body": more}
                    )
            except (TimeoutError, OSError) as error:
                raise _ClientLeftError from error

    async def fail(self, error: ApiError) -> None:
        with suppress(_ClientLeftError, OSError):
            if self._is_stream:
                await self.write(event(error.body), is_last=True)
            elif not self._has_begun:
                await self.whole(error.status, encoded(error.body), error.headers)

    async def _begin(self, status: int, headers: Mapping[str, str]) -> None:
        listed = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": listed})
        self._has_begun = True


class Service:
    def __init__(self, settings: Settings, router: Router, metrics: Metrics) -> None:
        self.settings, self.router, self.metrics = settings, router, metrics
        self.refusal: ApiError | None = ApiError(503, "the model is still loading")
        self.max_seq_len = 0
        self._under_way: set[asyncio.Task[None]] = set()
        self._interruption: ApiError | None = None
        self._body_bytes = 0

    def prepare(self) -> None:
        """Once all ranks are ready. It takes seconds, so call it in a thread."""
        model = self.router.readiness[0].model
        assert model is not None
        vocabulary = pickle.loads(model.vocabulary)  # this copy only decodes, which threads can do together
        spec = self.settings.response_template or own_template(vocabulary)
        self._template = Template(spec, vocabulary) if spec else None
        self._responses = Responses(vocabulary.tokenizer, self.settings.model_name)
        self.max_seq_len = min(ready.max_seq_len for ready in self.router.readiness.values())
        parses_calls = self._template is not None and self._template.has_calls
        self._reader = RequestReader(model, self.max_seq_len, self.settings, parses_calls)

    def check_open(self) -> None:
        if self.refusal is not None:
            raise ApiError(self.refusal.status, str(self.refusal))

    async def drain(self) -> None:
        if self._under_way:
            await asyncio.wait(self._under_way)

    def interrupt(self, error: ApiError) -> None:
        """End every request with it."""
        self._interruption = error
        for task in self._under_way:
            task.cancel()

    async def respond(self, url: str, headers: Mapping[str, str], receive: Receive, send: Send) -> None:
        reply, arrived, status = _Reply(send, self.settings.client_timeout), time.monotonic(), 200
        self._under_way.add(task := asyncio.create_task(self._answer(url, headers, receive, reply, arrived)))
        task.add_done_callback(self._under_way.discard)
        await asyncio.wait([task])
        error = self._interruption or _ClientLeftError() if task.cancelled() else task.exception()
        if error is None:
            self.metrics.duration.observe(time.monotonic() - arrived)
        elif isinstance(error, _ClientLeftError):
            status = _LEFT
        else:
            if not isinstance(error, ApiError):
                logging.getLogger(__name__).error("a request failed", exc_info=error)
                error = ApiError(500, f"the server failed on this request, with {type(error).__name__}")
            status = error.status
            await reply.fail(error)
        self.metrics.requests.labels(status).inc()

    async def _answer(
        self, url: str, headers: Mapping[str, str], receive: Receive, reply: _Reply, arrived: float
    ) -> None:
        self.check_open()
        with ExitStack() as stack:
            with ExitStack() as memory:
                body = await self._body(headers, receive, memory)
                stack.enter_context(_cancelled_on_leaving(receive))
                with self.router.reserve():
                    request = await self._reader.read(url, body)
                del body
            results = stack.enter_context(self.router.run(request.prompts, arrived))
            answer = Answer(request, self.settings.model_name, self._responses, self._template)
            if not request.stream:
                body = await asyncio.to_thread(answer.body, await results.take(to_the_end=True))
                return await reply.whole(200, body, {})
            await results.accepted()  # a refusal still gets its status
            await reply.begin_stream()
            while outputs := await results.take(to_the_end=False):
                is_slow = answer.reads_a_prompt(outputs)
                await reply.write(
                    await asyncio.to_thread(answer.chunks, outputs) if is_slow else answer.chunks(outputs)
                )
            await reply.write(answer.last_chunks(), is_last=True)

    async def _body(self, headers: Mapping[str, str], receive: Receive, memory: ExitStack) -> bytes:
        """Its bytes count towards those of all bodies until `memory` closes."""
        most, timeout, parts, size = self.settings.max_body_bytes, self.settings.client_timeout, [], 0
        too_large = f"the body is larger than the limit of {most:,} bytes"
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, 'the body must come with "Content-Type: application/json"')  # which no form can send
        if int(headers.get("content-length", 0)) > most:
            raise ApiError(413, too_large)

        def release() -> None:
            self._body_bytes -= size

        memory.callback(release)
        try:
            async with asyncio.timeout(timeout):
                while (message := await receive())["type"] == "http.request":
                    parts.append(part := message.get("body", b""))
                    size, self._body_bytes = size + len(part), self._body_bytes + len(part)
                    if size > most:
                        raise ApiError(413, too_large)
                    if self._body_bytes > _BODIES * most and size > most // _BODIES:
                        raise ApiError(429, "too many large bodies are waiting", "rate_limit_exceeded")
                    if not message.get("more_body"):
                        return b"".join(parts)
        except TimeoutError as error:
            raise ApiError(408, f"the body did not arrive within {timeout:g} seconds") from error
        raise _ClientLeftError


@contextmanager
def _cancelled_on_leaving(receive: Receive) -> Iterator[None]:
    """Cancel the running task if its client goes. After the body, that is the only message left to receive."""
    task = asyncio.current_task()

    async def watch() -> None:
        await receive()
        assert task is not None
        task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
