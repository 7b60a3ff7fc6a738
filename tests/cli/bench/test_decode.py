"""What `ep-moe bench decode` checks and reports."""

import json

import pytest

from ep_moe.bench import decode, measure, models
from ep_moe.models import decoder
from tests.cli.bench.test_experts import run  # noqa: F401

SMALL = {"hidden_size": 64, "vocab_size": 300, "moe_intermediate_size": 16, "intermediate_size": 32}
SMALL |= {"num_attention_heads": 4}


@pytest.fixture
def bench(run, monkeypatch):  # noqa: F811
    monkeypatch.setattr(models, "MODELS", {name: sizes | SMALL for name, sizes in models.MODELS.items()})
    monkeypatch.setattr(measure, "free_gib", lambda: 0)
    for name, value in {"_STEP_TOKENS": 32, "_TIMED_STEPS": 2, "_STOCK_STEPS": 2, "_WARM_UP": 1}.items():
        monkeypatch.setattr(decode, name, value)
    return lambda *arguments: run("decode", "--layers", 2, "--context", 20, *arguments)


def test_both_models_are_checked_and_written_as_json(bench, tmp_path):
    assert bench("--batch", 1, "--json", tmp_path / "out.json").exit_code == 0
    qwen, deepseek = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (qwen["experts_read"], deepseek["experts_read"]) == (8, 6)
    assert all(0 < result["logprob_error"] < 0.05 for result in (qwen, deepseek))
    attention, cached = 64 * 128 * 4 * 4 + 2 * 128, 22.5 * 2 * 4 * 128
    layer = attention + 2 * 64 + 128 * 64 + 8 * 3 * 16 * 64 + cached
    assert qwen["floor_ms"] * 1000 * qwen["read_bytes_per_us"] == pytest.approx(2 * (2 * layer + 64 + 300 * 64))


def test_a_wrong_model_is_not_reported(bench, monkeypatch):
    monkeypatch.setattr(decoder.SparseMLP, "forward", lambda self, x, *unused: (x, self.gate.choose(x)[1]))
    with pytest.raises(measure.WrongResultError, match="from transformers'"):
        bench("--batch", 3, "--model", "qwen3-30b-a3b")
