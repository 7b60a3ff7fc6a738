"""Going on from a finished run, or from an earlier checkpoint that a run kept."""

import errno
import json
import os
import shutil
import signal

import pytest

from ep_moe.trainer import kept, loop
from tests.cli.commands import on_ranks
from tests.cli.train.test_command import SMALL, data, model, series, stock, train  # noqa: F401
from tests.cli.train.test_faults import same, weights_in
from tests.cli.train.test_runs import refused, run, signal_in  # noqa: F401
from tests.faults import contents
from tests.training.models import FIXTURES

# ruff: noqa: F811 (fixtures)

FLAT = ["--warmup", 0, "--decay", "constant"]


def kept_steps(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


@pytest.mark.parametrize("lora", [[], pytest.param(["--lora-rank", 2], marks=pytest.mark.slow)])
def test_an_extended_run_equals_the_longer_one(train, refused, model, data, run, tmp_path, monkeypatch, lora):
    command = [model, data, *FLAT, *lora]
    train(*command, "--steps", 4, "--output", tmp_path / "long")
    train(*command, "--steps", 2)
    short = contents(run / "model")
    refused("has steps 2, not 1", *command, "--steps", 1)
    refused("has lr 0.003, not 0.1", *command, "--steps", 4, "--lr", 0.1)
    signal_in(monkeypatch, "step", 1, signal.SIGTERM)
    train(*command, "--steps", 4, fails=True)
    assert contents(run / "model") == short
    refused("has steps 4, not 5", *command, "--steps", 5)
    assert "extending the run past step 2" in train(*command, "--steps", 4)
    assert series(run, "loss") == series(tmp_path / "long", "loss")
    assert same(weights_in(run / "model"), weights_in(tmp_path / "long/model"))
    assert "this run has finished" in train(*command, "--steps", 4)


def test_more_epochs_take_the_longer_schedule_and_spare_an_edited_export(train, model, data, run, monkeypatch):
    command, real = [model, data, "--warmup", 0, "--decay", "linear", "--batch-size", 1], loop.Trainer.step

    def editing(*arguments):
        (run / "model/config.json").write_text("mine")
        return real(*arguments)

    train(*command, "--epochs", 0.08)
    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "step", editing)
        assert "has changed since this run wrote it" in train(*command, "--epochs", 0.16, fails=True)
    assert series(run, "lr") == pytest.approx({1: 3e-3, 2: 3e-4, 3: 1.2e-3, 4: 3e-4})
    assert (run / "model/config.json").read_text() == "mine"
    shutil.rmtree(run / "model")
    assert "the model is in" in train(*command, "--epochs", 0.16)


def test_a_kept_checkpoint_starts_another_folder(train, model, data, run, tmp_path):
    command = [model, data, "--steps", 4, "--save-every", 1, "--keep-checkpoints", 3]
    train(*command)
    assert kept_steps(run) == ["step-2", "step-3", "step-4"]
    assert contents(run / "checkpoints/step-4") == contents(run / "checkpoint")
    shutil.copytree(run / "checkpoints/step-2", tmp_path / "again/checkpoint")
    shutil.copy(run / "run.json", tmp_path / "again")
    assert "resuming after step 2" in train(*command, "--output", tmp_path / "again")
    assert same(weights_in(tmp_path / "again/model"), weights_in(run / "model"))


def test_the_users_checkpoints_are_not_taken_for_the_runs(train, model, data, run):
    (run / "checkpoints/step-1").mkdir(parents=True)
    assert f"did not write '{run / 'checkpoints'}'" in train(model, data, "--keep-checkpoints", 2, fails=True)
    assert kept_steps(run) == ["step-1"]


@pytest.mark.parametrize("links", [True, False])
def test_keeping_removes_only_the_oldest_steps(tmp_path, monkeypatch, links):
    def no_link(*unused):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not links:
        monkeypatch.setattr(os, "link", no_link)
    latest = shutil.copytree(FIXTURES / "checkpoint-v2", tmp_path / "checkpoint")
    for name in ("best", "step-8-mine", ".step-9.partial/state"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
    for step in (8, 9, 10, 10):
        kept.keep_checkpoint(latest, tmp_path / "checkpoints", step, 2)
    assert kept_steps(tmp_path) == ["best", "step-10", "step-8-mine", "step-9"]
    assert contents(tmp_path / "checkpoints/step-9") == contents(latest)
    assert (latest / "checkpoint.json").stat().st_nlink == (3 if links else 1)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp", "deepspeed"])
def test_on_two_ranks(model, data, tmp_path, backend):
    command = ["train", model, data, *SMALL, *FLAT, "--backend", backend, "--save-every", 1, "--keep-checkpoints", 2]
    for name, steps in (("long", 4), ("run", 2), ("run", 4)):
        result = on_ranks(2, *command, "--steps", steps, "--output", tmp_path / name)
        assert result.returncode == 0, result.stderr
    assert same(weights_in(tmp_path / "run/model"), weights_in(tmp_path / "long/model"))
    assert kept_steps(tmp_path / "run") == ["step-3", "step-4"]
    assert json.loads((tmp_path / "run/run.json").read_text())["exported_step"] == 4
