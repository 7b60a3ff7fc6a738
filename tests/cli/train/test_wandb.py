"""Weights & Biases, as a mock or in its offline mode."""

import importlib.machinery
import signal
import sys
from unittest import mock

import pytest

from tests.cli.commands import json_lines, on_ranks
from tests.cli.train.test_command import SMALL, data, model, train  # noqa: F401
from tests.cli.train.test_runs import run, signal_in  # noqa: F401

# ruff: noqa: F811 (fixtures)


@pytest.fixture
def wandb(monkeypatch):
    module = mock.Mock(__spec__=importlib.machinery.ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def test_every_start_logs_to_one_run_and_only_when_asked(train, model, data, run, wandb, monkeypatch):
    command = [model, data, "--wandb-project", "tuning"]
    signal_in(monkeypatch, "step", 1, signal.SIGTERM)
    train(*command, "--steps", 2, fails=True)
    train(*command, "--steps", 2)
    logged = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    assert logged == json_lines((run / "metrics.jsonl").read_text())
    train(*command, "--dry-run")
    monkeypatch.setenv("WANDB_PROJECT", "other")
    train(model, data, "--steps", 3)
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert first == second
    assert (first["project"], first["config"]["lr"]) == ("tuning", 3e-3)
    assert wandb.init.return_value.finish.call_count == 2


def test_its_failures_are_named_and_lose_no_step(train, model, data, run, wandb, monkeypatch):
    command = [model, data, "--steps", 2, "--wandb-project", "tuning"]
    wandb.init.side_effect = [RuntimeError("no API key"), mock.DEFAULT]
    assert "cannot start Weights & Biases: no API key" in train(*command, fails=True)
    wandb.init.return_value.log.side_effect = [None, RuntimeError("gone")]
    assert "cannot log to Weights & Biases: gone" in train(*command, fails=True)
    assert (run / "checkpoint/checkpoint.json").exists()
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "its `wandb` extra" in train(*command, fails=True)


@pytest.mark.slow
def test_the_real_client_offline(model, data, run, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    result = on_ranks(2, "train", model, data, *SMALL, "--steps", 2, "--output", run, "--wandb-project", "tuning")
    assert result.returncode == 0, result.stderr
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    for line in json_lines((run / "metrics.jsonl").read_text()):
        assert repr(line.get("loss") or line["eval_loss"]).encode() in log.read_bytes()
