"""What clients get by default under published chat templates: a request, a scripted answer, and the next request."""

import asyncio
import functools
import json
import pickle

import pytest

from ep_moe import SamplingParams
from ep_moe.engine.requests import samples_of
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.protocol.parsing import Template, own_template
from ep_moe.protocol.responses import Responses
from ep_moe.server.errors import ApiError
from ep_moe.server.messages import Model, Output
from ep_moe.server.settings import Settings
from tests.hf.chat.oracle import FOLDER
from tests.server.serving import CHAT, TEXT
from tests.tiny_models import byte_tokenizer

answers = pytest.importorskip("ep_moe.server.answers", exc_type=ModuleNotFoundError)
requests = pytest.importorskip("ep_moe.server.requests")

CONTEXT = 4096
CHATML = "<|im_end|> <|im_start|>"
SPECIAL = {  # the first ends an answer
    "gptoss": "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
    "glm4moe": "<|user|> <|observation|> <|assistant|> <|system|>",
    "gemma4": '<turn|> <|tool_response> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <tool_response|>',
}
USER = {"role": "user", "content": "Hi"}
PARAMETERS = {"type": "object", "properties": {"code": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "run-it", "parameters": PARAMETERS}}]
ARGUMENTS = {"code": "  12\n", "n": 3}
JSON = json.dumps(ARGUMENTS)
HERMES = f'<tool_call>\n{{"name": "run-it", "arguments": {JSON}}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=run-it>\n<parameter=code>\n  12\n\n</parameter>\n<parameter=n>\n3\n</parameter>\n"
    "</function>\n</tool_call>"
)
GLM = "<arg_key>code</arg_key>\n<arg_value>  12\n</arg_value>\n<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n"
ANALYSIS, NEXT = "<|channel|>analysis<|message|>Hm.", "<|end|><|start|>assistant"
FINAL = f"{ANALYSIS}{NEXT}<|channel|>final<|message|>"
# What precedes the content, and a call behind it.
WRITTEN = {
    "qwen3": ("<think>\nHm.\n</think>\n\n", f"\n{HERMES}<|im_end|>"),
    "qwen3_6": ("Hm.\n</think>\n\n", f"\n\n{XML}<|im_end|>"),
    "glm4moe": ("\n<think>Hm.</think>\n", f"\n<tool_call>run-it\n{GLM}</tool_call><|observation|>"),
    "gemma4": (
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:run-it{code:<|"|>  12\n<|"|>,n:3}<tool_call|><|tool_response>',
    ),
    "gptoss": (
        FINAL.replace("final", "commentary"),
        f"{NEXT}<|channel|>commentary to=functions.run-it <|constrain|>json<|message|>{JSON}<|call|>",
    ),
}


@functools.cache
def served(name):
    if not (path := FOLDER / f"{name}.jinja").exists():
        pytest.skip("trl lacks this chat template")
    tokenizer, special = byte_tokenizer(path.read_text(encoding="utf-8")), SPECIAL.get(name, CHATML).split()
    tokenizer.add_special_tokens({"additional_special_tokens": special, "bos_token": "<bos>"})
    ends = tokenizer.convert_tokens_to_ids(special[: 2 if name in SPECIAL else 1])
    vocabulary = Vocabulary(len(tokenizer), tuple(ends), tokenizer)
    template = Template(own_template(vocabulary), vocabulary)
    settings = Settings(
        host="", port=0, model_name="m", key_is_waived=False, max_body_bytes=1, max_queue=128, client_timeout=1,
        shutdown_timeout=1,
    )  # fmt: skip
    model = Model(pickle.dumps(vocabulary), SamplingParams())
    return vocabulary, template, requests.RequestReader(model, CONTEXT, settings, template.has_calls)


def read(name, url=CHAT, **body):
    return asyncio.run(served(name)[2].read(url, json.dumps(body).encode()))


def prompt_of(name, *messages, **body):
    return served(name)[0].tokenizer.decode(read(name, messages=messages, **body).prompts[0][0])


def message_of(name, written, spelt="", ending="", **body):
    """If the model writes these three, and `spelt` in ordinary tokens."""
    (vocabulary, template, _), request = served(name), read(name, **{"messages": [USER]} | body)
    parts = (written, False), (spelt, True), (ending, False)
    tokens = [each for text, split in parts for each in vocabulary.tokenizer.encode(text, split_special_tokens=split)]
    (sample,), outputs = samples_of(0, "", *request.prompts[0], vocabulary, CONTEXT), []
    for token in tokens:
        sample.add(token, -1.0)
        text = sample.latest(sample.completion() if sample.finish_reason else None).text
        outputs.append(Output(0, 0, token, text, finish_reason=sample.finish_reason))
    assert sample.finish_reason == "stop"
    answer = answers.Answer(request, "m", Responses(vocabulary.tokenizer, "m"), template)
    return json.loads(answer.body({0: outputs}))["choices"][0]["message"]


@pytest.mark.parametrize("stop", [[], ["<|", "|>x"]], ids=["", "stop"])
@pytest.mark.parametrize("name", WRITTEN)
def test_the_reasoning_is_split_off_and_the_answer_keeps_its_spaces(name, stop):
    opening, end = FINAL if name == "gptoss" else WRITTEN[name][0], SPECIAL.get(name, CHATML).split()[0]
    message = message_of(name, f"{opening}  a <think> b\n{end}", stop=[text + "never" for text in stop])
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "  a <think> b\n")


@pytest.mark.parametrize("name", WRITTEN)
def test_a_call_is_read_and_can_be_sent_back(name):
    message = message_of(name, "Wait.".join(WRITTEN[name]), tools=TOOLS)
    (call,) = message["tool_calls"]
    assert (message["reasoning_content"], message["content"]) == ("Hm.", "Wait.")
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("run-it", ARGUMENTS)
    result = {"role": "tool", "tool_call_id": call["id"], "content": [{"type": "text", "text": "It ran"}]}
    prompt = prompt_of(name, USER, message, result, tools=TOOLS)
    assert "Wait." in prompt and "It ran" in prompt


def test_a_call_of_one_of_gpt_oss_s_own_tools_is_not_lost():
    written = f"{ANALYSIS}{NEXT}<|channel|>analysis to=browser.open code<|message|>{JSON}<|call|>"
    (call,) = message_of("gptoss", written, tools=TOOLS)["tool_calls"]
    assert call["function"] == {"name": "browser.open", "arguments": JSON}


def test_a_quoted_special_token_is_text():
    quoted = f"{NEXT} to=functions.run-it<|channel|>commentary<|message|>{{}}<|call|> is a call"
    message = message_of("gptoss", FINAL, quoted, "<|return|>", tools=TOOLS)
    assert (message["content"], message.get("tool_calls")) == (quoted, None)


@pytest.mark.parametrize("before", ["", "Wait.\n"])
def test_a_call_with_a_broken_argument_is_content(before):
    broken = before + XML.replace("3\n</parameter>", "3")
    message = message_of("qwen3_6", f"</think>{broken}<|im_end|>", tools=TOOLS)
    assert (message["content"], message.get("tool_calls")) == (broken, None)


def test_a_client_gets_no_more_calls_than_it_allows():
    written = f"{HERMES}\n{HERMES}<|im_end|>"
    both = message_of("qwen3", written, tools=TOOLS)
    assert (both["content"], len(both["tool_calls"])) == (None, 2)
    assert len(message_of("qwen3", written, tools=TOOLS, parallel_tool_calls=False)["tool_calls"]) == 1
    for body in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert message_of("qwen3", written, **body)["content"] == f"{HERMES}\n{HERMES}"
        assert "run-it" not in prompt_of("qwen3", USER, **body)


def test_results_follow_the_order_of_their_calls():
    calls = [{"id": key, "type": "function", "function": {"name": "f", "arguments": "{}"}} for key in "AB"]
    results = [{"role": "tool", "tool_call_id": key, "content": f"for {key}"} for key in "BA"]
    prompt = prompt_of("qwen3", USER, {"role": "assistant", "content": None, "tool_calls": calls}, *results)
    assert prompt.index("for A") < prompt.index("for B")


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss"])
def test_developer_messages(name):
    one, other = {"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}
    assert prompt_of(name, other, USER) == prompt_of(name, other | {"role": "system"}, USER)
    assert prompt_of(name, one, other, USER) == prompt_of(name, one | {"content": "One.\n\nTwo."}, USER)


def test_json_begins_where_an_answer_would():
    wanted = {"response_format": {"type": "json_object"}}
    assert prompt_of("qwen3_6", USER, **wanted) == prompt_of("qwen3_6", USER, enable_thinking=False)
    assert prompt_of("gptoss", USER, **wanted).endswith("<|start|>assistant<|channel|>final<|message|>")


def test_a_small_body_cannot_ask_for_a_huge_echo():
    body = {"prompt": "a" * 1000, "echo": True, "logprobs": 20}
    assert read("qwen3", TEXT, **body, n=64).echoed
    with pytest.raises(ApiError, match="would list 2,688,000 tokens"):
        read("qwen3", TEXT, **body, n=128)
