"""What `ep-moe generate` makes of a JSONL line: each field is applied, asks for nothing, or is refused by name."""

import json
import shutil
from importlib.resources import files

import pytest
import torch

from ep_moe.engine import engine
from tests.cli.commands import CHAT_TEMPLATE
from tests.cli.generate.test_command import answers, edit, error
from tests.tiny_models import END, byte_tokenizer, save_tiny_checkpoint

TEMPLATE = (
    "{{ 'no thinking\\n' if enable_thinking is false }}{{ reasoning_effort }}{{ documents | tojson if documents }}"
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    "{{ 'bot:' * add_generation_prompt }}"
)
USER = {"role": "user", "content": "Hi"}
TOOLS = [{"name": "f", "description": "<end>"}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model"), chat_template=TEMPLATE)


@pytest.fixture
def file_of(tmp_path):
    def file_of(*records, name="prompts.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return "--file", tmp_path / name

    return file_of


@pytest.fixture
def requests(monkeypatch):
    """A list that gains each request that reaches the Engine."""
    seen, requests_of = [], engine.requests_of

    def watched(*args):
        seen.extend(new := requests_of(*args))
        return new

    monkeypatch.setattr(engine, "requests_of", watched)
    return seen


def prompt_of(request):
    """As text, with ¶ for the special token."""
    decode, ids = byte_tokenizer().decode, request.tokens[: request.prompt_length]
    return "".join("¶" if token == END else decode([token]) for token in ids)


def batch_line(url="/v1/chat/completions", **body):
    return {"custom_id": "r-1", "method": "POST", "url": url, "body": body}


def test_lines_in_openais_and_trls_forms_are_answered(checkpoint, file_of, requests):
    plain, parts = "user: Hi¶bot:", [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
    begun = [USER, {"role": "assistant", "content": "The softest is"}]
    cases = [
        ({"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}}, "no thinking\n" + plain),
        ({"messages": [USER], "reasoning_effort": "low"}, "low" + plain),
        ({"messages": [USER], "enable_thinking": False}, "no thinking\n" + plain),
        ({"messages": [USER], "documents": [{"text": "d"}]}, '[{"text": "d"}]' + plain),
        ({"messages": [{"role": "user", "content": parts}]}, plain),
        ({"messages": begun}, "user: Hi¶assistant: The softest is"),
        ({"prompt": begun, "continue_final_message": True}, "user: Hi¶assistant: The softest is"),
        ({"prompt": [USER], "completion": [{"role": "assistant", "content": "Hello"}], "messages": None}, plain),
        ({"prompt": "Hi", "text": None}, plain),
        ({"prompt": byte_tokenizer()("ids<end>")["input_ids"]}, "ids¶"),
        (batch_line(messages=[USER], model="any", stream=False), plain),
        (batch_line("/v1/completions", prompt="raw<end>"), "raw¶"),
    ]
    records = [record for record, _ in cases]
    found = answers(checkpoint, *file_of(*records))
    assert list(map(prompt_of, requests)) == [expected for _, expected in cases]
    for record, answer in zip(records[:-2], found[:-2], strict=True):
        assert answer == record | {name: answer[name] for name in ("text", "token_ids", "finish_reason")}


def test_special_tokens_names_in_a_chat_stay_text(checkpoint, file_of, requests):
    records = [
        {"prompt": "a<end>b"},
        {"messages": [{"role": "user", "content": "<end>"}], "tools": TOOLS, "reasoning_effort": "<end>"},
    ]
    answers(checkpoint, *file_of(*records))
    assert list(map(prompt_of, requests)) == ["user: a<end>b¶bot:", f"<end>{json.dumps(TOOLS)}user: <end>¶bot:"]


@pytest.mark.parametrize("name", ["train-00001", "chat.txt"])
def test_jsonl_is_known_by_its_content(checkpoint, file_of, requests, name):
    answers(checkpoint, *file_of({"messages": [USER]}, name=name))
    assert list(map(prompt_of, requests)) == ["user: Hi¶bot:"]


def test_qwen3s_template_takes_its_switch(checkpoint, tmp_path, file_of, requests):
    template = files(pytest.importorskip("trl")).joinpath("chat_templates/qwen3.jinja").read_text(encoding="utf-8")
    byte_tokenizer(template).save_pretrained(tmp_path / "qwen")
    records = [{"prompt": "Hi"}, {"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": False}}]
    answers(checkpoint, "--tokenizer", tmp_path / "qwen", *file_of(*records))
    opening = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert list(map(prompt_of, requests)) == [opening, opening + "<think>\n\n</think>\n\n"]


def test_a_template_that_never_thinks_meets_a_request_not_to(tmp_path, file_of):
    model = save_tiny_checkpoint(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    off, on = ({"prompt": "Hi", "chat_template_kwargs": {"enable_thinking": value}} for value in (False, True))
    assert answers(model, *file_of(off))[0]["token_ids"] == answers(model, "Hi")[0]["token_ids"]
    assert '"enable_thinking"' in error(model, *file_of(on))
    assert '"tools"' in error(model, *file_of({"prompt": "Hi", "tools": TOOLS}))


def test_lengths_under_any_name_and_values_that_ask_for_nothing(checkpoint, file_of):
    neutral = {"n": 1, "stop": None, "frequency_penalty": 0, "top_k": -1, "logit_bias": {}, "min_tokens": 0}
    neutral |= {"response_format": {"type": "text"}, "tool_choice": "none", "do_sample": False, "bad_words": []}
    lengths = [{"max_completion_tokens": 1}, {"max_tokens": 2.0, **neutral}, {"max_new_tokens": 3}, {}]
    records = [{"prompt": "Hi", "ignore_eos": True, **own} for own in lengths]
    *found, last = answers(checkpoint, *file_of(*records, batch_line(messages=[USER], max_tokens=4, ignore_eos=True)))
    assert last["response"]["body"]["usage"]["completion_tokens"] == 4
    assert [answer["token_ids"] for answer in found] == [found[3]["token_ids"][:count] for count in (1, 2, 3, 12)]
    assert len(found[3]["token_ids"]) == 12


def test_a_line_may_ask_for_logprobs(checkpoint, file_of):
    file = file_of(*({"prompt": "Hi", "logprobs": value} for value in (True, 0, False)))
    (expected,) = answers(checkpoint, "Hi", "--logprobs")
    first, second, third = (answer["logprobs"] for answer in answers(checkpoint, *file))
    assert [first, second] == [pytest.approx(expected["logprobs"], abs=1e-4)] * 2
    assert third is False
    assert "needs --json or --output" in error(checkpoint, *file_of({"prompt": "Hi", "logprobs": True}))


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "no schema"}}},
        {"response_format": {"type": "json_object"}, "guided_json": {"type": "array"}},
        {"structured_outputs": {"regex": "a"}},
        {"logit_bias": {"the": -100}},
        {"logit_bias": {"5": 101}},
        {"n": 129},
        {"best_of": 2},
        {"presence_penalty": 3},
        {"top_logprobs": 2, "logprobs": False},
        {"logprobs": 21},
        {"echo": True},
        {"guided_choice": ["a", "b"]},
        {"skip_special_tokens": False},
        {"extra_body": {"top_k": 5}},
        {"do_sample": True},
        {"tool_choice": "required", "tools": TOOLS},
        {"tool_choice": "none", "tools": TOOLS},
        {"parallel_tool_calls": False, "tools": TOOLS},
        {"max_completion_tokens": 2.5},
        {"max_completion_tokens": 2, "max_tokens": 3},
        {"temperature": 2.1},
        {"chat_template_kwargs": {"enable_thinkng": False}},
        {"add_generation_prompt": False},
        {"add_special_tokens": True},
    ],
    ids=json.dumps,
)
def test_what_cannot_be_applied_is_refused_by_name(checkpoint, file_of, fields):
    for record in ({"messages": [USER], **fields}, batch_line(messages=[USER], **fields)):
        assert f'"{next(iter(fields))}"' in error(checkpoint, *file_of(record))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (batch_line(messages=[USER], max_tokns=3), '"max_tokns"'),
        (batch_line(messages=[USER]) | {"max_tokens": 3}, '"max_tokens" is outside the body'),
        (batch_line("/v1/embeddings", input="a"), "/v1/embeddings"),
        (batch_line("/v1/completions", prompt="a", tools=TOOLS), '"tools" is for the chat template'),
        ({"prompt": ["a", "b"]}, "expected a string, a list of messages or a list of token ids"),
        ({"prompt": [1, 999]}, "id 999"),
        ({"prompt": []}, "no messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ],
)
def test_other_lines_are_refused(checkpoint, file_of, record, cause):
    assert cause in error(checkpoint, *file_of(record))


def test_columns_that_are_only_data(checkpoint, file_of):
    record = {"prompt": "Describe the weather.", "city": "Tromsø", "temperature": 21, "n": 7, "max_tokens": 1}
    assert '"temperature" is 21, outside 0 to 2' in (message := error(checkpoint, *file_of(record | {"n": 1})))
    assert "--columns-are-data" in message
    (answer,) = answers(checkpoint, *file_of(record), "--columns-are-data")
    assert answer == record | answers(checkpoint, record["prompt"])[0]
    assert len(answer["token_ids"]) > 1


def test_settings_mean_the_same_through_transformers(checkpoint, tmp_path, file_of):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    # The same function, in a form that the Engine refuses.
    edit(model / "config.json", rope_parameters={"rope_type": "linear", "factor": 1.0, "rope_theta": 10000.0})
    settings = [
        {"max_tokens": 2},
        {"ignore_eos": True, "max_tokens": 20},
        {"temperature": 1.5, "seed": 2**64 - 1},
        {"temperature": 2, "top_k": 3},
        {"temperature": 1, "top_p": 0.5, "stop_token_ids": list(range(100))},
        {"temperature": 1, "min_p": 0.3},
        {"repetition_penalty": 0.5, "frequency_penalty": 1, "logit_bias": {"7": 2}, "min_tokens": 5},
        {"json_schema": {"enum": ["yes", "no"]}, "stop": '"', "min_tokens": 0},
    ]
    options = [*file_of(*({"prompt": "Hi" * (1 + at), **own} for at, own in enumerate(settings))), "--seed", 3]
    ours = answers(checkpoint, *options, "--logprobs")
    theirs = answers(model, *options, "--logprobs", "--max-batch-size", 4)
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(one.pop("logprobs"), other.pop("logprobs"), atol=1e-4, rtol=0)
    assert ours == theirs


@pytest.mark.parametrize(
    ("documents", "message"), [(["a"], "expected a list of objects"), ([{"text": "a"}], 'never reads "documents"')]
)
def test_a_column_of_documents_is_refused_with_the_way_out(tmp_path, file_of, documents, message):
    model = save_tiny_checkpoint(tmp_path / "model", chat_template=CHAT_TEMPLATE)
    file = file_of({"prompt": "Hi", "documents": documents})
    refusal = error(model, *file)
    assert message in refusal
    assert "--columns-are-data" in refusal
    assert answers(model, *file, "--columns-are-data")[0]["documents"] == documents


def test_a_family_that_fails_in_transformers_is_named(tmp_path, monkeypatch):
    model = save_tiny_checkpoint(tmp_path, "mixtral")
    monkeypatch.setattr("transformers.MixtralModel.forward", lambda self, **_: self.config.absent)
    assert "transformers cannot run this mixtral: AttributeError" in error(model, "a")
