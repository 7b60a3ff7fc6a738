"""Other libraries that do the same jobs. None is a dependency, so each adapter here is imported only to be timed.

An adapter takes a benchmark's inputs, arranges them untimed as its library prefers, and returns the call to time.
"""

import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ep_moe.bench import measure

_T = TypeVar("_T")
_Call = Callable[[], Any]

PeerTimes = dict[str, float | str]  # µs, or why the peer was not timed


class _PeerError(Exception):
    """Holds the peer's name, and why it failed."""


class _Peer(NamedTuple):
    package: str
    distribution: str
    jobs: tuple[str, ...]


PEERS = {
    "sonicmoe": _Peer("sonicmoe", "sonic-moe", ("experts-train", "experts-forward")),
    "liger": _Peer("liger_kernel", "liger-kernel", ("experts-train", "experts-forward", "train-step")),
    "unsloth": _Peer("unsloth", "unsloth", ("train-step",)),
    "vllm": _Peer("vllm", "vllm", ("experts-forward", "experts-decode")),
    "triton_kernels": _Peer("triton_kernels", "triton-kernels", ("experts-forward", "experts-decode")),
    "flashinfer": _Peer("flashinfer", "flashinfer-python", ("mla-decode", "sampling")),
    "flashmla": _Peer("flash_mla", "flash-mla", ("mla-decode", "sparse-prefill")),
    "cudnn": _Peer("torch", "torch", ("mla-prefill",)),
    "fla": _Peer("fla", "fla-core", ("kda-prefill", "kda-decode")),
}


def peers_of(benchmark: str) -> list[str]:
    return [name for name, peer in PEERS.items() if any(job.split("-")[0] == benchmark for job in peer.jobs)]


def version_of(name: str) -> str | None:
    """None if the peer is absent."""
    if importlib.util.find_spec(PEERS[name].package) is None:
        return None
    found = importlib.metadata.distributions(name=PEERS[name].distribution)
    return next((distribution.version for distribution in found), "unknown")


def try_each(peers: Sequence[str], job: str, use: Callable[[Any], _T]) -> dict[str, _T | str]:
    """`use(adapter)` for those that do the job. Where one fails or is wrong, the reason takes its place."""
    outcomes: dict[str, _T | str] = {}
    for name in peers:
        if job in PEERS[name].jobs:
            try:
                outcomes[name] = use(importlib.import_module(f"{__name__}._{name}"))
            except Exception as error:  # another version, a shape that it refuses, or no compiler
                outcomes[name] = _reason(error)
    return outcomes


def time_beside(
    own: Sequence[_Call], theirs: dict[str, _Call | str], sustained: bool = False
) -> tuple[list[float], PeerTimes]:
    """The times of our `own` calls and of the peers', taken in turns."""
    ready = {name: partial(_call_peer, name, call) for name, call in theirs.items() if not isinstance(call, str)}
    failed: PeerTimes = {name: reason for name, reason in theirs.items() if isinstance(reason, str)}
    while True:
        try:
            times = measure.in_turns([*own, *ready.values()], sustained)
        except _PeerError as error:  # out of memory, say, now that every peer's copy of the weights exists
            name, reason = error.args
            failed[name] = reason
            del ready[name]
        else:
            return times[: len(own)], dict(zip(ready, times[len(own) :], strict=True)) | failed


def _call_peer(name: str, call: _Call) -> Any:
    try:
        return call()
    except Exception as error:
        raise _PeerError(name, _reason(error)) from None


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
