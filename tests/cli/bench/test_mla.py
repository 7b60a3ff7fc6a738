"""What `ep-moe bench mla` checks and reports."""

import json

import pytest

from ep_moe.bench import measure, mla
from tests.cli.bench.test_experts import run  # noqa: F401

CASES = [["--decode", "3,2,70"], ["--prefill", "2,33"]]


@pytest.fixture
def bench(run, monkeypatch):  # noqa: F811
    monkeypatch.setattr(mla, "flops_per_us", lambda: 1e6)
    return lambda *arguments: run("mla", *arguments)


def test_both_workloads_are_checked_and_written_as_json(bench, tmp_path):
    assert bench(*CASES[0], *CASES[1], "--json", tmp_path / "out.json").exit_code == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [[f"--{result['workload']}", result["case"]] for result in results] == CASES
    assert all(0 < result["error"] < 1e-2 and result["floor_us"] > 0 for result in results)


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_result_is_not_timed(bench, monkeypatch, case):
    monkeypatch.setattr(mla, "mla_decode", lambda q, *rest: (q, None))
    monkeypatch.setattr(mla, "mla_prefill", lambda q, kv, *rest: (kv[..., 128:], None))
    with pytest.raises(measure.WrongResultError, match="ep_moe"):
        bench(*case)


@pytest.mark.parametrize(("option", "value"), [("--decode", "16,64"), ("--prefill", "0,8"), ("--json", "no/a.json")])
def test_a_bad_option_is_named(bench, option, value):
    result = bench(option, value)
    assert result.exit_code == 2
    assert option in result.stderr
