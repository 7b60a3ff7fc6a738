"""The front end's process, from its first connection to its shutdown.

As a process of its own, it takes no time from rank 0's steps, and can still tell the clients if rank 0 dies.
"""

import asyncio
import hmac
import os
import resource
import signal
import socket
import sys
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import uvicorn

from ep_moe.server import messages
from ep_moe.server.app import make_app
from ep_moe.server.errors import ApiError
from ep_moe.server.metrics import Metrics
from ep_moe.server.router import Router
from ep_moe.server.service import Service
from ep_moe.server.settings import Settings

_FLUSH_SECONDS = 3  # for the last bytes to reach the clients
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, or they could send on one that is just closing


class Sockets(NamedTuple):
    http: socket.socket
    first_rank: socket.socket
    other_ranks: socket.socket | None  # it listens until they have all come
    secrets: list[bytes]  # by rank: what each says first


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_serve` handles them


def run_frontend(settings: Settings, sockets: Sockets) -> None:
    """It ends the process: threads may still be tokenising for clients that have gone."""
    with suppress(ValueError, OSError):  # each client takes a file descriptor, and the usual limit is 1024
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os._exit(asyncio.new_event_loop().run_until_complete(_serve(settings, sockets)))


async def _serve(settings: Settings, sockets: Sockets) -> int:
    metrics = Metrics()
    router = Router(len(sockets.secrets), settings.max_queue, metrics)
    service = Service(settings, router, metrics)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, router.should_stop.set)
    config = uvicorn.Config(
        make_app(service), lifespan="off", ws="none", log_level="warning", access_log=False, server_header=False,
        proxy_headers=False, timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )  # fmt: skip
    server = _Server(config)
    jobs = server.serve([sockets.http]), _follow_ranks(router, sockets), _open(service, sockets.http)
    tasks = [asyncio.create_task(_or_fail(router, job)) for job in jobs]

    await router.should_stop.wait()
    was_open = service.refusal is None
    tasks[-1].cancel()
    service.refusal = ApiError(503, "the server is shutting down")
    await _first(service.drain(), router.has_ended.wait(), timeout=settings.shutdown_timeout)
    service.interrupt(
        service.refusal if router.failure is None else ApiError(500, f"{router.failure}: the server ends")
    )
    server.should_exit = True
    await asyncio.wait(tasks[:1], timeout=_FLUSH_SECONDS)
    if router.is_ready.is_set():
        router.stop_workers()
        await router.has_ended.wait()
    if router.failure is not None and was_open:  # a rank that fails to load says why itself
        _say(f"error: {router.failure}")
    return int(router.failure is not None)


async def _open(service: Service, http: socket.socket) -> None:
    await service.router.is_ready.wait()
    await asyncio.to_thread(service.prepare)
    service.refusal = None
    host, port = http.getsockname()[:2]
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    _say(f"serving {service.settings.model_name} at {url}, with a context of {service.max_seq_len} tokens")


async def _follow_ranks(router: Router, sockets: Sockets) -> None:
    awaited = dict(list(enumerate(sockets.secrets))[1:])

    async def greet(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Nothing is unpickled before a rank has shown its secret."""
        with suppress(OSError, EOFError):
            given = await reader.readexactly(len(sockets.secrets[0]))
            for rank in [rank for rank, secret in awaited.items() if hmac.compare_digest(given, secret)]:
                del awaited[rank]
                if not awaited:
                    listener.close()
                messages.tune(writer.get_extra_info("socket"))
                return await _or_fail(router, router.follow(rank, reader, writer))
        writer.close()

    if sockets.other_ranks is not None:
        listener = await asyncio.start_server(greet, sock=sockets.other_ranks, start_serving=False)
        await listener.start_serving()
    await router.follow(0, *await asyncio.open_connection(sock=sockets.first_rank))


async def _or_fail(router: Router, job: Awaitable[None]) -> None:
    try:
        await job
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        router.fail(f"the front end failed: {error!r}")


async def _first(*jobs: Any, timeout: float) -> None:
    await asyncio.wait([*map(asyncio.create_task, jobs)], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def _say(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)
