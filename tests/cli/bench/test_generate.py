"""What `ep-moe bench generate` checks and reports."""

import json
from functools import partial

import pytest
import torch
from transformers import ContinuousBatchingConfig

from ep_moe.bench import generate, measure, models
from ep_moe.bench.generate import Job, Rates
from ep_moe.models import layers
from tests.cli.bench.test_decode import SMALL
from tests.cli.bench.test_experts import run  # noqa: F401

OWN = {
    "qwen3-30b-a3b": {"num_experts": 8, "head_dim": 32},
    "gpt-oss-20b": {"num_key_value_heads": 2, "num_local_experts": 8, "sliding_window": 8, "pad_token_id": None},
    "qwen3.5-35b-a3b": {"num_experts": 16, "head_dim": 64, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
}


@pytest.fixture
def bench(run, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setattr(models, "MODELS", {name: models.MODELS[name] | SMALL | OWN[name] for name in OWN})
    monkeypatch.setattr(measure, "free_gib", lambda: 0)
    monkeypatch.setattr(generate, "_STEP_TOKENS", 32)
    monkeypatch.setitem(generate.JOBS, "mixed", Job(3, (10, 20), (3, 5), batch=2))

    def results(model, *arguments):
        run("generate", "--layers", 4, "--job", "mixed", "--model", model, *arguments, "--json", tmp_path / "out.json")
        return json.loads((tmp_path / "out.json").read_text())["results"]

    return results


@pytest.mark.parametrize("model", OWN)
def test_each_model_is_checked_and_written_as_json(bench, model):
    (result,) = bench(model, "--stock-seconds", 0)
    assert 0 < result["logprob_error"] < 0.05
    assert 9 <= round(result["seconds"] * result["new_tokens_per_second"]) <= 15


@pytest.mark.slow_on_cpu
def test_transformers_runs_the_job_until_the_time_is_up(bench, monkeypatch):
    def with_a_small_cache(model):
        """By default it takes most of the free memory."""
        stock, small = models.stock_model(model), ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=64)
        start = stock.continuous_batching_context_manager
        stock.continuous_batching_context_manager = partial(start, continuous_batching_config=small)
        return stock

    monkeypatch.setattr(generate, "stock_model", with_a_small_cache)
    (result,) = bench("qwen3-30b-a3b")
    assert result["transformers_note"] is None and result["transformers_new_tokens_per_second"] > 0
    (result,) = bench("qwen3-30b-a3b", "--stock-seconds", 1e-9)
    assert result["transformers_new_tokens_per_second"] is None and "stopped before" in result["transformers_note"]


def test_a_job_that_was_stopped_is_estimated_from_the_rate_after_its_prompts():
    # Two prompts take 10 s, and then a token comes every 0.5 s. A third request starts when the first has ended.
    arrivals = [generate._Arrival(5.0, 1, 1, 0), *(generate._Arrival(10 + n / 2, 2 + n, 2, 0) for n in range(20))]
    arrivals.append(generate._Arrival(20.0, 22, 3, 1))
    assert generate._whole_job_rate(arrivals, 42) == (42 / 30, "estimated from its first 20 s")
    assert generate._whole_job_rate(arrivals, 22) == (22 / 20, None)
    assert generate._whole_job_rate(arrivals[:6], 42)[0] is None


def test_a_wrong_model_is_not_reported(bench, monkeypatch):
    monkeypatch.setattr(layers.SparseMLP, "run_locally", lambda self, x, *rest: 9 * x)
    with pytest.raises(measure.WrongResultError, match="from transformers'"):
        bench("qwen3-30b-a3b", "--stock-seconds", 0)


@pytest.mark.usefixtures("bench")
def test_the_floor_is_the_longer_of_reading_and_arithmetic():
    model = models.random_model("qwen3-30b-a3b", torch.device("cpu"), num_hidden_layers=1, num_experts_per_tok=2)
    dense, head, expert = 4 * 64 * 4 * 32 + 2 * 32 + 3 * 64 + 8 * 64, 300 * 64, 3 * 16 * 64
    steps, load = generate._Run(0, [[(2, 2), (1, 10)]], None), torch.ones(1, 8)
    read = 2 * (dense + head + expert * 8 * (1 - 0.75**3) + 12 * 2 * 4 * 32)
    assert 1e6 * generate._floor_seconds(model, steps, load, Rates(1, 1e9)) == pytest.approx(read)
    flops = 2 * (3 * (dense + 2 * expert) + 2 * head)
    assert 1e6 * generate._floor_seconds(model, steps, load, Rates(1e9, 1)) == pytest.approx(flops)
