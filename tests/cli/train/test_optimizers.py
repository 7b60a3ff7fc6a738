"""The optimizers, offload and the schedules of `ep-moe train`."""

import shutil
import signal

import pytest
import torch

from ep_moe.cli.train.inputs import _dtype_of
from ep_moe.cli.train.options import Options
from tests.cli.train.test_command import data, model, series, stock, train  # noqa: F401
from tests.cli.train.test_runs import refused, run, signal_in  # noqa: F401
from tests.training.models import FIXTURES, assert_equal, weights_of

# ruff: noqa: F811 (fixtures)


def test_muon_on_bf16_weights_resumes_with_offload_as_if_unbroken(train, refused, model, data, run, monkeypatch):
    common = [model, data, "--steps", 6, "--warmup", 0.34, "--decay", "wsd", "--decay-fraction", 0.34]
    common += ["--dtype", "bfloat16", "--eval-fraction", 0]
    chosen = ["--optimizer", "muon", "--no-master-weights"]
    train(*common, *chosen, "--output", whole := run.with_name("whole"))
    assert list(series(whole, "lr").values()) == pytest.approx([3e-3 * part for part in (0.5, 1, 1, 1, 0.55, 0.1)])
    assert series(whole, "loss")[6] < series(whole, "loss")[1]

    signal_in(monkeypatch, "step", 3, signal.SIGTERM)
    train(*common, *chosen, fails=True)
    refused("has optimizer muon, not adamw", *common, "--no-master-weights")
    refused("has master_weights False, not True", *common, "--optimizer", "muon")
    assert "resuming after step 3" in train(*common, *chosen, "--offload")
    assert_equal(*(weights_of(stock(folder / "model")) for folder in (run, whole)))


def test_without_master_weights_the_default_is_bf16_on_any_device():
    options = Options("model", [], master_weights=False)
    assert _dtype_of(options, torch.device("cpu")) == "bfloat16"
    assert _dtype_of(Options("model", []), torch.device("cpu")) == "float32"


def test_a_run_from_before_the_choice_has_adamw(refused, data, run):
    shutil.copytree(FIXTURES / "runs-v3/fsdp", run)
    refused("has optimizer adamw, not muon", FIXTURES / "runs-v1/base", data, "--steps", 4, "--optimizer", "muon")


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("needs --backend fsdp", ["--offload", "--backend", "deepspeed"]),
        ("needs --backend fsdp", ["--optimizer", "muon", "--backend", "deepspeed"]),
        ("needs --decay wsd", ["--decay-fraction", 0.5]),
        ("LoRA keeps no", ["--no-master-weights", "--lora-rank", 2]),
        ("needs --dtype bfloat16", ["--no-master-weights", "--dtype", "float32"]),
    ],
)
def test_options_that_would_have_no_effect_are_refused(train, model, data, message, options):
    assert message in train(model, data, *options, fails=True)
