import json

import pytest

from ep_moe.bench import measure, sampling
from tests.cli.bench import test_experts

run = test_experts.run


@pytest.fixture(autouse=True)
def _clock(run, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(measure, "microseconds", lambda call, milliseconds: 1.0)


def test_every_case_is_checked_and_written_as_json(run, tmp_path):
    assert run("sampling", "--vocab", 320, "--batch", 1, "--batch", 5, "--json", tmp_path / "out.json").exit_code == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(result["top_k"], result["batch"]) for result in results] == [(50, 1), (50, 5), (0, 1), (0, 5)]
    assert all(result[key] > 0 for result in results for key in ("us", "logits_us", "torch_us", "floor_us"))


@pytest.mark.parametrize(("wrong", "message"), [("argmin", "drew a token"), ("argmax", "expected 50%")])
def test_wrong_draws_are_not_reported(run, monkeypatch, wrong, message):
    monkeypatch.setattr(sampling, "sample", lambda probs, *rest, seeds: getattr(probs, wrong)(1))
    with pytest.raises(measure.WrongResultError, match=message):
        run("sampling", "--vocab", 320, "--batch", 16)


@pytest.mark.parametrize(
    ("option", "value"),
    [("--filter", "50"), ("--filter", "5,1.5"), ("--batch", 0), ("--vocab", 0), ("--json", "no/a.json")],
)
def test_a_bad_option_is_named(run, option, value):
    result = run("sampling", option, value)
    assert result.exit_code == 2
    assert option in result.stderr
