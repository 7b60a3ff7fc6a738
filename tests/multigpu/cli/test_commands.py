"""The command line on several ranks: forked, and under torchrun through the scripts in launch/."""

import functools
import os
import shutil
import signal
import sys
import time
from dataclasses import replace

import pytest
import torch
import typer

from ep_moe._utils.torch_compat import timeout_of
from ep_moe.cli import job as _job
from ep_moe.cli.errors import CommandError
from ep_moe.cli.options import Device
from ep_moe.engine import build
from ep_moe.engine.rebalance import Rebalancer
from ep_moe.engine.runner import Runner
from tests.cli.commands import (
    CHAT_TEMPLATE,
    ROOT,
    TORCHRUN,
    ep_moe_call,
    finish,
    json_lines,
    on_one_node,
    on_ranks,
    start,
    stock_answers,
)
from tests.cli.generate.test_output import one_long_prompt_first, signal_at_step
from tests.marks import slow_on_cpu
from tests.processes import as_one, free_port, restartable_launcher, run_processes
from tests.tiny_models import save_tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), chat_template=CHAT_TEMPLATE)


def on_two_nodes(first, second):
    """Two launchers on the loopback address, each with one rank and its own arguments."""
    shared = {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    # On the CPU, because each launcher would take the first GPU for its own.
    nodes = [
        start([ROOT / "launch/multi_node.sh", 1, *arguments, "--device", "cpu"], NODE_RANK=str(rank), **shared)
        for rank, arguments in enumerate([first, second])
    ]
    try:
        return [finish(node) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


def on_two_ranks(first, second):
    return run_processes([ep_moe_call(*first), ep_moe_call(*second)])


def test_answers_come_once_in_order_and_equal_stock_transformers(checkpoint):
    prompts = [f"{number} " + "word " * (number % 5) for number in range(7)]
    prompts[1] = "$$x$$ costs $5 on ${local_rank}"  # torchrun would substitute these
    result = on_one_node(2, "generate", checkpoint, *prompts, "--max-new-tokens", 12, "--json")
    assert result.returncode == 0, result.stderr
    answers = json_lines(result.stdout)
    assert [answer["prompt"] for answer in answers] == prompts
    assert [answer["token_ids"] for answer in answers] == stock_answers(checkpoint, prompts, 12)
    assert len({len(answer["token_ids"]) for answer in answers}) > 1


def test_a_family_that_the_engine_lacks_runs_through_transformers(tmp_path):
    # A full batch, then one prompt: the second rank ends with nothing to do but serve its experts.
    checkpoint, prompts = save_tiny_checkpoint(tmp_path, "mixtral"), ["a", "bc", "def"]
    result = on_ranks(2, "generate", checkpoint, *prompts, "--max-new-tokens", 5, "--max-batch-size", 1, "--json")
    assert result.stderr.count("running through transformers") == 1
    answers = [answer["token_ids"] for answer in json_lines(result.stdout)]
    assert answers == stock_answers(checkpoint, prompts, 5)
    assert len(answers[-1]) > 1


def test_a_full_disk_stops_every_rank_with_one_message(checkpoint):
    options = ["--max-new-tokens", 2, "--max-batch-size", 1, "--output", "/dev/full"]
    first, second = run_processes([ep_moe_call("generate", checkpoint, *"abcdef", *options)] * 2)
    assert first.returncode == second.returncode == 1
    assert first.stderr.splitlines()[-1].startswith("error: cannot write the answer to prompt 1")
    assert "Traceback" not in first.stderr + second.stderr


def _interrupt_rank_1():
    launch, steps = Runner.launch, []

    def launch_and_count(*args, **options):
        steps.append(None)
        if len(steps) == 12 and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGINT)
        return launch(*args, **options)

    Runner.launch = launch_and_count


def test_ctrl_c_stops_every_rank_and_keeps_the_answers_written(checkpoint, tmp_path):
    prompts, options = [str(number) for number in range(40)], ["--max-new-tokens", 3, "--max-batch-size", 1]
    call = ep_moe_call(
        "generate", checkpoint, *prompts, *options, "--output", tmp_path / "out", prepare=_interrupt_rank_1
    )
    first, second = run_processes([call] * 2)
    assert first.returncode == second.returncode == 130
    answers = json_lines((tmp_path / "out").read_text())
    assert 2 <= len(answers) < 30
    assert [answer["token_ids"] for answer in answers] == stock_answers(checkpoint, prompts[: len(answers)], 3)
    assert f"{len(answers)} of 40 answers written" in first.stderr
    assert "Traceback" not in first.stderr + second.stderr


@pytest.mark.parametrize(
    ("number", "family"),
    [
        (signal.SIGTERM, "granitemoe"),
        (signal.SIGINT, "mixtral"),
        pytest.param(signal.SIGKILL, "granitemoe", marks=pytest.mark.slow_on_cpu),
    ],
)
def test_a_signal_to_one_rank_loses_no_answer(tmp_path, number, family):
    model = save_tiny_checkpoint(tmp_path / "model", family)
    command = ["generate", model, "--file", one_long_prompt_first(tmp_path, 8), "--output", tmp_path / "out"]
    prepare = functools.partial(signal_at_step, 8, number, 1)
    first, second = run_processes([ep_moe_call(*command, prepare=prepare)] * 2)
    assert first.returncode == second.returncode == 128 + number or number == signal.SIGKILL
    assert "Traceback" not in second.stderr
    again = on_ranks(2, *command)
    assert again.returncode == 0, again.stderr
    assert "8 of 9 answers are finished" in again.stderr
    first, *others = json_lines((tmp_path / "out").read_text())
    assert len(first["token_ids"]) == first["max_tokens"]
    assert [answer["token_ids"] for answer in others] == stock_answers(model, list(map(str, range(8))), 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (["--temperature", 1], "--temperature is 0.0 on rank 0 but 1.0 on rank 1"),
        (["another prompt"], "the checksum of the prompts is"),
        ("model.safetensors", "on rank 1 differs from"),
        ("chat_template.jinja", "the checksum of the tokenizer"),
    ],
)
def test_a_rank_that_was_started_differently_is_refused(checkpoint, tmp_path, change, cause):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    if isinstance(change, str):
        content = (model / change).read_bytes()
        (model / change).write_bytes(content[:-4] + bytes(4) if change == "model.safetensors" else b"a" + content)
    more = change if isinstance(change, list) else []
    first, second = on_two_ranks(["generate", checkpoint, "a", "b"], ["generate", model, "a", "b", *more])
    assert (first.returncode, second.returncode, first.stdout) == (1, 1, "")
    assert cause in first.stderr.splitlines()[-1]


def _expect_a_timeout_of(seconds):
    launch = Runner.launch

    def checked(*args, **options):
        assert timeout_of(torch.distributed.group.WORLD) == seconds
        return launch(*args, **options)

    Runner.launch = checked


def test_the_timeout_reaches_the_group(checkpoint):
    prepare = functools.partial(_expect_a_timeout_of, 7200)
    result = on_ranks(2, "generate", checkpoint, "a", "--max-new-tokens", 1, "--timeout", 7200, prepare=prepare)
    assert result.returncode == 0, result.stderr


def test_doctor_checks_an_all_to_all():
    result = on_ranks(2, "doctor")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("rank 0 ") == result.stdout.count("rank 1 ") == 1
    assert result.stdout.splitlines()[-2].split()[:2] == ["all-to-all", "ok"]
    transport = "peer memory: " if torch.cuda.is_available() else "all-to-all: peer memory needs NVIDIA GPUs"
    assert f"ok, by {transport}" in result.stdout.splitlines()[-1]
    assert "world size 2" in result.stdout


@pytest.mark.parametrize("launch", [on_two_ranks, slow_on_cpu(on_two_nodes)])
def test_a_model_missing_on_one_node_ends_both_with_one_message(checkpoint, tmp_path, launch):
    first, second = launch(["generate", checkpoint, "hi"], ["generate", tmp_path / "absent", "hi"])
    assert first.returncode == second.returncode == 1
    (message,) = [line for line in (first.stderr + second.stderr).splitlines() if line.startswith("error: ")]
    assert "absent' is not a folder" in message
    assert message.endswith("(on rank 1)")


def _fail_long_before_rank_0_comes(gone):
    _job._PATIENCE = 0.1
    try:
        with _job.start_job(Device.cpu) as job, job.together():
            if job.rank == 1:
                raise CommandError("no such model")
            while not gone.exists():
                time.sleep(0.05)
    except typer.Exit as end:
        gone.touch()
        sys.exit(end.exit_code)


def _end_a_block():
    with _job.start_job(Device.cpu) as job, job.together():
        pass


@pytest.mark.parametrize("restarted", [False, True])
def test_a_rank_that_comes_long_after_a_failure_also_names_it(tmp_path, restarted):
    launch = restartable_launcher() if restarted else run_processes
    if restarted:
        assert as_one(launch([_end_a_block] * 2)).returncode == 0
    for result in launch([functools.partial(_fail_long_before_rank_0_comes, tmp_path / "gone")] * 2):
        assert result.returncode == 1
        assert "error: no such model (on rank 1)" in result.stderr.splitlines()


def _crash(*args, **kwargs):
    raise RuntimeError("rank 1 broke")


def _break_a_step():
    if os.environ["RANK"] == "1":
        Rebalancer.before_step = _crash


def _break_the_trial_step():
    """Loading sizes a GPU's cache by trial steps, in which the other rank waits for this one's tokens."""
    _job._PATIENCE = 2
    if not torch.cuda.is_available():
        build.cache_budget = lambda model, limits, *_: build._run_full_steps(model, replace(limits, max_step_tokens=8))
    if os.environ["RANK"] == "1":
        Runner.launch = _crash


every_crash = pytest.mark.parametrize("prepare", [_break_a_step, _break_the_trial_step])


@every_crash
def test_a_rank_that_crashes_exits_without_waiting_for_the_others(checkpoint, prepare):
    first, second = run_processes([ep_moe_call("generate", checkpoint, "a", "b", prepare=prepare)] * 2)
    assert first.returncode != 0
    assert second.returncode == 1
    assert "RuntimeError: rank 1 broke" in second.stderr


@pytest.mark.slow_on_cpu
@every_crash
def test_a_crash_on_one_rank_ends_the_job(checkpoint, prepare):
    code = f"from {__name__} import {prepare.__name__} as prepare; from ep_moe.cli.main import main; prepare(); main()"
    rank = [sys.executable, "-c", code, "generate", checkpoint, "a", "b"]
    result = finish(start([sys.executable, *TORCHRUN, "--nproc-per-node", 2, "--no-python", *rank]))
    assert result.returncode == 1
    assert "RuntimeError: rank 1 broke" in result.stderr


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_granite_on_two_ranks_equals_stock_transformers():
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompts = ["What is the capital of France?", "Why is the sky blue?", "Write a haiku about rain."]
    options = ["--dtype", "float32", "--max-new-tokens", 40, "--json"]
    result = on_one_node(2, "generate", model, *prompts, *options, timeout=1200)
    assert result.returncode == 0, result.stderr
    answers = json_lines(result.stdout)
    assert "Paris" in answers[0]["text"]
    assert [answer["token_ids"] for answer in answers] == stock_answers(model, prompts, 40)
