"""Times candidate tiles for each GEMM of the benchmark cases, to fill ep_moe/kernels/gemm/tiles.py.

    python -m benchmarks.sweep_tiles CANDIDATES.json [RESULTS.json]

The file maps "WORKLOAD GEMM" to a list of `Tiles` fields, as in {"forward-32 down": [{"m": 16, ...}]}. Those
without "m" are `HopperTiles`.
Candidates first compile in parallel, which needs no GPU and prints their registers, spills and shared memory.
"""

import json
import math
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from benchmarks.compile_only import H100_SHARED_BYTES, Resources, compile_only, resources
from ep_moe.bench import measure
from ep_moe.bench.cases import SHAPES, WORKLOADS, Shape, Workload, random_routing
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.gemm import mainloop, weight_grad
from ep_moe.kernels.gemm.activation import linear_activation
from ep_moe.kernels.gemm.activation_grad import linear_activation_grad
from ep_moe.kernels.gemm.linear import linear
from ep_moe.kernels.gemm.mainloop import GroupedGemm
from ep_moe.kernels.gemm.tiles import HopperTiles, Tiles
from ep_moe.kernels.routing.sort import sort_pairs


def gemms(shape: Shape, workload: Workload, device: torch.device) -> dict[str, Callable[[], Tensor]]:
    def operand(*size: int) -> Tensor:
        tensor = torch.empty(size, device=device, dtype=torch.bfloat16)
        return tensor.normal_(std=size[-1] ** -0.5 if len(size) == 3 else 1) if tensor.is_cuda else tensor

    hidden, width, experts, top_k = shape
    ids, weights = random_routing(shape, workload.tokens, device)
    offsets, _, pairs = sort_pairs(ids, experts)
    gate_up, down = operand(experts, 2 * width, hidden), operand(experts, hidden, width)
    x, activations, pre = operand(workload.tokens, hidden), operand(len(pairs), width), operand(len(pairs), 2 * width)
    silu, saved = Activation("silu"), torch.empty_like(pre) if workload.training else None

    def gradient(d_result: Tensor, rows: GroupedGemm) -> Tensor:
        out = weight_grad.empty_weight_grad(rows.weight)
        weight_grad.weight_grad_into(out, d_result, rows)
        return out

    def reading_tokens(rows: GroupedGemm, suffix: str) -> dict[str, Callable[[], Tensor]]:
        back = rows._replace(weight=down.mT)
        return {
            f"up{suffix}": lambda: linear_activation(rows, None, silu, saved),
            f"d_pre{suffix}": lambda: linear_activation_grad(back, pre, silu, weights, pairs)[0],
            f"d_down{suffix}": lambda: gradient(activations, back),
            f"d_gate_up{suffix}": lambda: gradient(pre, rows),
        }

    return {
        **reading_tokens(GroupedGemm(x, gate_up, offsets, pairs, top_k), ""),
        **reading_tokens(GroupedGemm(operand(len(pairs), hidden), gate_up, offsets), "_sorted"),
        "down": lambda: linear(GroupedGemm(activations, down, offsets)),
        "d_x": lambda: linear(GroupedGemm(pre, gate_up.mT, offsets)),
    }


@contextmanager
def using(fields: dict) -> Iterator[None]:
    def choose(*_: object, **__: object) -> Tiles | HopperTiles:
        return Tiles(**fields) if "m" in fields else HopperTiles(**fields)

    with mock.patch.object(mainloop, "choose_tiles", choose), mock.patch.object(weight_grad, "choose_tiles", choose):
        yield


def compile_candidate(key: str, fields: dict) -> Resources:
    torch.set_num_threads(1)
    workload, gemm = key.split()
    for shape in SHAPES.values():
        call = gemms(shape, WORKLOADS[workload], torch.device("cpu"))[gemm]
        with compile_only() as compiled, using(fields):
            call()
    return resources(compiled[0])


def time_candidates(key: str, candidates: list[dict]) -> list[list[float]]:
    """Microseconds [candidate, shape]. Each result is checked against that of the tiles in use today."""
    workload, gemm = key.split()
    times: list[list[float]] = [[] for _ in candidates]
    for shape in SHAPES.values():
        call = gemms(shape, WORKLOADS[workload], torch.device("cuda"))[gemm]
        expected = call()
        for row, fields in zip(times, candidates, strict=True):
            with using(fields):
                try:
                    measure.checked_error(f"{key} with {fields}", [call()], [expected])
                except measure.WrongResultError as error:
                    print(error)
                    row.append(math.inf)
                else:
                    timed = measure.graphed(call) if WORKLOADS[workload].decoding else call
                    row.append(round(measure.microseconds(timed, milliseconds=15), 1))
    return times


def main(candidates_path: str, results_path: str = os.devnull) -> None:
    with ProcessPoolExecutor(len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")) as pool:
        jobs = {
            key: [(fields, pool.submit(compile_candidate, key, fields)) for fields in candidates]
            for key, candidates in json.loads(Path(candidates_path).read_text()).items()
        }
    results = {}
    for key, compiled in jobs.items():
        usable = []
        for fields, job in compiled:
            if not job.exception() and job.result().shared_bytes <= H100_SHARED_BYTES:
                usable.append(fields)
            if fields not in usable or not torch.cuda.is_available():
                print(key, fields, job.exception() or job.result())
        if torch.cuda.is_available():
            results[key] = list(zip(usable, time_candidates(key, usable), strict=True))
            print(key, min(results[key], key=lambda entry: sum(entry[1])), flush=True)
            Path(results_path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
