"""What `ep-moe generate` writes for samples, scores, bad lines and OpenAI's batch lines."""

import json
import shutil

import pytest
import torch
import transformers

from ep_moe import Engine, SamplingParams
from ep_moe.cli.generate import output
from ep_moe.cli.generate.answers import Collector
from ep_moe.protocol.responses import Responses, Scored
from tests.cli.commands import CHAT_TEMPLATE, json_lines
from tests.cli.generate.test_command import answers, edit, error, generate
from tests.cli.generate.test_lines import USER, batch_line, file_of, requests  # noqa: F401
from tests.engine.test_text import byte_fallback_tokenizer
from tests.tiny_models import byte_tokenizer, save_tiny_checkpoint

# ruff: noqa: F811


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), chat_template=CHAT_TEMPLATE)


def test_options_and_a_lines_fields_ask_for_the_same(checkpoint, tmp_path, file_of, requests):
    schema = {"type": "array", "items": {"type": "boolean"}}
    shared = {"temperature": 1.5, "min_p": 0.01, "n": 2, "seed": 4, "top_logprobs": 2, "stop": "zz"}
    shared |= {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.5}
    flags = [word for name, value in shared.items() for word in (f"--{name.replace('_', '-')}", value)]
    (tmp_path / "schema").write_text(json.dumps(schema))
    flags += ["--logit-bias", '{"5": 3}', "--json-schema", tmp_path / "schema", "--prompt-logprobs"]
    line = {"prompt": "Hi", "logit_bias": {"5": 3}, "prompt_logprobs": True, **shared}
    line["response_format"] = {"type": "json_schema", "json_schema": {"name": "any", "schema": schema}}
    (first,), (second,) = answers(checkpoint, "Hi", *flags), answers(checkpoint, *file_of(line))
    assert second == line | first

    own = {"logit_bias": {5: 3}, "json_schema": schema, "prompt_logprobs": True, "logprobs": True, "max_tokens": 12}
    params = SamplingParams(**shared, **own)
    assert [request.params for request in requests] == [params] * 4
    expected = Engine.from_pretrained(checkpoint, cache_tokens=64).generate([first["prompt_token_ids"]], params)
    assert first["prompt_logprobs"] == pytest.approx(expected[0].prompt_logprobs, abs=1e-4)
    for sample, done in zip(first["samples"], expected, strict=True):
        assert (sample["text"], sample["token_ids"]) == (done.text, done.token_ids)
        assert [list(map(int, top)) for top in sample["top_logprobs"]] == list(map(list, done.top_logprobs))
    assert generate(checkpoint, "Hi", "-n", 2, "--min-tokens", 2).stdout.count("> Hi\n") == 2


def test_bad_lines_keep_their_place_also_in_a_resumed_job(checkpoint, tmp_path, monkeypatch):
    lines = [
        "{torn",
        json.dumps(batch_line(messages=[USER], max_tokens=1)),
        '{"prompt": "a", "id": 7, "json_schema": {"type": "thing"}}',
        '{"prompt": "Hi", "error": "a column", "n": 2, "max_tokens": 2}',
        json.dumps(batch_line("/v1/embeddings", input="a")),
        '{"prompt": "Hi", "ignore_eos": true}',
        '{"prompt": "a", "max_tokens": 100000}',
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    command, add = [checkpoint, "--file", tmp_path / "in.jsonl", "--output", tmp_path / "out"], Collector.add
    with monkeypatch.context() as patch:
        patch.setattr(Collector, "add", lambda self, step: add(self, step) and self._output.written < 5)
        assert "warning: line 1 of" in generate(*command).stderr
    result = generate(*command)
    assert "6 of 7 answers are finished" in result.stderr
    assert result.exit_code == 1 and "for 4 of 7 prompts. line 1 of" in result.stderr.splitlines()[-1]
    found = json_lines((tmp_path / "out").read_text())
    assert [bool(output.error_of(line)) for line in found] == [True, False, True, False, True, False, True]
    assert "not JSON" in found[0]["error"] and "past the model's" in found[6]["error"]
    assert (found[2]["id"], found[2]["finish_reason"], found[3]["error"]) == (7, "error", "a column")
    assert (found[4]["custom_id"], found[4]["response"]["status_code"]) == ("r-1", 400)
    assert found[5]["token_ids"][:2] == found[3]["samples"][1]["token_ids"]
    assert generate(*command[:3]).stdout.startswith("error: line 1 of")


def test_batch_lines_get_openais_output(checkpoint, file_of):
    options = {"max_tokens": 3, "ignore_eos": True}
    chat, text, plain = answers(
        checkpoint,
        *file_of(
            batch_line(messages=[USER], n=2, logprobs=True, top_logprobs=2, **options),
            batch_line("/v1/completions", prompt="hé!", echo=True, logprobs=1, max_tokens=0),
            {"messages": [USER], "logprobs": True, **options},
        ),
    )
    assert list(chat) == ["id", "custom_id", "response", "error"] and chat["id"] != text["id"]
    assert (chat["custom_id"], chat["error"], chat["response"]["status_code"]) == ("r-1", None, 200)
    body, length = chat["response"]["body"], len("user: Hi\nbot:")
    assert (body["object"], [choice["index"] for choice in body["choices"]]) == ("chat.completion", [0, 1])
    assert body["usage"] == {"prompt_tokens": length, "completion_tokens": 6, "total_tokens": length + 6}
    content = body["choices"][1]["logprobs"]["content"]
    assert body["choices"][1]["message"]["content"] == plain["text"]
    assert bytes(byte for entry in content for byte in entry["bytes"]).decode(errors="replace") == plain["text"]
    assert [entry["top_logprobs"][0]["logprob"] for entry in content] == pytest.approx(plain["logprobs"], abs=1e-4)

    (choice,), ids = text["response"]["body"]["choices"], torch.tensor(byte_tokenizer()("hé!")["input_ids"])
    expected = (
        transformers.AutoModelForCausalLM.from_pretrained(checkpoint)(ids[None]).logits[0].log_softmax(1).detach()
    )
    found = choice["logprobs"]
    assert (choice["text"], found["tokens"]) == ("hé!", ["h", r"bytes:\xc3", r"bytes:\xa9", "!"])
    assert (found["text_offset"], found["token_logprobs"][0], found["top_logprobs"][0]) == ([0, 1, 2, 2], None, None)
    assert found["token_logprobs"][1:] == pytest.approx(expected[range(3), ids[1:]].tolist(), abs=1e-4)
    best = [max(top.values()) for top in found["top_logprobs"][1:]]
    assert best == pytest.approx(expected[:3].amax(1).tolist(), abs=1e-4)


def test_a_token_is_spelt_with_its_space_or_as_its_byte():
    found = Responses(byte_fallback_tokenizer(), "").text_logprobs([Scored(id, 0.0, None) for id in (1, 0, 3, 0xE6)])
    assert found["tokens"] == [" yes", " ", "<s>", r"bytes:\xe6"]


def test_the_models_defaults_yield_to_options_and_lines(checkpoint, tmp_path, file_of, requests):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    edit(model / "generation_config.json", do_sample=True, temperature=0.6, top_k=20, top_p=0.9, repetition_penalty=1.1)
    answers(model, "a", *file_of({"prompt": "b", "temperature": 2}), "--model-defaults", "--top-k", 0)
    found = [(own.temperature, own.top_k, own.top_p, own.repetition_penalty) for own in (r.params for r in requests)]
    assert found == [(0.6, 0, 0.9, 1.1), (2, 0, 0.9, 1.1)]
    edit(model / "generation_config.json", num_beams=2)
    assert '"num_beams" is 2' in error(model, "a", "--model-defaults")


@pytest.mark.parametrize(
    "options",
    [["--json-schema", "absent"], ["--json-schema", "{"], ["--logit-bias", "5"], ["--max-new-tokens", 0], ["-n", 0]],
)
def test_bad_options_are_usage_errors(checkpoint, options):
    assert generate(checkpoint, "a", *options).exit_code == 2
