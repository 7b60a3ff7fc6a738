"""`ep-moe train` in one process."""

import json

import peft
import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from ep_moe import load_adapters
from ep_moe.cli.main import app
from ep_moe.hf.fusion.logits import DeferredLogits
from ep_moe.trainer import loop
from tests.cli.commands import CHAT_TEMPLATE, json_lines
from tests.families import tiny_family
from tests.marks import slow_on_cpu
from tests.tiny_models import END, VOCAB, byte_tokenizer, save_tiny_checkpoint, tiny_config, tiny_model
from tests.training.models import assert_match, moved, weights_of

SENTENCES = [f"{number} and {number} make {2 * number}." + " Yes." * (number % 4) for number in range(40)]
SMALL = ["--seq-len", 48, "--batch-size", 4, "--dtype", "float32", "--lr", 3e-3]


def write_sentences(path, sentences=SENTENCES):
    path.write_text("".join(json.dumps({"text": sentence}) + "\n" for sentence in sentences))
    return path


def series(folder, name):
    return {line["step"]: line[name] for line in json_lines((folder / "metrics.jsonl").read_text()) if name in line}


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def mean_loss(model, sentences):
    """Each sentence alone, and every token weighing the same."""
    rows = [torch.tensor([[*byte_tokenizer()(sentence).input_ids, END]]) for sentence in sentences]
    return sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows) / sum(row.numel() - 1 for row in rows)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), chat_template=CHAT_TEMPLATE)


@pytest.fixture
def data(tmp_path):
    return write_sentences(tmp_path / "data.jsonl")


@pytest.fixture
def train(tmp_path):
    def run(*arguments, fails=False):
        words = ["train", *SMALL, "--output", tmp_path / "run", *arguments]
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.stderr
        return result.stderr if fails else result.stdout

    return run


@pytest.mark.parametrize("options", [["--dtype", "bfloat16"], ["--lora-rank", 2, "--checkpoint-activations"]])
def test_training_and_evaluation_never_compute_all_logits(train, model, data, tmp_path, monkeypatch, options):
    monkeypatch.setattr(DeferredLogits, "_values", None)
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", None)
    train(model, data, "--steps", 1, "--eval-fraction", 0.2, *options)
    assert series(tmp_path / "run", "eval_loss").keys() == {0, 1}


def test_packed_steps_equal_a_plain_loop_over_the_documents(train, model, tmp_path):
    data = write_sentences(tmp_path / "data.jsonl", SENTENCES[:4])  # two sequences, so every step sees them all
    held_out = write_sentences(tmp_path / "held_out.jsonl", SENTENCES[20:])
    options = ["--steps", 3, "--batch-size", 2, "--seq-len", 64, "--aux-loss", 0, "--warmup", 0, "--decay", "constant"]
    train(model, data, "--eval-data", held_out, "--weight-decay", 0, *options)
    plain = stock(model)
    optimizer, losses = torch.optim.AdamW(plain.parameters(), 3e-3, (0.9, 0.95), weight_decay=0), {}
    for step in (1, 2, 3):
        optimizer.zero_grad()
        losses[step] = mean_loss(plain, SENTENCES[:4])
        losses[step].backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
    assert series(tmp_path / "run", "loss") == pytest.approx({s: loss.item() for s, loss in losses.items()}, rel=1e-4)
    expected = {0: mean_loss(stock(model), SENTENCES[20:]).item(), 3: mean_loss(plain, SENTENCES[20:]).item()}
    assert series(tmp_path / "run", "eval_loss") == pytest.approx(expected, rel=1e-4)
    assert mean_loss(stock(tmp_path / "run/model"), SENTENCES[20:]).item() == pytest.approx(expected[3], rel=1e-4)


@pytest.mark.parametrize("checkpointing", [slow_on_cpu("--checkpoint-activations"), "--selective-checkpointing"])
def test_pretraining_from_a_config_leaves_logs_and_a_picture(train, tmp_path, checkpointing):
    tiny_config("deepseek_v3").to_json_file(tmp_path / "config.json")
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "book.txt").write_text("\n".join(SENTENCES))
    options = ["--steps", 10, "--warmup", 0.2, "--decay", "linear", "--capacity-factor", 1, checkpointing]
    printed, run = train(tmp_path / "config.json", tmp_path / "book.txt", *options), tmp_path / "run"
    assert all(word in printed for word in ("step 10: loss", "tokens/s", "imbalance", "dropped", "held-out loss"))
    assert series(run, "eval_loss")[10] < series(run, "eval_loss")[0] - 1
    assert [series(run, "lr")[step] for step in (1, 2, 3, 10)] == pytest.approx([1.5e-3, 3e-3, 3e-3, 3e-4])
    logged = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert {event.step: event.value for event in logged} == pytest.approx(series(run, "loss"))
    assert (run / "expert_load.png").read_bytes().startswith(b"\x89PNG")
    assert stock(run / "model").model.layers[1].mlp.gate.e_score_correction_bias.any()
    assert not list(run.glob(".*"))


CROSSING = ["qwen3_5_moe", "qwen3_next", "kimi_linear", "glm5_next", "deepseek_v32"]


def save_family(folder, family, **overrides):
    model = tiny_family(family, vocab_size=VOCAB, **overrides)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("family", [slow_on_cpu(name) if name == "qwen3_next" else name for name in CROSSING])
def test_packed_documents_equal_each_alone_where_state_would_cross(train, tmp_path, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("a newer transformers has this family")
    plain = save_family(tmp_path / "model", family)
    data = write_sentences(tmp_path / "data.jsonl", SENTENCES[:4])
    held_out = write_sentences(tmp_path / "held_out.jsonl", SENTENCES[20:26])
    train(tmp_path / "model", data, "--eval-data", held_out, "--steps", 1, "--batch-size", 2, "--seq-len", 64)
    with torch.no_grad():
        assert series(tmp_path / "run", "loss")[1] == pytest.approx(mean_loss(plain, SENTENCES[:4]).item(), rel=1e-5)
        expected = mean_loss(plain, SENTENCES[20:26]).item()
    assert series(tmp_path / "run", "eval_loss")[0] == pytest.approx(expected, rel=1e-5)


def test_the_default_balancing_is_as_strong_as_transformers(train, tmp_path):
    """With one layer and one sequence, the two losses are taken over the same tokens."""
    plain = save_family(tmp_path / "model", "qwen3_moe", num_hidden_layers=1, router_aux_loss_coef=0.02)
    data = write_sentences(tmp_path / "data.jsonl", SENTENCES[:1])
    train(tmp_path / "model", data, "--steps", 1, "--batch-size", 1)
    weight = json.loads((tmp_path / "run/run.json").read_text())["settings"]["aux_loss"]
    theirs = plain(torch.tensor([byte_tokenizer()(SENTENCES[0]).input_ids]), output_router_logits=True).aux_loss
    assert weight * series(tmp_path / "run", "aux_loss")[1] == pytest.approx(0.02 * theirs.item(), rel=1e-4)


def test_yarn_gives_more_positions(train, data, tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
    save_family(tmp_path / "model", "qwen3_moe", max_position_embeddings=32, rope_parameters=rope)
    assert "past the 128 positions" in train(tmp_path / "model", data, "--steps", 1, "--seq-len", 129, fails=True)
    assert "the model is in" in train(tmp_path / "model", data, "--steps", 1, "--seq-len", 128)


def test_a_base_model_tuned_on_chats_stops_at_their_end_token(train, tmp_path):
    chatml = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer = byte_tokenizer(chatml)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_model("granitemoe", vocab_size=len(tokenizer), eos_token_id=END).save_pretrained(tmp_path / "model")
    question = {"role": "user", "content": "Hi"}
    chats = [[question, {"role": "assistant", "content": "Ho"}]] * 8
    chats += [
        [question, {"role": "assistant", "content": "Ho"}] * 3,
        [{"role": "user", "content": "a" * 99}, chats[0][1]],
    ]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    options = ["--steps", 25, "--lr", 2e-2, "--batch-size", 1, "--eval-fraction", 0]
    assert "1 cut at the end, 1 skipped" in train(tmp_path / "model", tmp_path / "chats.jsonl", *options)
    prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt").input_ids
    answer = stock(tmp_path / "run/model").generate(prompt, max_new_tokens=9)[0, prompt.shape[1] :]
    assert tokenizer.decode(answer) == "Ho<|im_end|>"


@pytest.mark.parametrize(
    ("option", "parts"),
    [
        ([], {"experts", "q_proj", "k_proj", "v_proj", "o_proj"}),
        (["--lora-targets", "experts"], {"experts"}),
        pytest.param(["--lora-targets", "experts, v_proj"], {"experts", "v_proj"}, marks=pytest.mark.slow),
    ],
)
def test_lora_changes_only_its_targets(train, model, data, tmp_path, option, parts):
    train(model, data, "--steps", 3, "--lora-rank", 2, *option)
    exported, ids = stock(tmp_path / "run/model"), torch.arange(20)[None]
    changed = [name for name, change in moved(weights_of(stock(model)), weights_of(exported)).items() if change.any()]
    assert {name.split(".")[-2] for name in changed} == parts and len(changed) == 2 * (len(parts) + 1)
    from_file = load_adapters(tmp_path / "run/adapters.safetensors", stock(model))
    for adapted in (from_file, peft.PeftModel.from_pretrained(stock(model), tmp_path / "run/peft")):
        assert_match({"logits": exported(ids).logits}, {"logits": adapted(ids).logits})


def test_a_loss_that_is_not_finite_stops_before_the_update(train, model, data, tmp_path, monkeypatch):
    train(model, data, "--steps", 4, "--output", tmp_path / "clean")
    real, calls = loop.model_losses, iter(range(99))
    with monkeypatch.context() as patch:  # one evaluation batch, and then four in each step
        patch.setattr(loop, "model_losses", lambda *a, **k: real(*a, **k) * (torch.nan if next(calls) == 14 else 1))
        assert "the loss is not finite at step 4" in train(model, data, "--steps", 4, "--save-every", 2, fails=True)
    assert "resuming after step 2" in train(model, data, "--steps", 4)
    assert series(tmp_path / "run", "loss") == pytest.approx(series(tmp_path / "clean", "loss"), rel=1e-5)
    assert len((tmp_path / "run/metrics.jsonl").read_text().splitlines()) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.txt"], "absent.txt does not exist"),
        (["--micro-batch-size", 3], "--batch-size is 4, expected a multiple of 3"),
        (["--ep-size", 2], "ep_size is 2"),
        (["--seq-len", 10**6], "max_position_embeddings"),
        (["--bias-rate", 0.1], "which granitemoe lacks"),
        (["--lr", "inf"], "finite"),
        (["--steps", 2, "--epochs", 2], "--epochs"),
        (["--eval-data", "held.txt", "--eval-fraction", 0.1], "--eval-fraction"),
        (["--lora-alpha", 2], "--lora-rank"),
        (["--lora-targets", "all"], "--lora-rank"),
        (["--lora-rank", 2, "--lora-targets", "q_prog"], "q_prog"),
        (["--backend", "deepspeed", "--deepspeed-config", "absent.json"], "cannot read the DeepSpeed config"),
    ],
)
def test_mistakes_are_named(train, model, data, arguments, message):
    assert message in train(model, data, *arguments, fails=True)
