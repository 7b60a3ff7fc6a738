"""What the front end and the workers tell each other, as pickles behind their length."""

import asyncio
import pickle
import socket
import struct
from typing import Any, BinaryIO, NamedTuple

from ep_moe.engine import SamplingParams
from ep_moe.engine.requests import FinishReason, TopLogprobs
from ep_moe.engine.scheduler import Stats

_LENGTH = struct.Struct("!Q")


class Add(NamedTuple):
    id: int
    prompt: list[int]
    params: SamplingParams


class Abort(NamedTuple):
    id: int


class Wake(NamedTuple):
    """An idle worker that gets a request sends it, and the front end passes it to all, since all must step."""

    period: int  # the workers count their busy periods alike, so a late copy wakes nobody


class Stop(NamedTuple):
    """From a worker, it asks for a shutdown. From the front end, it is the last message."""


class Stopped(NamedTuple):
    """A worker's last message, unless it fails."""


class Failed(NamedTuple):
    cause: str


class Model(NamedTuple):
    vocabulary: bytes  # pickled, since the front end makes several copies
    defaults: SamplingParams


class Ready(NamedTuple):
    max_seq_len: int
    stats: Stats
    model: Model | None  # from rank 0


class Output(NamedTuple):
    """A `Token` without its completion, which would repeat the prompt and all earlier tokens."""

    id: int
    sample: int
    token_id: int | None
    text: str
    logprob: float | None = None
    top_logprobs: TopLogprobs | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[TopLogprobs] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None


class Report(NamedTuple):
    verdicts: dict[int, str | None]  # for each new request, why it is refused, if it is
    outputs: list[Output]
    stats: Stats


def framed(message: Any) -> bytes:
    body = pickle.dumps(message)
    return _LENGTH.pack(len(body)) + body


def read(stream: BinaryIO) -> Any:
    """None once the other end has gone."""
    try:
        return pickle.loads(stream.read(*_LENGTH.unpack(stream.read(_LENGTH.size))))
    except (OSError, EOFError, struct.error, pickle.UnpicklingError):
        return None


async def read_async(stream: asyncio.StreamReader) -> Any:
    """None once the other end has gone."""
    try:
        return pickle.loads(await stream.readexactly(*_LENGTH.unpack(await stream.readexactly(_LENGTH.size))))
    except (OSError, EOFError):
        return None


def tune(link: socket.socket) -> None:
    """Send at once, and notice within a minute that the other host has vanished."""
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
