"""Starts processes and ranks without paying for their imports again."""

import contextlib
import functools
import multiprocessing
import os
import runpy
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch

TIMEOUT = 150  # seconds, start-up and kernel compilation included
_GRACE = 10  # seconds that ranks get to end by themselves once another has failed

# Processes fork from one that has done the slow imports, and has not started CUDA.
CONTEXT = multiprocessing.get_context("forkserver")
multiprocessing.set_forkserver_preload(["tests.warm"])


def free_port():
    """Below the range of outgoing connections, one of which could take it before the ranks start."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 10_000 + secrets.randbelow(19_000)))
            return probe.getsockname()[1]


def become_rank(rank, world, port):
    names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": world, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    # accelerate names the GPU with its local rank's number, which ranks that share a card do not have.
    barrier = torch.distributed.barrier
    torch.distributed.barrier = lambda *args, device_ids=None, **kwargs: barrier(*args, **kwargs)


def run_processes(calls, *, as_ranks=True, kill_when=lambda: False, timeout=TIMEOUT):
    """Makes each call in a new process, and returns a `CompletedProcess` for each.

    A call is a module's function, or a `functools.partial` of one. The processes get this one's environment and,
    `as_ranks`, what torchrun would add to it. All of them get SIGKILL as soon as `kill_when()` is true.
    """
    port, deadline = free_port(), time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as folder:
        logs = [[Path(folder, f"{rank}.{stream}") for stream in ("out", "err")] for rank in range(len(calls))]
        processes = []
        try:
            for rank, (call, files) in enumerate(zip(calls, logs, strict=True)):
                for file in files:
                    file.touch()
                place = (rank, len(calls), port) if as_ranks else None
                process = CONTEXT.Process(target=_call, args=(call, place, dict(os.environ), files))
                process.start()
                processes.append(process)
            while (hung := any(process.is_alive() for process in processes)) and time.monotonic() < deadline:
                if kill_when():
                    hung = False
                    break
                if any(process.exitcode for process in processes):
                    deadline = min(deadline, time.monotonic() + _GRACE)
                time.sleep(0.02)
            failed = any(process.exitcode for process in processes)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
        results = [
            subprocess.CompletedProcess(call, process.exitcode, *(file.read_text() for file in files))
            for call, process, files in zip(calls, processes, logs, strict=True)
        ]
    if hung and not failed:
        pytest.fail(f"still running after {timeout} s:\n{as_one(results).stderr}")
    return results


def restartable_launcher():
    """A `run_processes` that, as torchrun does, keeps one store for every start of its ranks."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    return lambda calls: run_processes([functools.partial(_on_kept_store, store.port, call) for call in calls])


def _on_kept_store(port, call):
    os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    call()


def output_of(module):
    """What `python -m module` prints. In that process, Triton compiles the kernels and does not interpret them."""
    script = functools.partial(runpy.run_module, module, run_name="__main__")
    (result,) = run_processes([script], as_ranks=False, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


def as_one(results):
    """What torchrun would report: all output, here in rank order, and 1 if any rank failed."""
    stdout, stderr = "".join(each.stdout for each in results), "".join(each.stderr for each in results)
    return subprocess.CompletedProcess(results[0].args, int(any(each.returncode for each in results)), stdout, stderr)


def _call(call, place, environment, files):
    for file, stream in zip(files, (sys.stdout, sys.stderr), strict=True):
        with file.open("a") as log:
            os.dup2(log.fileno(), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    if place:
        become_rank(*place)
    torch.seed()  # new interpreters would not share a seed
    try:
        call()
    finally:
        if torch.cuda.is_initialized():
            time.sleep(1)  # as an interpreter's shutdown does, which a fork skips: NCCL may still be sending
