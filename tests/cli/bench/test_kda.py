"""What `ep-moe bench kda` checks and reports."""

import json

import pytest

from ep_moe.bench import kda, measure
from tests.cli.bench.test_experts import run  # noqa: F401

PREFILL, DECODE = ["--prefill", "2,33"], ["--decode", "2,3"]


@pytest.fixture
def bench(run, monkeypatch):  # noqa: F811
    monkeypatch.setattr(kda, "_HIDDEN", 64)
    return lambda *arguments: run("kda", *arguments)


def test_every_scope_is_checked_and_written_as_json(bench, tmp_path):
    assert bench(*PREFILL, *DECODE, "--json", tmp_path / "out.json").exit_code == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    rows = [f"{result['workload']} {result['scope']}" for result in results]
    assert rows == ["prefill kda", "prefill fused", "decode kda", "decode fused", "decode layer"]
    assert all(0 < result["error"] < 1e-2 and result["floor_us"] > 0 for result in results)


@pytest.mark.parametrize(("name", "case"), [("kda", DECODE), ("kda_prefill", PREFILL), ("kda_decode", DECODE)])
def test_a_wrong_result_is_not_timed(bench, monkeypatch, name, case):
    monkeypatch.setattr(kda, name, lambda first, *rest, state=None, cu_seqlens=None: (first, state))
    with pytest.raises(measure.WrongResultError):
        bench(*case)


@pytest.mark.parametrize(("option", "value"), [("--decode", "16"), ("--prefill", "0,8")])
def test_a_bad_option_is_named(bench, option, value):
    result = bench(option, value)
    assert result.exit_code == 2
    assert option in result.stderr
