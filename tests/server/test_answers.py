"""Tool calls and reasoning, from answers that no tiny model would write, against transformers and openai's types."""

import json

import pytest

from ep_moe import SamplingParams
from ep_moe.engine.requests import samples_of
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.protocol.parsing import Template, check_template, own_template
from ep_moe.protocol.responses import Responses
from ep_moe.server.messages import Output
from tests.cli.generate.test_published import HARMONY, THOUGHT
from tests.tiny_models import END, byte_tokenizer

answers = pytest.importorskip("ep_moe.server.answers", exc_type=ModuleNotFoundError)
chat = pytest.importorskip("openai.types.chat")
streaming = pytest.importorskip("openai.lib.streaming.chat")

CALLS = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
TEMPLATE = {
    "start_anchor": "bot:",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": CALLS | {"transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<end>", "repeats": True, "join": ""},
    },
}
CALL = '<call>{"name": "f", "arguments": {"city": "Zürich"}}</call>'
PARSED = {"name": "f", "arguments": '{"city": "Zürich"}'}


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>", "<call>", "<other>"]})
    return Vocabulary(len(tokenizer), (END,), tokenizer)


def choice_of(vocabulary, prompt, written, template=TEMPLATE, **options):
    """If the model writes that. A stream, token by token, must add up to the same."""
    prompt, tokens = (vocabulary.tokenizer(text)["input_ids"] for text in (prompt, written))
    params = SamplingParams(max_tokens=len(tokens), **options)
    (sample,), outputs = samples_of(0, "", prompt, params, vocabulary, 1000), []
    while sample.finish_reason is None:
        sample.add(tokens[len(outputs)], -1.0)
        token = sample.latest(sample.completion() if sample.finish_reason else None)
        outputs.append(Output(0, 0, token.token_id, token.text, finish_reason=sample.finish_reason))

    def answer(stream):
        request = answers.Request(True, [(prompt, params)], None, None, stream, False)
        return answers.Answer(request, "m", Responses(vocabulary.tokenizer, "m"), Template(template, vocabulary))

    whole = chat.ChatCompletion.model_validate_json(answer(False).body({0: outputs}), strict=True)
    stream, state = answer(True), streaming.ChatCompletionStreamState()
    for chunk in filter(None, (stream.chunks({0: [output]}) for output in outputs)):
        state.handle_chunk(chat.ChatCompletionChunk.model_validate_json(chunk.removeprefix(b"data: "), strict=True))
    summaries = []
    for choice in (whole.choices[0], state.current_completion_snapshot.choices[0]):
        calls = [call.function.model_dump(include={"name", "arguments"}) for call in choice.message.tool_calls or ()]
        reasoning = getattr(choice.message, "reasoning_content", None)
        summaries.append((reasoning, choice.message.content or "", calls, choice.finish_reason))
    assert summaries[0] == summaries[1]
    return summaries[0]


@pytest.mark.parametrize(
    ("prompt", "written"),
    [
        ("bot:", "<think>\nÉ, so\n\nyes </think>\n\nThe answer.\n<end>"),
        ("bot:<think>old</think>a user: bot:<think>\n", "opened by the prompt</think>Hi<end>"),
        ("bot:", f"Let me look.\n{CALL}\n{CALL}<end>"),
        ("bot:", f"{CALL}<end>"),
        ("bot:", "a < b </c><end>"),
    ],
)
def test_a_message_is_the_one_that_transformers_reads(vocabulary, prompt, written):
    message = vocabulary.tokenizer.parse_response(written, TEMPLATE, prefix=prompt)
    calls = [call["function"] for call in message.get("tool_calls", ())]
    calls = [call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in calls]
    expected = message.get("thinking"), message.get("content", ""), calls, "tool_calls" if calls else "stop"
    assert choice_of(vocabulary, prompt, written) == expected


@pytest.mark.parametrize(
    ("written", "options", "expected"),
    [
        ('Hm <call>{"name": oops}</call> on<end>', {}, (None, 'Hm {"name": oops}</call> on', [], "stop")),
        ('<call>{"name": "f", "args": {}}</call><end>', {}, (None, '{"name": "f", "args": {}}</call>', [], "stop")),
        (CALL + '<call>{"name": "g"}', {}, (None, '{"name": "g"}', [PARSED], "length")),
        ('<call>{"name": "g"}!<end>', {"stop": "!"}, (None, '{"name": "g"}', [], "stop")),
        ("<think>cut off", {}, ("cut off", "", [], "length")),
        ("<think>a#</think>b##c<end>", {"stop": "##"}, ("a#", "b", [], "stop")),
        ("a<other>b<end>", {}, (None, "ab", [], "stop")),
    ],
)
def test_what_is_cut_off_or_malformed_is_text(vocabulary, written, options, expected):
    assert choice_of(vocabulary, "bot:", written, **options) == expected


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("<|channel|>final<|message|>Go to=a<|return|>", ("Go to=a", [], "stop")),
        ("<|channel|>final<|message|>Cut", ("Cut", [], "length")),
        ('<|channel|>commentary to=functions.f json<|message|>{"city":"Zürich"}<|call|>', ("", [PARSED], "tool_calls")),
        ("<|channel|>analysis to=python <|message|>1+<|call|>", ("assistantanalysis to=python 1+", [], "stop")),
    ],
)
def test_harmony_needs_no_template_from_the_tokenizer(written, expected):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": HARMONY})
    vocabulary = Vocabulary(len(tokenizer), tuple(tokenizer.convert_tokens_to_ids(HARMONY[-2:])), tokenizer)
    found = choice_of(vocabulary, "<|start|>assistant", THOUGHT + written, own_template(vocabulary))
    assert found == ("Hm.", *expected)


def test_a_continued_message_keeps_its_space(vocabulary):
    assert choice_of(vocabulary, "bot:It is", " blue<end>") == (None, " blue", [], "stop")


def test_json_is_content_even_where_the_prompt_opens_the_reasoning(vocabulary):
    pytest.importorskip("llguidance")
    assert choice_of(vocabulary, "bot:<think>", "true", json_schema={"type": "boolean"}) == (None, "true", [], "stop")


def test_a_template_with_a_field_that_would_be_lost_is_refused():
    check_template(TEMPLATE)
    with pytest.raises(ValueError, match='the field "sources"'):
        check_template(TEMPLATE | {"fields": {"sources": {"open": "["}}})
