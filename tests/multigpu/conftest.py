"""`run_ranks(world, function, *args)` calls `function(device, *args)` on each rank and returns the results.

The ranks use NCCL if there is a GPU (sharing cards if there are too few) and gloo otherwise. They stay up between
the tests of a file. When one raises or hangs, the test fails and all of them are replaced.

`run_with_peers` does the same on ranks that have peer memory. Without a GPU, tests/multigpu/host_peers.py gives it.
"""

import multiprocessing
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch

from ep_moe.parallel import init_distributed
from tests.multigpu import host_peers
from tests.processes import CONTEXT, TIMEOUT, become_rank, free_port


def serve(rank, world, port, pipe):
    become_rank(rank, world, port)
    device = init_distributed(timeout=TIMEOUT)
    while True:
        function, args = pipe.recv()
        try:
            pipe.send((True, function(device, *args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class _Ranks:
    def __init__(self, world, context, serve):
        port = free_port()
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=serve, args=(rank, world, port, theirs)))
            self.processes[-1].start()
            theirs.close()

    def run(self, function, args, timeout):
        for pipe in self.pipes:
            pipe.send((function, args))
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                pytest.fail(f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang after {timeout} s")
            for pipe in ready:
                passed, results[pipe] = pipe.recv()
                if not passed:
                    pytest.fail(f"rank {self.pipes.index(pipe)} failed:\n{results[pipe]}", pytrace=False)
        return [results[pipe] for pipe in self.pipes]

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()


# Each group that a test leaves behind keeps a thread polling, or GPU memory, which soon costs more than new ranks.
@pytest.fixture(scope="module")
def run_ranks():
    yield from _running(CONTEXT, serve)


@pytest.fixture(scope="module")
def run_with_peers(run_ranks):
    if torch.cuda.is_available():
        yield run_ranks
    else:  # forked ranks have kernels for the compiler
        yield from _running(multiprocessing.get_context("spawn"), host_peers.serve)


def _running(context, serve):
    running = {}

    def run(world, function, *args, timeout=TIMEOUT):
        if world not in running:
            running[world] = _Ranks(world, context, serve)
        try:
            return running[world].run(function, args, timeout)
        except BaseException:
            running.pop(world).stop()
            raise

    yield run
    for ranks in running.values():
        ranks.stop()
