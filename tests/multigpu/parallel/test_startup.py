"""Ranks that start again on the store of an earlier start, as torchrun's restarts do."""

import functools
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist
import typer

from ep_moe.cli import job
from ep_moe.parallel import init_distributed
from tests.cli.commands import TORCHRUN, finish, start
from tests.processes import as_one, restartable_launcher


def _count_ranks(delay=0):
    time.sleep(delay)
    count = torch.ones((), device=init_distributed(timeout=60))
    dist.all_reduce(count)
    print(f"{count.item():.0f} ranks\n", end="", flush=True)  # in one write, since torchrun's ranks share the pipe
    dist.destroy_process_group()


def _assert_counted(results):
    result = as_one(results)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"{len(results)} ranks\n") == len(results)


@pytest.mark.parametrize("delays", [(1, 0), (0, 1), (0, 1, 0)], ids=str)
def test_restarted_ranks_meet_whichever_comes_last_and_however_many_they_are(delays):
    launch = restartable_launcher()
    _assert_counted(launch([_count_ranks] * 2))
    _assert_counted(launch([functools.partial(_count_ranks, delay) for delay in delays]))


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_starts_is_an_error_and_does_not_spoil_the_next_start(absent):
    launch = restartable_launcher()
    calls = [list if rank == absent else functools.partial(init_distributed, timeout=1) for rank in range(2)]
    waited = launch(calls)[1 - absent]
    assert waited.returncode == 1
    assert ("only 1 of 2 ranks" if absent else "rank 0 did not") in waited.stderr.splitlines()[-1]
    _assert_counted(launch([functools.partial(_count_ranks, 1), _count_ranks]))


def _launchers_store():
    return next(dist.rendezvous("env://"))[0]


def _mark_a_failure_as_nccl_does():
    _launchers_store().set("exception_dump", bytes(4))


def _count_ranks_on_a_clean_store():
    init_distributed(timeout=60)
    assert not _launchers_store().check(["exception_dump"])
    _count_ranks()


def test_restarted_ranks_do_not_inherit_nccls_mark_of_a_failure():
    launch = restartable_launcher()
    assert launch([_mark_a_failure_as_nccl_does])[0].returncode == 0
    _assert_counted(launch([_count_ranks_on_a_clean_store] * 2))


def _start_an_impatient_job():
    with pytest.raises(typer.Exit), job.start_job(None, timeout=1):
        pass


def test_a_command_names_a_rank_that_never_starts_without_a_traceback():
    waited = restartable_launcher()([_start_an_impatient_job, list])[0]
    assert waited.returncode == 0, waited.stderr
    assert "error: only 1 of 2 ranks started" in waited.stderr


def _crash_once():
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        dist.all_reduce(torch.ones((), device=init_distributed()))
        raise RuntimeError("the first attempt broke")
    _count_ranks(delay=int(os.environ["RANK"] == "0"))


@pytest.mark.slow_on_cpu
def test_torchrun_restarts_a_job_that_crashed():
    rank = [sys.executable, "-c", f"from {__name__} import _crash_once; _crash_once()"]
    result = finish(start([sys.executable, *TORCHRUN, "--max-restarts=1", "--nproc-per-node=2", "--no-python", *rank]))
    assert result.returncode == 0, result.stderr
    assert "the first attempt broke" in result.stderr
    assert result.stdout.count("2 ranks\n") == 2
