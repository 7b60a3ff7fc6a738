"""The timeout reaches every group, spares a rank that is slow inside `together`, and ends a job with a dead one."""

import os
import signal
import socket
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import typer

from ep_moe.cli.job import start_job
from ep_moe.integrations.deepspeed import initialize
from ep_moe.parallel import init_distributed
from ep_moe.parallel.collectives import all_gather_object, fail_together
from ep_moe.parallel.meshes import build_meshes
from tests.cli.commands import ep_moe_call
from tests.marks import slow_on_cpu
from tests.processes import as_one, run_processes
from tests.training.models import build

SHORT = 2  # seconds


def _timeouts_of_all_groups(device):
    all_gather_object(None, dist.group.WORLD)  # no rank leaves while another still connects
    groups = dist.distributed_c10d._world.pg_map
    assert len(groups) > 2
    return {group._get_backend(device).options._timeout.total_seconds() for group in groups}


def _make_meshes():
    device = init_distributed(timeout=7200)
    build_meshes(device.type, 2, None)
    assert _timeouts_of_all_groups(device) == {7200}


def _make_deepspeeds_groups():
    device, model = init_distributed(timeout=7200), build("ours")
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1}}
    initialize(model, ep_size=2, config=config, optimizer=torch.optim.AdamW(model.parameters()))
    assert _timeouts_of_all_groups(device) == {7200}


def _assert_pass(calls):
    result = as_one(run_processes(calls))
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_reaches_the_groups_of_a_mesh():
    _assert_pass([_make_meshes] * 4)


def test_it_reaches_deepspeeds_groups():
    pytest.importorskip("deepspeed")
    _assert_pass([_make_deepspeeds_groups] * 2)


def _shorten():
    """After the start, which may take longer than that on a busy machine."""
    all_gather_object(None, dist.group.WORLD)
    dist.group.WORLD.set_timeout(timedelta(seconds=SHORT))


def _wait_in_a_subgroup(done):
    init_distributed("cpu")
    _shorten()
    group = build_meshes("cpu", 2, None).experts.get_group("ep")
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=f"Timed out waiting {SHORT}000ms"):
            dist.all_reduce(torch.ones(1), group=group)
        done.touch()
    while not done.exists():
        time.sleep(0.05)


def test_a_collective_in_a_subgroup_gives_up_at_it(tmp_path):
    _assert_pass([partial(_wait_in_a_subgroup, tmp_path / "done")] * 4)


def _be_slow_in_each_kind_of_block():
    with start_job(None) as job:
        _shorten()
        world = dist.group.WORLD
        for slow, outer, inner in [(0, nullcontext(), fail_together(world)), (1, job.together(), nullcontext())]:
            with outer, inner:
                time.sleep(2 * SHORT * (job.rank == slow))
        with job.together(), pytest.raises(OSError, match="the disk is full"), fail_together(world):
            if job.rank == 0:
                raise OSError("the disk is full")
            time.sleep(2 * SHORT)
        print(job.gather(job.rank))


def test_a_slow_block_outlasts_it():
    assert _assert_pass([_be_slow_in_each_kind_of_block] * 2) == "[0, 1]\n" * 2


def _lose_rank_1(in_job, how):
    with start_job(None) as job:
        _shorten()
        with pytest.raises(typer.Exit if in_job else TimeoutError) as caught:
            if job.rank == 1 and how == "never enters":
                time.sleep(600)
            with job.together() if in_job else fail_together(dist.group.WORLD):
                if job.rank == 1:
                    time.sleep(SHORT / 2)
                    os.kill(os.getpid(), signal.SIGSTOP)  # its sockets stay open, as when its machine fails
        print(caught.value, flush=True)
        os._exit(3)


@pytest.mark.parametrize(("in_job", "how"), [slow_on_cpu(False, "freezes"), (True, "freezes"), (False, "never enters")])
def test_a_silent_rank_is_named(monkeypatch, in_job, how):
    monkeypatch.setattr("tests.processes._GRACE", 0)
    first, _ = run_processes([partial(_lose_rank_1, in_job, how)] * 2)
    assert first.returncode == 3, first.stderr
    assert f"rank 1 has died or hangs: it was silent for {SHORT} seconds" in (first.stderr if in_job else first.stdout)


def _run_many_blocks(device):
    def keys():
        with fail_together(dist.group.WORLD):
            pass
        all_gather_object(None, dist.group.WORLD)
        count = dist.group.WORLD.get_group_store().num_keys()
        all_gather_object(None, dist.group.WORLD)
        return count

    before = keys()
    for _ in range(50):
        with fail_together(dist.group.WORLD):
            pass
    return keys() - before


def test_blocks_do_not_fill_the_store(run_ranks):
    assert run_ranks(2, _run_many_blocks) == [0, 0]


@pytest.mark.parametrize("command", [["doctor"], pytest.param(["bench", "dispatch"], marks=pytest.mark.gpu)], ids=str)
def test_commands_take_it(command):
    waited, _ = run_processes([ep_moe_call(*command, "--timeout", 1), list])
    assert waited.returncode == 1
    assert "error: not all ranks started within 1 seconds" in waited.stderr


def _leave_right_after_a_block():
    init_distributed("cpu")
    all_gather_object = dist.all_gather_object

    def gather_then_let_rank_0_leave(*args):
        all_gather_object(*args)
        while dist.get_rank() == 1 and not _store_is_gone():
            time.sleep(0.05)

    dist.all_gather_object = gather_then_let_rank_0_leave
    with fail_together(dist.group.WORLD):
        pass
    dist.destroy_process_group()


def _store_is_gone():
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) != 0


def test_the_rank_that_serves_the_store_may_exit_right_after_a_block():
    _assert_pass([_leave_right_after_a_block] * 2)
