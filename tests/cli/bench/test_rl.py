"""What `ep-moe bench rl` checks and reports."""

import json

import pytest
import torch

from ep_moe.bench import generate, measure, models, rl, train
from ep_moe.bench.cases import Shape
from ep_moe.engine import Engine
from ep_moe.parallel.dtensor import local_tensor
from tests.cli.bench.test_decode import SMALL
from tests.cli.bench.test_experts import run  # noqa: F401


@pytest.fixture
def bench(run, monkeypatch, tmp_path):  # noqa: F811
    sizes = SMALL | {"num_experts": 8, "num_experts_per_tok": 2, "head_dim": 32}
    monkeypatch.setattr(models, "MODELS", {rl.MODEL: models.MODELS[rl.MODEL] | sizes})
    monkeypatch.setattr(measure, "free_gib", lambda: 0)
    monkeypatch.setattr(generate, "_STEP_TOKENS", 32)
    monkeypatch.setitem(generate.JOBS, "mixed", generate.Job(3, (10, 20), (3, 5), batch=2))
    monkeypatch.setitem(train.CASES, "full", train.Case(Shape(64, 32, 4, 2), 300, 2, 32))
    monkeypatch.setattr(rl, "BATCH", rl.Batch(2, 2, 6, 5, 2))

    def figures(*arguments):
        run("rl", "--layers", 1, *arguments, "--json", tmp_path / "out.json")
        results = json.loads((tmp_path / "out.json").read_text())["results"]
        return {(each["part"], each["figure"]): each["value"] for each in results}

    return figures


@pytest.mark.slow
def test_every_part_is_checked_and_written_as_json(bench):
    figures = bench()
    assert {part for part, _ in figures} == {"generate", "train", "update-full", "grpo", "update-lora"}
    assert figures["grpo", "new tokens"] == 20 and figures["grpo", "largest difference"] == 0
    assert 0 < figures["grpo", "of which rollouts, s"] < figures["grpo", "step s"]
    assert 0 < bench("--part", "grpo", "--no-exact")["grpo", "largest difference"] < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("part", ["update-lora", "grpo"])
def test_an_engine_that_keeps_its_old_weights_is_not_reported(bench, monkeypatch, part):
    update, first = Engine.update_weights, []

    def with_first_weights(engine, model):
        trained = [local_tensor(parameter) for parameter in model.parameters() if parameter.requires_grad]
        present = [parameter.clone() for parameter in trained]
        first[:] = first or present
        torch._foreach_copy_(trained, first)
        update(engine, model)
        torch._foreach_copy_(trained, present)

    monkeypatch.setattr(Engine, "update_weights", with_first_weights)
    with pytest.raises(measure.WrongResultError):
        bench("--part", part)


def test_an_unknown_part_is_refused(run):  # noqa: F811
    assert "expected generate" in run("rl", "--part", "ppo").output
