"""Checkpoints with a vision tower, trained on text."""

import pytest
import torch
import transformers

from tests.cli.commands import on_ranks
from tests.cli.train.test_command import SENTENCES, SMALL, mean_loss, series, train, write_sentences  # noqa: F401
from tests.families import tiny_multimodal
from tests.tiny_models import VOCAB, byte_tokenizer

# ruff: noqa: F811 (fixtures)

FAMILIES = ["qwen3_5_moe", "gemma4", "glm5_next"]
KINDS = {"full": [], "lora": ["--lora-rank", 2], "deepspeed": ["--backend", "deepspeed"]}
CASES = [("gemma4", "full", 1)] + [
    pytest.param(family, kind, 2, marks=pytest.mark.slow) for family in FAMILIES for kind in KINDS
]


@pytest.mark.parametrize(("family", "kind", "ranks"), CASES)
def test_the_language_model_learns_and_the_tower_stays(train, tmp_path, family, kind, ranks):
    if kind == "deepspeed":
        pytest.importorskip("deepspeed")
    base, run = tiny_multimodal(family, vocab_size=VOCAB), tmp_path / "run"
    base.save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    data = write_sentences(tmp_path / "data.jsonl", SENTENCES[:4])
    command = [tmp_path / "model", data, "--eval-data", data, "--steps", 2, "--batch-size", 2, "--seq-len", 64]
    if ranks == 1:
        train(*command)
    else:
        result = on_ranks(ranks, "train", *SMALL, *command, *KINDS[kind], "--output", run)
        assert result.returncode == 0, result.stderr
    tuned = transformers.AutoModelForImageTextToText.from_pretrained(run / "model", experts_implementation="eager")
    with torch.no_grad():
        before, after = (mean_loss(model, SENTENCES[:4]).item() for model in (base, tuned))
    assert series(run, "eval_loss") == pytest.approx({0: before, 2: after}, rel=1e-4)
    assert after < before
    tower = {name: tensor for name, tensor in base.state_dict().items() if ".vis" in name or "_vision" in name}
    assert tower
    assert [name for name, tensor in tower.items() if not torch.equal(tuned.state_dict()[name], tensor)] == []
