"""What `ep-moe bench sparse` checks and reports."""

import json

import pytest

from ep_moe.bench import measure, mla, sparse
from tests.cli.bench.test_experts import run  # noqa: F401

CASES = [
    ["--prefill", "3,5,40"],
    ["--decode", "3,2,40"],
    ["--index-prefill", "70,70"],
    ["--index-decode", "2,130"],
]


@pytest.fixture
def bench(run, monkeypatch):  # noqa: F811
    monkeypatch.setattr(mla, "flops_per_us", lambda: 1e6)
    return lambda *arguments: run("sparse", "--top-k", 16, *arguments)


@pytest.mark.parametrize("rope", ["--rope", "--no-rope"])
def test_every_workload_is_checked_and_written_as_json(bench, tmp_path, rope):
    assert bench(rope, *(word for case in CASES for word in case), "--json", tmp_path / "out.json").exit_code == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [[f"--{result['workload']}", result["case"]] for result in results] == CASES
    assert all(result["error"] < 1e-2 and result["floor_us"] > 0 for result in results)


@pytest.mark.parametrize("case", CASES)
def test_a_wrong_result_is_not_timed(bench, monkeypatch, case):
    search = sparse.search
    monkeypatch.setattr(sparse, "sparse_mla", lambda q, *rest: (q, None))
    monkeypatch.setattr(sparse, "search", lambda q, *rest: search(-q, *rest))
    with pytest.raises(measure.WrongResultError, match="ep_moe"):
        bench(*case)


@pytest.mark.parametrize(("option", "value"), [("--decode", "16,64"), ("--index-prefill", "9,8"), ("--top-k", "0")])
def test_a_bad_option_is_named(bench, option, value):
    result = bench(option, value)
    assert result.exit_code == 2
    assert option in result.stderr
