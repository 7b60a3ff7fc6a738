"""`ep-moe train` on packed experts."""

import signal

import pytest

from tests.cli.train.test_command import data, series, stock, train  # noqa: F401
from tests.cli.train.test_runs import run, signal_in  # noqa: F401
from tests.training.export.folders import settings, stored
from tests.training.models import assert_equal, assert_match, weights_of
from tests.training.quantized_checkpoints import save_mxfp4, save_plain, write

# ruff: noqa: F811 (fixtures)


def test_a_run_resumes_in_its_own_format_only(train, data, run, tmp_path, monkeypatch):
    command = [save_plain(tmp_path / "model"), data, "--steps", 2, "--lora-rank", 2]
    train(*command, "--quantize", "nf4", "--output", tmp_path / "whole")
    signal_in(monkeypatch, "step", 1, signal.SIGTERM)
    train(*command, "--quantize", "nf4", fails=True)
    assert "has experts nf4, not plain" in train(*command, fails=True)
    assert "has experts nf4, not fp8" in train(*command, "--quantize", "fp8", fails=True)
    assert "resuming after step 1" in train(*command, "--quantize", "nf4")
    assert_equal(stored(run / "model"), stored(tmp_path / "whole/model"))


@pytest.mark.slow
def test_a_quantised_checkpoint_trains_as_its_widened_copy(train, data, run, tmp_path):
    command = [save_mxfp4(tmp_path / "model"), data, "--steps", 2]
    train(*command, "--lora-rank", 2)
    train(*command, "--lora-rank", 2, "--dequantize", "--output", tmp_path / "wide")
    assert series(run, "loss") == pytest.approx(series(tmp_path / "wide", "loss"), rel=1e-5)
    assert_match(weights_of(stock(run / "model")), weights_of(stock(tmp_path / "wide/model")), 1e-4)
    assert "has experts plain, not mxfp4" in train(
        *command, "--lora-rank", 2, "--output", tmp_path / "wide", fails=True
    )
    train(*command, "--dequantize", "--output", tmp_path / "full")
    assert series(tmp_path / "full", "grad_norm")[1] > series(run, "grad_norm")[1]


def test_options_that_do_not_suit_the_checkpoint(train, data, run, tmp_path):
    model = save_mxfp4(tmp_path / "model")
    assert "add --lora-rank, or --dequantize" in train(model, data, fails=True)
    assert "it needs --lora-rank" in train(model, data, "--quantize", "nf4", fails=True)
    assert "already in MXFP4" in train(model, data, "--quantize", "nf4", "--lora-rank", 2, fails=True)
    assert "use --backend fsdp" in train(model, data, "--lora-rank", 2, "--backend", "deepspeed", fails=True)
    write(model, {}, settings(model) | {"quantization_config": {"quant_method": "awq"}})
    assert "quant_method is 'awq'" in train(model, data, "--lora-rank", 2, fails=True)
    assert not run.exists()
