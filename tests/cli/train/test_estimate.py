"""The estimate that `ep-moe train` shows in a dry run, and its warning for a job that will not fit."""

import re

import pytest

from ep_moe.cli.train import estimate
from ep_moe.cli.train import run as run_module
from tests.cli.train.test_command import data, model, train  # noqa: F401

# ruff: noqa: F811 (fixtures)


class Loading(Exception):
    pass


@pytest.fixture
def warnings_before_loading(train, model, data, monkeypatch):
    def load(*unused):
        raise Loading

    def run(card_bytes):
        said = []
        monkeypatch.setattr(estimate, "notify", said.append)
        monkeypatch.setattr(estimate, "_card_bytes", lambda device: card_bytes)
        monkeypatch.setattr(run_module, "_build_backend", load)
        with pytest.raises(Loading):
            train(model, data, "--steps", 1, "--dtype", "bfloat16")
        return said

    return run


def test_only_a_job_that_will_not_fit_gets_a_warning_and_it_still_starts(warnings_before_loading):
    assert warnings_before_loading(2**27) == []
    (warning,) = warnings_before_loading(2**20)
    assert "not expected to fit" in warning and "ep-moe plan MODEL --gpus 1 --seq-len 48" in warning


def test_an_estimate_that_fails_stops_nothing(warnings_before_loading, train, model, data, monkeypatch):
    monkeypatch.setattr(estimate, "describe", lambda *unused: 1 / 0)
    assert warnings_before_loading(2**20) == []
    assert "No estimate of memory and time: ZeroDivisionError" in train(model, data, "--dry-run", "--dtype", "bfloat16")


def test_a_dry_run_shows_the_estimate_for_the_ranks_that_its_options_need(train, model, data):
    printed = train(model, data, "--dry-run", "--dtype", "bfloat16", "--ep-size", 2)
    assert re.search(r"On 2 GPUs, in bf16:\nModelled peak of a rank: .*\n.*\nModelled step on H100s", printed)
    assert "--dtype float32 is not modelled" in train(model, data, "--dry-run")


def test_a_dry_run_refuses_a_batch_that_those_ranks_would(train, model, data):
    options = ["--dry-run", "--ep-size", 4, "--batch-size", 2, "--micro-batch-size", 1]
    assert "expected a multiple of 4" in train(model, data, *options, fails=True)


def test_a_dry_run_reads_the_padding_from_the_data(train, model, data, monkeypatch):
    monkeypatch.setattr("ep_moe.cost_model.training.model.keeps_documents_apart", lambda model: False)
    read, quantiles_of = [], estimate.quantiles_of
    monkeypatch.setattr(estimate, "quantiles_of", lambda lengths: read.append(lengths) or quantiles_of(lengths))
    printed = train(model, data, "--dry-run", "--dtype", "bfloat16")
    assert len(read) == 1 and re.search(r"cannot pack its documents, so about \d+% of a step is padding", printed)
