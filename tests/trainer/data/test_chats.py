"""Chats and completions as lines of a data set: their fields, their length, and what the corpus counts."""

# ruff: noqa: RUF001, F811 (DeepSeek's tokens, and a fixture)

import json

import pytest

from tests.hf.chat.chats import LOOP, PROMPT, answer, tool, under, user, with_call  # noqa: F401 (a fixture)
from tests.tiny_models import END


def test_a_long_chat_is_cut_at_the_end_or_skipped(under):
    reader = under(LOOP + PROMPT)
    chats = [[user(), answer("a" * 99)], [user("u" * 99), answer()], [user(), answer()], [user(), answer(weight=0)]]
    corpus = reader.corpus(*({"messages": chat} for chat in chats), {"text": "t" * 99}, seq_len=40)
    assert corpus.chunks[:, 2].tolist() == [40, 27, 40, 40, 19]
    assert corpus.tokens(0).tolist()[-19:] == reader.tokenizer.encode("a" * 19)
    assert (corpus.cut, corpus.skipped) == (1, 2)
    with pytest.raises(ValueError, match="no chat has a target within"):
        reader.corpus({"messages": chats[1]}, seq_len=40)


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        ("qwen3", ["<|im_end|>"]),
        ("gptoss", ["<|call|>", "<|return|>"]),
        ("glm4moe", ["<|observation|>", "<|user|>"]),
        ("gemma4", ["<turn|>", "<|tool_response>"]),
        ("deepseekv3_v3", ["<｜end▁of▁sentence｜>"]),
    ],
)
def test_the_corpus_knows_where_generation_must_stop(under, template, stops):
    reader = under(template)
    corpus = reader.corpus({"messages": [*with_call(), user(), answer()]})
    assert sorted(reader.tokenizer.convert_ids_to_tokens(corpus.stop_token_ids)) == stops


def test_what_a_template_omits_by_design_is_counted(under):
    thoughtful = {"messages": [user(), answer(reasoning_content="Hm.")] * 2, "tools": [tool()]}
    corpus = under("deepseekv3").corpus(thoughtful, thoughtful, {"messages": [user(), answer()]})
    assert corpus.left_out == {'"tools"': 2, "the reasoning of earlier turns": 2}


def test_only_the_completion_is_a_target(under):
    reader = under(LOOP + PROMPT)
    assert reader.targets(prompt="a<end>", completion=" b") == [" b<end>"]
    assert reader.tokens(prompt="a<end>", completion=" b").count(~END) == 0
    assert reader.targets(prompt=[user(), answer("5"), user()], completion=[answer("4")]) == ["4<end>"]


def test_a_line_as_datasets_writes_it(under):
    messages = with_call(arguments={"side": "north", "depth": None})
    nulls = {"tool_calls": None, "reasoning_content": None, "weight": None, "name": None}
    tools = [tool(side={"type": "string", "enum": None}, depth=None)]
    record = {"messages": [nulls | message for message in messages], "text": None, "prompt": "Hi.", "id": 7}
    clean = under("qwen3").tokens(with_call(), tools=[tool(side={"type": "string"})])
    assert under("qwen3").tokens(**record, tools=tools, chat_template_kwargs=None) == clean
    assert under("qwen3").tokens(**record, tools=json.dumps(tools)) == clean


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {"chat_template_kwargs": {"enable_thinking": False}},
            '"enable_thinking", which the chat template never reads',
        ),
        ({"chat_template_kwargs": {"messages": []}}, "which the chat itself sets"),
        ({"tools": "[{"}, '"tools" is a string that is not JSON'),
        ({"system": "Be brief."}, '"system" would have no effect'),
        ({"images": ["a.png"]}, "only text"),
        ({"prompt": "a", "completion": "b"}, "expected an object with one of"),
        ({"messages": None, "prompt": "a", "completion": [answer()]}, "must both be strings"),
        ({"messages": None, "prompt": "a", "completion": "b", "label": False}, '"label" is false'),
        ({"messages": None, "prompt": "a", "completion": "b", "tools": [tool()]}, '"tools" needs'),
        ({"messages": None, "text": "a", "tools": [tool()]}, '"tools" needs'),
        ({"messages": None, "prompt": "a", "chosen": "b", "rejected": "c"}, "but it has .*'chosen'"),
        ({"messages": [user(), answer(weight=0.5)]}, "message 2 has the weight 0.5"),
        ({"messages": [user(), answer(train=False)]}, 'message 2 has "train"'),
        ({"messages": [user(), answer(function_call={"name": "f"})]}, 'message 2 has "function_call"'),
        ({"messages": [user(), answer(thinking="a", reasoning="b")]}, "message 2 has the reasoning"),
        ({"messages": [user([{"type": "image_url"}]), answer()]}, "message 1 has the part"),
        ({"messages": with_call(arguments="north")}, '"arguments" of tool call 1 of message 2 is a string that is not'),
    ],
)
def test_a_field_is_applied_or_refused(under, record, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        under(LOOP + PROMPT).tokens(**{"messages": [user(), answer()]} | record)


@pytest.mark.parametrize(
    "columns", [{"system": "Be brief."}, {"weight": 1.0}, {"prompt": "Hi.", "completion": "Yes."}], ids=str
)
def test_columns_that_repeat_the_chat_are_the_users_own(under, columns):
    messages = [{"role": "system", "content": "Be brief."}, user(), answer()]
    assert under(LOOP + PROMPT).tokens(messages, **columns) == under(LOOP + PROMPT).tokens(messages)
