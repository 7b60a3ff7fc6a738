"""`ep-moe generate` in one process."""

import json
import pty
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout, suppress

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, decoders
from typer.testing import CliRunner

from ep_moe.cli.errors import CommandError
from ep_moe.cli.loading import load_tokenizer
from ep_moe.cli.main import app
from tests.cli.commands import CHAT_TEMPLATE, json_lines, stock_answers
from tests.engine.test_text import count_tokenised, write_tiktoken
from tests.families import tiny_family_config
from tests.models.tiny import shared_model
from tests.tiny_models import byte_tokenizer, save_tiny_checkpoint, tiny_config


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"))


def generate(*arguments):
    return CliRunner().invoke(app, ["generate", "--max-new-tokens", "12", *map(str, arguments)], catch_exceptions=False)


def answers(*arguments):
    result = generate("--json", *arguments)
    assert result.exit_code == 0, result.stderr
    return json_lines(result.stdout)


def error(*arguments):
    result = generate(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    last = result.stderr.splitlines()[-1]
    assert last.startswith("error: ")
    return last


@pytest.mark.parametrize(
    ("family", "template"),
    [("granitemoe", None), ("granitemoe", CHAT_TEMPLATE), ("mixtral", CHAT_TEMPLATE)],
    ids=["plain", "chat", "through transformers"],
)
def test_tokens_equal_stock_transformers(tmp_path, family, template):
    save_tiny_checkpoint(tmp_path, family, template)
    prompts = [f"{number} " + "word " * (number % 5) for number in range(9)]
    expected = stock_answers(tmp_path, prompts, 12)
    found = answers(tmp_path, *prompts, "--max-batch-size", 4)
    assert [answer["prompt"] for answer in found] == prompts
    assert [answer["token_ids"] for answer in found] == expected

    stops = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    assert {answer["finish_reason"] for answer in found} == {"stop", "length"}
    for answer, ids in zip(found, expected, strict=True):
        assert answer["finish_reason"] == ("stop" if ids[-1] in stops else "length")
        assert answer["text"] == byte_tokenizer().decode([token for token in ids if token not in stops])


def test_a_model_that_the_engine_lacks_is_announced(checkpoint, tmp_path):
    assert "transformers" not in generate(checkpoint, "a").stderr
    save_tiny_checkpoint(tmp_path, "mixtral")
    assert "through transformers, which is slower: hidden_act is 'mish'" in generate(tmp_path, "a").stderr
    seeded = [tmp_path, "a", "--temperature", 1, "--top-k", 50, "--seed", 1]
    assert answers(*seeded) == answers(*seeded) != answers(tmp_path, "a")
    _spoil_a_tensor(tmp_path)
    assert "logits are not finite" in error(tmp_path, "a")
    assert "logits are not finite" in error(*seeded)


def test_a_family_that_the_engine_lacks_is_named_when_it_is_quantised(tmp_path):
    tiny_config("phimoe").save_pretrained(tmp_path)
    for method in ("mxfp4", "fp8"):
        edit(tmp_path / "config.json", quantization_config={"quant_method": method})
        message = error(tmp_path, "hi")
        assert f"(phimoe) is quantised by {method}, which needs the Engine" in message
        assert "bfloat16" not in message
    config = {"model_type": "llama4", "text_config": {"quantization_config": {"quant_method": "compressed-tensors"}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "(llama4) is quantised by compressed-tensors" in error(tmp_path, "hi")


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_a_stored_head_wins_over_a_config_that_ties_it(tmp_path, family):
    save_tiny_checkpoint(tmp_path, family)
    untied = stock_answers(tmp_path, ["hi"], 12)
    edit(tmp_path / "config.json", tie_word_embeddings=True)
    assert [answers(tmp_path, "hi")[0]["token_ids"]] == stock_answers(tmp_path, ["hi"], 12) == untied


def test_kimis_tokenizer_is_refused_and_another_can_be_given(folder_of, tmp_path):
    write_tiktoken(model := shutil.copytree(folder_of("kimi_linear"), tmp_path / "model"))
    assert re.search("tiktoken's ranks.*--tokenizer", error(model, "hi"))
    with pytest.raises(CommandError, match=r"tiktoken's ranks.*--tokenizer"):  # which `train` calls
        load_tokenizer(str(model))
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (answer,) = answers(model, "hi", "--tokenizer", tmp_path / "tokenizer")
    ids = torch.tensor([byte_tokenizer()("hi")["input_ids"]])
    best = shared_model("kimi_linear")(torch.cat([ids, torch.tensor([answer["token_ids"]])], 1)).logits.argmax(2)
    assert answer["token_ids"] == best[0, 1:-1].tolist()


def test_chat_without_a_template_is_refused(checkpoint):
    assert "--chat needs a chat template" in error(checkpoint, "hi", "--chat")


@pytest.mark.parametrize("chat_template", [None, CHAT_TEMPLATE])
def test_a_huge_prompt_is_refused_from_its_start(tmp_path, monkeypatch, chat_template):
    save_tiny_checkpoint(tmp_path, chat_template=chat_template)
    (tmp_path / "prompts").write_text("word " * 4_000_000)
    lengths = count_tokenised(monkeypatch)
    assert re.search("line 1 of.*characters are past the model's", error(tmp_path, "--file", tmp_path / "prompts"))
    assert 0 < sum(lengths) < 200_000


def on_a_terminal(*arguments):
    """What a pseudo-terminal gets as the command's stdout and stderr."""
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w", encoding="utf-8") as terminal:
        with redirect_stdout(terminal), redirect_stderr(terminal), suppress(SystemExit):
            app(["generate", *map(str, arguments)])
        print("the end", file=terminal, flush=True)
        return b"".join(iter(screen.readline, b"the end\r\n")).decode().replace("\r\n", "\n")


def test_a_terminal_shows_escape_codes_as_text(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "dumb")  # no bar, which is drawn with escape codes
    title, spelt = "\x1b]0;title\x07\x9b2J", r"\x1b]0;title\x07\x9b2J"
    model, tokenizer = shutil.copytree(checkpoint, tmp_path / "model"), byte_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Replace(Regex("."), "\x1b[31m")
    tokenizer.save_pretrained(model)
    text = on_a_terminal(model, title, "--max-new-tokens", 1) + on_a_terminal(model, "--file", tmp_path / title)
    assert not set(text) & set("\x1b\x07\x9b")
    assert f"> {spelt}\n\\x1b[31m\n" in text
    assert f"/{spelt}': No such file" in text


def test_jsonl_in_and_out(tmp_path):
    save_tiny_checkpoint(tmp_path, chat_template=CHAT_TEMPLATE)
    records = [
        {"id": "007", "prompt": "café\nau lait"},
        {"messages": [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hi"}]},
        {"prompt": "café\nau lait", "max_tokens": 1, "seed": None},
    ]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "in.JSONL").write_bytes(f"\ufeff{lines}".encode())
    command = [tmp_path, "--file", tmp_path / "in.JSONL", "--output", tmp_path / "out", "--logprobs"]
    result = generate(*command)
    assert (result.exit_code, result.stdout) == (0, "")
    assert "3 of 3 answers written" in result.stderr
    found = json_lines((tmp_path / "out").read_text())
    assert [{name: answer[name] for name in record} for record, answer in zip(records, found, strict=True)] == records
    assert [found[0]["token_ids"]] == stock_answers(tmp_path, [records[0]["prompt"]], 12)
    assert found[1]["text"] == answers(tmp_path, "--no-chat", "system: be brief\nuser: hi\nbot:")[0]["text"]
    assert (found[2]["token_ids"], len(found[2]["logprobs"])) == (found[0]["token_ids"][:1], 1)

    assert "is not empty" in error(*command)
    assert json_lines((tmp_path / "out").read_text()) == found
    assert "cannot write" in error(tmp_path, "a", "--output", tmp_path / "absent" / "out")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("hello", "not JSON"),
        ('{"question": "a"}', 'either "prompt" or "messages"'),
        ('{"prompt": 7}', "expected a string"),
        ('{"prompt": " "}', "is empty"),
        ('{"prompt": "\\ud83d"}', "not UTF-8"),
        ('{"prompt": "a", "text": "b"}', "would be lost"),
        ('{"prompt": "a", "top_p": "0.9"}', "top_p is '0.9'"),
        ('{"prompt": "a", "stop_token_ids": [999]}', "id 999"),
        ('{"messages": []}', "no messages"),
        ('{"messages": [{"role": "human", "content": "a"}]}', "role 'human'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no chat template"),
    ],
)
def test_bad_jsonl_lines(checkpoint, tmp_path, line, cause):
    (tmp_path / "in.jsonl").write_text(f"\n\n{line}\n")
    message = error(checkpoint, "--file", tmp_path / "in.jsonl")
    assert cause in message
    assert "line 3 of" in message


def test_a_seed_repeats_a_run_at_any_batch_size(checkpoint):
    command = [checkpoint, *["same"] * 3, "--temperature", 1, "--top-p", 0.9, "--seed", 5]
    found = answers(*command)
    assert found == answers(*command, "--max-batch-size", 1)
    assert len({tuple(answer["token_ids"]) for answer in found}) == 3


def test_text_is_printed_as_it_is(checkpoint):
    prompt = "[bold]a[/bold] [/oops] :smile: é\t" + "long " * 40
    (answer,) = answers(checkpoint, prompt)
    assert generate(checkpoint, prompt).stdout_bytes.decode() == f"> {prompt}\n{answer['text']}\n\n"


def test_a_temperature_samples(checkpoint):
    torch.manual_seed(0)
    assert len({tuple(answer["token_ids"]) for answer in answers(checkpoint, *["same"] * 4)}) == 1
    assert len({tuple(answer["token_ids"]) for answer in answers(checkpoint, *["same"] * 4, "--temperature", 1)}) > 1


def test_only_the_end_tokens_come_from_the_checkpoints_settings(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "generation_config.json", do_sample=True, num_beams=2, num_return_sequences=2)
    edit(tmp_path / "generation_config.json", repetition_penalty=9.0, prefill_chunk_size=1, stop_strings=["a"])
    assert answers(tmp_path, "a", "bc") == answers(checkpoint, "a", "bc")


def test_the_file_follows_the_arguments(checkpoint, tmp_path):
    (tmp_path / "prompts").write_bytes("\ufeffcafé\r\n\r\n  two\u2028parts \nlast".encode())
    found = answers(checkpoint, "first", "--file", tmp_path / "prompts")
    assert [answer["prompt"] for answer in found] == ["first", "café", "two\u2028parts", "last"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \n\n", "is empty"),
        ("fine\ncafé".encode("cp1252"), "line 2: not UTF-8"),
        ("hello".encode("utf-16"), "not UTF-8"),
        (b"id,prompt\n1,Name a metal.\n2,Name a gas.\n", "CSV"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n", "Git LFS pointer"),
        (b'[{"prompt": "a"}, {"prompt": "b"}]', "JSON array"),
        (b'{"question": "a"}', 'either "prompt" or "messages"'),
        ("hello".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_bad_prompt_files(checkpoint, tmp_path, content, cause):
    file = tmp_path / "[red]prompts.txt"
    if content is not None:
        file.write_bytes(content)
    message = error(checkpoint, "--file", file)
    assert cause in message
    assert str(file) in message


def test_missing_prompts(checkpoint):
    assert "no prompts" in error(checkpoint)
    assert "prompt 2 is empty" in error(checkpoint, "a", "")


def test_prompts_that_the_model_cannot_take(checkpoint):
    assert "prompt 2 is not UTF-8" in error(checkpoint, "a", "caf\udce9")
    limit = transformers.AutoConfig.from_pretrained(checkpoint).max_position_embeddings
    assert f"prompt 2 has {limit - 11} tokens" in error(checkpoint, "a", "b" * (limit - 11))


@pytest.mark.parametrize("temperature", ["-1", "1e-40", "nan", "inf"])
def test_bad_temperatures(checkpoint, temperature):
    result = generate(checkpoint, "a", "--temperature", temperature)
    assert result.exit_code == 2
    assert "expected 0, or" in result.stderr


def test_missing_model(checkpoint, tmp_path):
    assert f"'{tmp_path / 'absent'}' is not a folder" in error(tmp_path / "absent", "hi")
    assert "has no config.json" in error(tmp_path, "hi")
    assert "is a file" in error(checkpoint / "model.safetensors", "hi")


def test_a_dense_model_is_refused_before_its_weights_are_read(tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    assert "has no experts" in error(tmp_path, "hi")


def test_a_diffusion_model_is_refused_before_its_weights_are_read(tmp_path):
    pytest.importorskip("transformers.models.diffusion_gemma")
    tiny_family_config("diffusion_gemma").save_pretrained(tmp_path)
    assert "(diffusion_gemma) does not generate a token at a time" in error(tmp_path, "hi")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _pickle_the_weights(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def _drop_a_tensor(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def _spoil_a_tensor(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"model.norm.weight": torch.full((48,), torch.nan)}, folder / "model.safetensors")


def _ask_for_custom_code(folder):
    (folder / "custom.py").write_text("raise SystemExit('the model ran its own code')")
    edit(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_pickle_the_weights, "model.safetensors"),
        (_drop_a_tensor, "model.norm.weight"),
        (_spoil_a_tensor, "logits are not finite"),
        (_ask_for_custom_code, "custom code"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut off"), "cannot load the weights"),
        (lambda folder: edit(folder / "config.json", vocab_size=300), "embed_tokens.weight has shape"),
        (lambda folder: edit(folder / "config.json", quantization_config={"quant_method": "awq"}), "quant_method"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer that cannot be loaded"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ raise_exception('no') }}"), "chat template"),
        (lambda folder: edit(folder / "config.json", hidden_size="wide"), "hidden_size"),
        (lambda folder: edit(folder / "config.json", num_experts_per_tok=9), "num_experts_per_tok is 9"),
    ],
)
def test_unusable_checkpoints(checkpoint, tmp_path, damage, cause):
    folder = shutil.copytree(checkpoint, tmp_path / "m")
    damage(folder)
    assert cause in error(folder, "hi").replace(str(folder), "")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu(checkpoint):
    assert "cuda" in error(checkpoint, "hi", "--device", "cuda").lower()
