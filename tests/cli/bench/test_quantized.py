"""What `ep-moe bench quantized` checks and reports."""

import json

import pytest

from ep_moe.bench import measure, quantized
from tests.cli.bench.test_experts import run  # noqa: F401

CASE = ["quantized", "--shape", "256,256,2,2", "--tokens", 3]


def test_every_format_is_checked_and_written_as_json(run, tmp_path):  # noqa: F811
    assert run(*CASE, "--json", tmp_path / "out.json").exit_code == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["format"] for result in results] == ["FP8", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "NVFP4", "INT4", "NF4"]
    assert all(0 < result["error"] < 1e-2 and result["bf16_us"] > 0 for result in results)


def test_a_wrong_result_is_not_timed(run, monkeypatch):  # noqa: F811
    monkeypatch.setattr(quantized, "quantized_experts", lambda x, *rest: x.clone())
    with pytest.raises(measure.WrongResultError, match="Q4_K"):
        run(*CASE, "--format", "Q4_K")


@pytest.mark.parametrize(("option", "value"), [("--format", "Q5_K"), ("--shape", "256,96,2,2"), ("--tokens", 0)])
def test_a_bad_option_is_named(run, option, value):  # noqa: F811
    result = run("quantized", option, value)
    assert result.exit_code == 2
    assert option in result.stderr
