"""What `ep-moe bench` checks and reports. Without a GPU, a stand-in takes the place of the clock."""

import json
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from typer.testing import CliRunner

from ep_moe.bench import experts, measure, permute, train
from ep_moe.bench.cases import Shape, skewed_ids
from ep_moe.cli.main import app
from ep_moe.moe import expert_parallel
from tests.marks import slow_on_cpu


@pytest.fixture
def run(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr("ep_moe.cli.bench.common.gpu", lambda: device)
        monkeypatch.setattr(measure, "graphed", lambda call: call)
        monkeypatch.setattr(measure, "machine", lambda: {"gpu": "none"})
        clocks = ("microseconds", "sustained_microseconds", "wall_milliseconds")
        for name in (*clocks, "saved_mib", "peak_gib", "read_bytes_per_us", "copy_bytes_per_us", "flops_per_us"):
            monkeypatch.setattr(measure, name, lambda call=list, **options: (call(), 1.0)[1])
    return lambda *arguments: CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_experts_are_checked_and_written_as_json(run, tmp_path):
    workloads = ["--workload", "train-40-zipf", "--workload", "forward-3"]
    assert run("experts", "--shape", "64,32,4,2", *workloads, "--json", tmp_path / "out.json").exit_code == 0
    trained, decode = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (trained["workload"], decode["workload"]) == ("train-40-zipf", "forward-3")
    assert trained["saved_mib"] > 0
    assert decode["saved_mib"] is None
    assert all(0 < result[key] < 1e-2 for result in (trained, decode) for key in ("error", "transformers_error"))


def load_of(skew, experts, top_k):
    """The share of tokens that choose each expert, busiest first."""
    ids = skewed_ids(skew, 400_000, experts, top_k)
    assert ids.sort().values.diff().all()
    return ids.flatten().bincount(minlength=experts).sort(descending=True).values / len(ids)


@pytest.mark.parametrize(
    ("top_k", "expected"), [(1, [12 / 25, 6 / 25, 4 / 25, 3 / 25]), (3, [1, 12 / 13, 8 / 13, 6 / 13]), (4, [1] * 4)]
)
def test_zipf_routing_falls_with_the_rank_and_names_no_expert_twice(top_k, expected):
    assert load_of("zipf", 4, top_k).tolist() == pytest.approx(expected, abs=0.01)


def test_granite_routing_has_the_recorded_load_of_the_most_uneven_layer():
    recorded = json.loads((Path(__file__).parents[2] / "parallel/fixtures/granite-load.json").read_text())
    layers = torch.tensor(recorded["halves"]).sum(0) / 8192
    expected = layers[layers.std(1).argmax()].sort(descending=True).values
    assert load_of("granite", 32, 8).tolist() == pytest.approx(expected.tolist(), abs=0.01)
    assert load_of("granite", 128, 8).view(32, 4).sum(1).tolist() == pytest.approx(expected.tolist(), abs=0.01)


SMALL_MODEL = ["--layers", 2, "--shape", "64,32,4,4", "--vocab-size", 99, "--seq-len", 16, "--no-compile"]


def test_a_whole_model_is_checked_and_timed_beside_transformers(run, tmp_path, monkeypatch):
    assert run("train", *SMALL_MODEL, "--json", tmp_path / "out.json").exit_code == 0
    stock, ours = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (stock["who"], ours["who"]) == ("transformers", "ep_moe")
    assert ours["tokens_per_second"] == pytest.approx(64_000 / ours["ms"])
    real = expert_parallel.fused_experts
    monkeypatch.setattr(expert_parallel, "fused_experts", lambda *args, **kwargs: -real(*args, **kwargs))
    with pytest.raises(measure.WrongResultError):
        run("train", *SMALL_MODEL)


@pytest.mark.parametrize("name", ["packed-uneven", "lora-4k", "lora-4k-nf4", slow_on_cpu("deepseek-v2-lite")])
def test_a_named_case_is_checked_against_the_other_ways(run, monkeypatch, name):
    case = replace(train.CASES[name], shape=Shape(64, 64, 4, 4), vocab_size=99, batch_size=1, seq_len=48)
    monkeypatch.setitem(train.CASES, name, replace(case, documents=case.documents and (3, 20)))
    rows = run("train", "--case", name, "--layers", 2, "--no-compile").stdout.splitlines()[-2:]
    assert [row.split()[:2] for row in rows] == [[name, "transformers"], [name, "ep_moe"]]
    assert run("train", "--case", name, "--seq-len", 8).exit_code == 2


@pytest.mark.slow_on_cpu
def test_a_model_that_fits_only_packed_is_checked_with_fewer_layers(run, monkeypatch):
    monkeypatch.setitem(train._OTHERS_ATTENTION, "gpt_oss", "eager")  # flex attention needs a GPU, and longer rows
    case = replace(train.CASES["gpt-oss-120b"], shape=Shape(64, 64, 4, 4), vocab_size=99, seq_len=48, checked_layers=1)
    monkeypatch.setitem(train.CASES, "gpt-oss-120b", case)
    rows = run("train", "--case", "gpt-oss-120b", "--layers", 2, "--no-compile").stdout.splitlines()[-3:]
    assert [row.split()[1:4:2] for row in rows] == [["transformers", "1"], ["ep_moe", "1"], ["ep_moe", "2"]]


def test_a_way_that_runs_out_of_memory_is_named_and_checks_nothing(run, monkeypatch):
    monkeypatch.setattr(train, "_step", Mock(side_effect=torch.OutOfMemoryError))
    results = train.run_case(
        train.Case(Shape(64, 32, 4, 4), 99, layers=1),
        [train.Way("ep_moe"), train.Way("transformers")],
        torch.device("cpu"),
    )
    assert next(results) == train.Result("transformers", False, 1)
    with pytest.raises(measure.WrongResultError, match="nothing can check ours"):
        next(results)


def test_permute_is_reported(run):
    assert run("permute", "--shape", "64,32,4,2", "--tokens", 9).stdout.splitlines()[-1].startswith("permute-9")


def test_a_wrong_result_is_not_timed(run, monkeypatch):
    monkeypatch.setattr(experts, "fused_experts", lambda x, *rest: x * torch.nan)
    monkeypatch.setattr(permute, "moe_unpermute", lambda out, *rest: out.zero_())
    for arguments in (["experts", "--workload", "forward-3"], ["permute", "--tokens", 9]):
        with pytest.raises(measure.WrongResultError):
            run(*arguments, "--shape", "64,32,4,2")


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--shape", "llama"),
        ("--shape", "8,8,2,3"),
        ("--shape", "100,50,4,2"),
        ("--shape", "8,8,9000,1"),
        ("--workload", "train"),
        ("--workload", "train-8-even"),
        ("--json", "no/a.json"),
        pytest.param("--json", "a" * 300, id="long-name"),
    ],
)
def test_a_bad_option_is_named(run, option, value):
    result = run("experts", option, value)
    assert result.exit_code == 2
    assert option in result.stderr


def test_json_replaces_only_an_earlier_report(run, tmp_path):
    command = ["permute", "--shape", "64,32,4,2", "--tokens", 9, "--json", tmp_path / "out.json"]
    assert [run(*command).exit_code for _ in range(2)] == [0, 0]
    (tmp_path / "out.json").write_text('{"model_type": "mixtral"}')
    assert run(*command).exit_code == 2
    assert (tmp_path / "out.json").read_text() == '{"model_type": "mixtral"}'


def test_json_is_written_through_a_link_to_a_new_file(run, tmp_path):
    link, target = tmp_path / "latest.json", tmp_path / "out.json"
    link.symlink_to(target)
    assert run("permute", "--shape", "64,32,4,2", "--tokens", 9, "--json", link).exit_code == 0
    assert link.is_symlink()
    assert json.loads(target.read_text())["results"]


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["bench", "experts"])
    assert result.exit_code == 1
    assert "need a GPU" in result.stderr
