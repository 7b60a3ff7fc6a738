"""`ep-moe plan --seq-len`, on configs without weights."""

import re
import shlex

import pytest
import typer

from ep_moe.cli.main import app
from ep_moe.cli.train.estimate import modelled_job
from ep_moe.cli.train.options import Options
from ep_moe.cost_model.training.job import Layout
from tests.cli.commands import ROOT
from tests.cli.test_plan import FP8, report, run  # noqa: F401
from tests.marks import slow_on_cpu
from tests.models.published import PUBLISHED, published_settings

# ruff: noqa: F811 (fixtures)

GIB = 2**30
SMALL = {"num_hidden_layers": 4}  # Mixtral's widths, with 6.1 billion parameters


def as_train_reads(options):
    """The job of `ep-moe train` with these options, by that command's own parser."""
    command = typer.main.get_command(app).commands["train"]
    return Options(**command.make_context("train", ["model", "data", *shlex.split(options)]).params)


@pytest.mark.slow
def test_the_manual_shows_what_the_command_prints(run):
    page = (ROOT / "docs/reference/planning.md").read_text(encoding="utf-8")
    folder, *arguments = shlex.split(re.search(r"^ep-moe plan (.*--seq-len.*)", page, re.MULTILINE)[1])
    printed = run(*arguments, folder=folder, model_type="deepseek_v3").stdout
    assert "671.0 billion parameters" in printed and "No step was timed on several GPUs" in printed
    assert f"```text\n{printed}```" in page


def test_the_recommendation_fits_is_fastest_and_is_what_train_would_run(report):
    options = ["--optimizer", "muon", "--no-master-weights", "--gpu-gib", 20]
    plan = report("--gpus", 8, "--seq-len", 32768, "--batch-size", 4, *options, **SMALL)
    best, fitting = plan["results"][0], [row for row in plan["results"] if row["fits"]]
    assert best["fits"] and best["peak_bytes"] < 20 * GIB and len(fitting) < len(plan["results"])
    assert best["step_us"] <= 1.02 * min(row["step_us"] for row in fitting)
    assert {row["cp_size"] for row in plan["results"]} == {2, 4, 8}  # 4 sequences cannot go to 8 ranks otherwise
    for row in plan["results"][::7]:
        workload, _, layout = modelled_job(as_train_reads(row["options"]), None, None, 8)
        assert layout == tuple(row[name] for name in Layout._fields)
        assert (workload.seq_len, workload.batch_size, workload.muon, workload.master_weights) == (
            32768,
            4,
            True,
            False,
        )


def test_when_nothing_fits_it_says_what_would(run):
    printed = run("--gpus", 1, "--seq-len", 2048, **SMALL).stdout
    assert "Nothing fits in 79 GiB" in printed and "Recommended" not in printed
    changes = re.findall(r"^  (--.*): [\d.]+ GiB", printed, re.MULTILINE)
    assert {"--gpus 2", "--no-master-weights", "--offload", "--lora-rank 16"} <= set(changes)
    assert not any("--seq-len" in change for change in changes)  # 16 bytes a parameter are too many at any length


@pytest.mark.slow_on_cpu
def test_more_gpus_share_a_sequence_before_the_batch_grows(run):
    printed = run("--gpus", 1, "--seq-len", 2048, "--batch-size", 1, **SMALL).stdout
    assert re.search(r"^  --gpus 2: ", printed, re.MULTILINE), printed


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("batch", [[], ["--batch-size", 16]], ids=["default batch", "own batch"])
def test_more_gpus_give_the_figures_that_the_remedy_quotes(run, batch):
    options = ["--seq-len", 1024, "--gpu-gib", 10, *batch]
    printed = run("--gpus", 1, *options, **SMALL).stdout
    change, peak, rate = re.search(r"^  (--gpus .*): (\S+) GiB, (\S+) tokens", printed, re.MULTILINE).groups()
    assert int(change.split()[1]) > 16
    again = run(*options, *change.split(), **SMALL).stdout
    assert f"peak of a rank: {peak} GiB" in again and f" {rate} tokens/s a GPU" in again


@pytest.mark.slow_on_cpu
def test_a_lower_rank_is_among_the_remedies(run):
    narrow = SMALL | {"num_local_experts": 512, "intermediate_size": 64}  # so that the adapters are most of the memory
    printed = run("--gpus", 1, "--seq-len", 1024, "--lora-rank", 16, "--gpu-gib", 9, **narrow).stdout
    assert re.search(r"^  --lora-rank [48]: ", printed, re.MULTILINE), printed


@pytest.mark.slow_on_cpu
def test_a_quantised_checkpoint_stays_packed_for_lora_and_is_widened_otherwise(report):
    command, config = ["--gpus", 4, "--seq-len", 64], SMALL | {"quantization_config": FP8}
    full, lora = (report(*command, *more, **config)["results"][0] for more in ([], ["--lora-rank", 1]))
    assert "--dequantize" in full["options"] and "quantize" not in lora["options"]
    experts = 4 * 8 * 3 * 4096 * 14336
    assert 1 < lora["memory_bytes"]["weights"] / (experts / lora["ep_size"]) < 1.2


@pytest.mark.slow
@pytest.mark.parametrize("family", PUBLISHED)
def test_a_published_model_gets_a_plan(report, family):
    assert report("--gpus", 1024, "--seq-len", 4096, **published_settings(family))["results"][0]["fits"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lora-rank 4", "--lora-rank: it is for training"),
        ("--seq-len 8 --tokens 4", "--tokens: it is for inference"),
        ("--seq-len 8 --quantize nf4", "--quantize: it needs --lora-rank"),
        ("--seq-len 999999", "past the 131072 positions"),
        slow_on_cpu("--seq-len 8 --batch-size 2", "--batch-size is 2, expected a multiple of the 3 GPUs"),
        slow_on_cpu("--seq-len 8 --lora-rank 4 --lora-targets nose", "cannot plan for 'model': targets names 'nose'"),
    ],
)
def test_what_cannot_be_planned_is_named(run, options, message):
    result = run("--gpus", 3, *options.split(), **SMALL)
    assert result.exit_code and message in " ".join(result.stderr.replace("│", " ").split())
