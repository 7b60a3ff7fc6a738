"""Times, memory and the card's own limits."""

import gc
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib import metadata
from statistics import fmean, median
from typing import Any, TypeVar

import torch
from torch import Tensor
from triton.testing import do_bench

_T = TypeVar("_T")

_BF16_TOLERANCE = 1.5e-2  # rounding alone gives a third of it
_FP8_TOLERANCE = 4e-2  # rounding to E4M3 gives 2.7e-2


class WrongResultError(RuntimeError):
    pass


def microseconds(call: Callable[[], Any], milliseconds: int = 200) -> float:
    """The median by CUDA events over about this many `milliseconds` of calls, with L2 flushed before each."""
    return 1000 * do_bench(call, warmup=milliseconds // 4, rep=milliseconds, return_mode="median")


def sustained_microseconds(call: Callable[[], Any]) -> float:
    """The mean over one second, for calls that reach the power limit: an H100's clock then swings with that period."""
    flushed, spans = torch.empty(2**28, dtype=torch.uint8, device="cuda"), []
    call()  # loads its kernels
    torch.cuda.synchronize()
    deadline = time.perf_counter() + 1
    while time.perf_counter() < deadline:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flushed.zero_()
        start.record()
        call()
        end.record()
        spans.append((start, end))
        if len(spans) > 2:
            spans[-3][1].synchronize()  # or the host would queue far more than a second of calls
    torch.cuda.synchronize()
    return 1000 * fmean(start.elapsed_time(end) for start, end in spans)


def wall_milliseconds(step: Callable[[], Any]) -> float:
    """The median by the host's clock, over two seconds and at least three steps, each begun on an idle GPU."""
    times: list[float] = []
    torch.cuda.synchronize()
    while len(times) < 3 or sum(times) < 2:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * median(times)


def in_turns(calls: Sequence[Callable[[], Any]], sustained: bool = False) -> list[float]:
    """Each call's mean time over a round in order and one in reverse, because the card slows as it heats."""
    clock = sustained_microseconds if sustained else microseconds
    times = [clock(call) for call in (calls[-1], *calls, *reversed(calls))][1:]
    return [(times[index] + times[~index]) / 2 for index in range(len(calls))]


def graphed(call: Callable[[], _T]) -> Callable[[], _T]:
    call()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()

    def replay(keeps_inputs_alive: Callable[[], _T]) -> _T:
        graph.replay()
        return result

    return partial(replay, call)


def saved_mib(forward: Callable[[], Tensor]) -> float:
    """What stays allocated after `forward`, beside its output."""
    before = torch.cuda.memory_allocated()
    out = forward()
    return (torch.cuda.memory_allocated() - before - out.nbytes) / 2**20


def peak_gib(call: Callable[[], Any]) -> float:
    """The most that is allocated during `call`, with all that was there before, and what CUDA graphs keep."""
    torch.cuda.reset_peak_memory_stats()
    call()
    of_graphs = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
    kept = sum(segment["total_size"] - segment["allocated_size"] for segment in of_graphs)
    return (torch.cuda.max_memory_allocated() + kept) / 2**30


def free_gib() -> float:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] / 2**30


def read_bytes_per_us() -> float:
    data = torch.rand(2**29, device="cuda")
    return data.nbytes / microseconds(data.sum)


def flops_per_us() -> float:
    """Of a large GEMM in bf16, at the power limit."""
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 2 * 8192**3 / sustained_microseconds(lambda: left @ right)


def copy_bytes_per_us() -> float:
    """Bytes read plus bytes written."""
    source, target = torch.rand(2, 2**28, device="cuda")
    return 2 * source.nbytes / microseconds(lambda: target.copy_(source))


def checked_error(who: str, results: Sequence[Tensor], expected: Sequence[Tensor], *, fp8: bool = False) -> float:
    """The largest error relative to the expected norm. Raises if rounding cannot explain it."""
    errors = [((got - want).norm() / want.norm()).item() for got, want in zip(results, expected, strict=True)]
    limit = _FP8_TOLERANCE if fp8 else _BF16_TOLERANCE
    if not all(error <= limit for error in errors):
        raise WrongResultError(f"{who} has relative errors {errors}, expected at most {limit}")
    return max(errors)


def checked(who: str, call: Callable[[], Tensor], expected: Sequence[Tensor]) -> Callable[[], Tensor]:
    checked_error(who, [call()], expected)
    return call


def machine() -> dict[str, str]:
    versions = {package: metadata.version(package) for package in ("torch", "triton", "transformers")}
    return {"gpu": torch.cuda.get_device_name(), **versions}
