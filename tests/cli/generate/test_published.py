"""Tokenizers and generation configs as gpt-oss, Gemma 4 and Qwen3.5 publish them."""

import json

import pytest
from tokenizers import processors

from ep_moe import SamplingParams
from ep_moe.engine import runner, samples
from tests.cli.commands import CHAT_TEMPLATE
from tests.cli.generate.test_command import answers, edit
from tests.cli.generate.test_lines import USER, batch_line, file_of  # noqa: F401
from tests.models.tiny import engine_of, model_of
from tests.tiny_models import END, byte_tokenizer

# ruff: noqa: F811

HARMONY = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = {"name": "f.g", "arguments": '{"a": 1}'}


def save(folder, family, tokenizer):
    model_of(family, vocab_size=len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    tokenizer = byte_tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}<|start|>assistant")
    tokenizer.add_special_tokens({"additional_special_tokens": HARMONY})
    folder = save(tmp_path_factory.mktemp("model"), "gpt_oss", tokenizer)
    edit(folder / "generation_config.json", eos_token_id=tokenizer.convert_tokens_to_ids(HARMONY[-2:]))
    return folder, tokenizer


@pytest.fixture
def answer_with(gpt_oss, file_of, monkeypatch):
    """The command's answer to a line, if gpt-oss writes that text. Its layers need not run for that."""
    folder, tokenizer = gpt_oss

    def answer_with(line, written):
        script = iter(tokenizer(written)["input_ids"])

        def launch(self, chunks, decodes):
            ids = self._latest.new_tensor([next(script, END)]).cpu()
            return samples.Samples([chunks[0].request], ids, ids * 0.0, None, ids)

        monkeypatch.setattr(runner.Runner, "launch", launch)
        monkeypatch.setattr("ep_moe.engine.build.cache_budget", lambda *_: 2**26)  # its trial steps would take tokens
        return answers(folder, *file_of(line))[0]

    return answer_with


def test_a_text_keeps_the_markers_of_its_channels(answer_with):
    written = f"{THOUGHT}<|channel|>final<|message|>Hi"
    assert answer_with({"prompt": "a", "max_tokens": 60}, written + "<|return|>")["text"] == written


@pytest.mark.parametrize(
    ("written", "content", "calls"),
    [
        ("<|channel|>final<|message|>Hé<|return|>", "Hé", []),
        ('<|channel|>commentary to=functions.f.g <|constrain|>json<|message|>{"a":1}<|call|>', None, [CALL]),
        (' to=functions.f.g<|channel|>commentary json<|message|>{"a":1}<|call|>', None, [CALL]),
    ],
)
def test_a_batch_line_gets_content_reasoning_and_calls_apart(answer_with, written, content, calls):
    answer = answer_with(batch_line(messages=[USER], max_tokens=90), THOUGHT + written)
    (choice,) = answer["response"]["body"]["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("Hm.", content)
    assert [call["function"] for call in choice["message"].get("tool_calls", ())] == calls
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("tokenizer_adds_it", [False, True])
def test_gemmas_text_opens_with_one_bos_token(tmp_path, file_of, tokenizer_adds_it):
    tokenizer = byte_tokenizer(CHAT_TEMPLATE)
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    ids, bos = tokenizer("ab")["input_ids"], tokenizer.bos_token_id
    if tokenizer_adds_it:  # the base model's does
        adding = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", bos)])
        tokenizer.backend_tokenizer.post_processor = adding
    folder = save(tmp_path / "model", "gemma4_text", tokenizer)
    (done,) = engine_of(folder, "cpu").generate(["ab"], SamplingParams(max_tokens=1))
    assert done.prompt_token_ids == [bos, *ids]

    options = {"prompt": "ab", "echo": True, "logprobs": 0, "max_tokens": 0}
    lines = (batch_line("/v1/completions", **options, add_special_tokens=add) for add in (True, False))
    found = [line["response"]["body"]["choices"][0]["logprobs"] for line in answers(folder, *file_of(*lines))]
    assert [each["tokens"] for each in found] == [["<bos>", "a", "b"], ["a", "b"]]
    assert [each["text_offset"] for each in found] == [[0, 0, 1], [0, 1]]


def test_the_tokenizers_eos_token_ends_an_answer_too(tmp_path):
    """Qwen3.5's config.json names the end of a document, and its tokenizer the end of a turn."""
    folder = save(tmp_path, "olmoe", byte_tokenizer())
    edit(folder / "config.json", eos_token_id=3)
    (folder / "generation_config.json").unlink()
    for end in (3, END):
        (answer,) = answers(folder, "a", "--logit-bias", json.dumps({end: 100}))
        assert (answer["token_ids"], answer["finish_reason"]) == ([end], "stop")


def test_json_begins_in_the_final_channel(gpt_oss, file_of):
    folder, tokenizer = gpt_oss
    line = {"messages": [USER], "json_schema": {"type": "object"}, "prompt_logprobs": True, "max_tokens": 1}
    (answer,) = answers(folder, *file_of(line))
    assert tokenizer.decode(answer["prompt_token_ids"]).endswith("assistant<|channel|>final<|message|>")
