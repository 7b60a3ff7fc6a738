"""What a run of `ep-moe train` does with its folder: resuming, refusing, stopping, and opening older runs."""

import errno
import fcntl
import functools
import os
import shutil
import signal
import threading
import time

import pytest

from ep_moe._utils.files import locked_folder
from ep_moe.trainer import loop
from ep_moe.training.checkpoint import background
from ep_moe.training.checkpoint.dcp_files import StagedState
from tests.cli.commands import json_lines, on_ranks
from tests.cli.train.test_command import SENTENCES, SMALL, data, model, series, stock, train, write_sentences  # noqa: F401
from tests.faults import contents, signal_in_step
from tests.marks import slow_on_cpu
from tests.tiny_models import randomize
from tests.training.models import FIXTURES

# ruff: noqa: F811 (fixtures)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def refused(train, run):
    def check(message, *arguments):
        before = contents(run)
        assert message in train(*arguments, fails=True)
        assert contents(run) == before

    return check


@pytest.fixture
def hangups():
    """SIGHUP has its default action as the test starts, even if pytest runs under nohup."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def signal_in(monkeypatch, method, call, number):
    real, calls = getattr(loop.Trainer, method), iter(range(1, 99))

    def signalled(*arguments):
        if next(calls) == call:
            os.kill(os.getpid(), number)
        return real(*arguments)

    monkeypatch.setattr(loop.Trainer, method, signalled)


@pytest.mark.parametrize("lora", [[], ["--lora-rank", 2]])
def test_a_run_knows_its_model_data_and_settings_by_content(train, refused, model, data, tmp_path, monkeypatch, lora):
    own, options = shutil.copytree(model, tmp_path / "own"), ["--steps", 2, *lora]
    signal_in(monkeypatch, "step", 1, signal.SIGTERM)
    train(own, data, *options, fails=True)
    randomize(stock(own), seed=1).save_pretrained(own)
    refused("has another model", own, data, *options)
    refused("has dtype float32, not bfloat16", model, data, *options, "--dtype", "bfloat16")
    refused("has batch_size 4, not 8", model, data, *options, "--batch-size", 8)
    refused("has other data", model, write_sentences(tmp_path / "other.jsonl", SENTENCES[::-1]), *options)
    assert "resuming after step 1" in train(model, data.rename(tmp_path / "moved.jsonl"), *options)


@pytest.mark.parametrize("name", ["model/config.json", "checkpoint/notes", "adapters.safetensors", "metrics.jsonl"])
def test_the_users_files_are_not_overwritten(refused, model, data, run, name):
    (run / name).parent.mkdir(parents=True)
    (run / name).write_text("mine")
    refused(f"did not write '{run / name.partition('/')[0]}'", model, data)


def test_a_finished_run_is_left_as_it_is(train, refused, model, data, run):
    command = [model, data, "--steps", 1]
    run.mkdir()
    (run / "slurm.out").write_text("a log")
    train(*command)
    finished = contents(run)
    assert "this run has finished" in train(*command)
    assert contents(run) == finished

    (run / "model/config.json").write_text("{}")
    refused("config.json' has changed since", *command)
    shutil.rmtree(run / "model")
    train(*command)
    assert contents(run / "model") == {name[6:]: finished[name] for name in finished if name.startswith("model/")}

    (run / "checkpoint/checkpoint.json").unlink()
    refused("without its checkpoint", *command)
    shutil.rmtree(run / "checkpoint")
    refused("without its checkpoint", *command)


def test_a_state_without_its_json_file_and_a_later_model_are_kept(train, refused, model, data, run, monkeypatch):
    signal_in(monkeypatch, "step", 1, signal.SIGTERM)
    train(model, data, fails=True)
    shutil.copytree(model, run / "model")
    refused("did not write", model, data)
    shutil.rmtree(run / "model")
    (run / "checkpoint/checkpoint.json").unlink()
    refused("but no checkpoint.json", model, data)


def test_a_second_run_on_one_output_is_refused(refused, model, data, run):
    with locked_folder(run):
        refused("another job is using", model, data)


@pytest.mark.usefixtures("hangups")
@pytest.mark.parametrize(
    ("method", "call", "number"),
    [("step", 2, signal.SIGINT), ("evaluate", 2, signal.SIGTERM), ("step", 2, signal.SIGHUP)],
)
def test_a_signal_loses_no_step_and_no_evaluation(train, model, data, run, tmp_path, monkeypatch, method, call, number):
    command = [model, data, "--steps", 3, "--eval-every", 2]
    train(*command, "--output", tmp_path / "clean")
    signal_in(monkeypatch, method, call, number)
    train(*command, fails=True)
    assert not (run / "model").exists()
    assert "resuming after step 2" in train(*command)
    for name in ("loss", "eval_loss"):
        assert series(run, name) == pytest.approx(series(tmp_path / "clean", name), rel=1e-5)
    assert len(json_lines((run / "metrics.jsonl").read_text())) == 6


@pytest.mark.parametrize("room", [2**40, slow_on_cpu(0)])
def test_a_background_save_is_whole_when_a_step_fails(train, model, data, run, monkeypatch, room):
    def step(trainer, number, data, real=loop.Trainer.step):
        if number == 3:
            raise loop.NotFiniteError("the loss is not finite")
        return real(trainer, number, data)

    def slowly(state, real=StagedState.write):
        time.sleep(0.3)
        return real(state)

    command = [model, data, "--steps", 3, "--save-every", 1, "--keep-checkpoints", 3, "--background-save"]
    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "step", step)
        patch.setattr(StagedState, "write", slowly)
        patch.setattr(background, "available_bytes", lambda: room)
        assert ("so training waits for this checkpoint" in train(*command, fails=True)) == (room == 0)
    assert "resuming after step 2" in train(*command)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-1", "step-2", "step-3"]


@pytest.mark.parametrize(
    "stored", ["runs-v1/fsdp", "runs-v1/deepspeed", "runs-v2/fsdp", "runs-v2/deepspeed", "runs-v3/fsdp"]
)
def test_stored_runs_resume(refused, data, run, tmp_path, stored):
    """They were stopped after step 2, and their later losses are those of their own release."""
    stored, base = FIXTURES / stored, FIXTURES / "runs-v1/base"
    options = ["--steps", 4, "--backend", stored.name]
    if stored.name == "deepspeed":
        pytest.importorskip("deepspeed")
    shutil.copytree(stored, run)
    (keep := run / "checkpoint/step-2-best-keep").mkdir()
    refused("has other data", base, write_sentences(tmp_path / "other.jsonl", SENTENCES[::-1]), *options)
    command = ["train", base, data, *SMALL, *options, "--output", run]
    said = on_ranks(1, *command, prepare=functools.partial(signal_in_step, 3)).stdout
    assert "stopped after step 3" in said
    assert ("did not record its model" in said) == (stored.parent.name == "runs-v1")
    assert "resuming after step 3" in on_ranks(1, *command).stdout
    expected = json_lines((stored.parent / "uninterrupted.jsonl").read_text())
    for name in ("loss", "eval_loss"):
        assert series(run, name) == pytest.approx({e["step"]: e[name] for e in expected if name in e}, rel=1e-4)
    assert keep.exists()
    assert len([*(run / "checkpoint").iterdir()]) == 3


@pytest.mark.usefixtures("hangups")
def test_a_hangup_that_nohup_ignores_stays_ignored(train, model, data, monkeypatch):
    signal_in(monkeypatch, "step", 1, signal.SIGHUP)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert "the model is in" in train(model, data, "--steps", 2)


def test_a_failure_to_write_tensorboards_logs_saves_and_is_named(train, model, data, run, monkeypatch):
    pytest.importorskip("tensorboard")
    real = loop.Trainer.step

    def step(*arguments):
        for events in (run / "tensorboard").iterdir():
            events.unlink()
            events.symlink_to("/dev/full")
        return real(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "step", step)
        patch.setattr(threading, "excepthook", (tracebacks := []).append)
        assert "cannot write the logs" in train(model, data, "--steps", 2, fails=True)
    assert not tracebacks
    assert "resuming after step 1" in train(model, data, "--steps", 2)


def test_the_tokens_that_a_killed_run_left_are_removed(train, model, data, run):
    run.mkdir()
    for name in (".tokens-3", ".eval-tokens-12", ".tokens-mine"):
        (run / name).touch()
    train(model, data, "--steps", 1)
    assert [path.name for path in run.glob(".*")] == [".tokens-mine"]


def test_a_file_system_without_locks_is_named(train, model, data, monkeypatch):
    def flock(*unused):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert "a file system with flock" in train(model, data, fails=True)
