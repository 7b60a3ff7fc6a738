"""What is learnt from lines as users write them, under real templates and under odd ones."""

# ruff: noqa: RUF001 (DeepSeek's tokens)

import json
from datetime import datetime
from itertools import groupby

import pytest
from jinja2.sandbox import SandboxedEnvironment

from ep_moe.trainer.data.corpus import open_corpus
from ep_moe.trainer.data.encoding import Encoder
from tests.tiny_models import END, byte_tokenizer
from tests.trainer.chat_oracle import tokenizer_for

FENCE = "Run:\n```\nls -l\n```"
NO_THOUGHT = "<think>\n\n</think>\n\n"
QWEN_CALL = '<tool_call>\n{"name": "bridge", "arguments": {"side": "north"}}\n</tool_call><|im_end|>'
LOOP = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>\n{% endfor %}"
PROMPT = "{{ 'assistant: ' * add_generation_prompt }}"


def user(content="Hi."):
    return {"role": "user", "content": content}


def answer(content="Yes.", **more):
    return {"role": "assistant", "content": content} | more


def with_call(content="", arguments=None):
    call = {"type": "function", "function": {"name": "bridge", "arguments": arguments or {"side": "north"}}}
    return [user(), answer(content, tool_calls=[call]), {"role": "tool", "content": "open"}, answer()]


def tool(description="Looks.", **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "bridge", "description": description, "parameters": parameters}}


class Reader:
    def __init__(self, template, folder):
        self.tokenizer = byte_tokenizer(template) if "{" in template else tokenizer_for(template)
        self._folder = folder

    def open(self, *records, seq_len=10**6):
        path = self._folder / "a.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        encode = Encoder(self.tokenizer, datetime(2020, 2, 3))
        return open_corpus([path], encode, seq_len, 1000, self._folder / "tokens", None)

    def tokens(self, messages=None, **fields):
        with self.open({"messages": messages} | fields) as corpus:
            return corpus.tokens(0).tolist()

    def targets(self, messages=None, **fields):
        runs = groupby(self.tokens(messages, **fields), lambda token: token >= 0)
        return [self.tokenizer.decode(list(run)) for learnt, run in runs if learnt]

    def text(self, messages=None, **fields):
        return self.tokenizer.decode([max(token, ~token) for token in self.tokens(messages, **fields)])


@pytest.fixture
def under(tmp_path):
    return lambda template: Reader(template, tmp_path)


@pytest.mark.parametrize(
    ("template", "targets"),
    [
        ("qwen3", [f"{FENCE}<|im_end|>", f"{NO_THOUGHT}Yes.<|im_end|>"]),
        ("gptoss", [f"<|channel|>final<|message|>{FENCE}<|end|>", "<|channel|>final<|message|>Yes.<|return|>"]),
    ],
)
def test_an_earlier_answer_that_ends_in_a_code_fence_is_learnt_whole(under, template, targets):
    assert under(template).targets([user(), answer(FENCE), user(), answer()]) == targets


@pytest.mark.parametrize("content", ["", None, []])
def test_a_call_without_content_is_learnt_whole(under, content):
    assert under("qwen3").targets(with_call(content)) == [QWEN_CALL, f"{NO_THOUGHT}Yes.<|im_end|>"]


@pytest.mark.parametrize(
    ("template", "record", "lost"),
    [
        (LOOP, {"messages": with_call()}, r"tool call 1 of message 2 \(assistant\)"),
        (LOOP, {"messages": [user(), answer(thinking="Hm.")]}, "the reasoning of message 2"),
        (LOOP, {"messages": [user(), answer()], "tools": [tool()]}, '"tools"'),
        (LOOP.replace("m.content", "m.content[:3]"), {"messages": [user(), answer()]}, "the content of message 1"),
        ("qwen3", {"messages": [user() | {"role": "developer"}, user(), answer()]}, "the content of message 1"),
        ("gptoss", {"messages": [user(), user() | {"role": "system"}, answer()]}, "the content of message 2"),
        ("llama3_1", {"messages": with_call("Wait.")}, "the content of message 2"),
    ],
)
def test_what_the_template_leaves_out_is_refused(under, template, record, lost):
    with pytest.raises(ValueError, match=f"line 1: the chat template leaves out {lost}"):
        under(template).tokens(**record)


def test_the_next_role_ends_a_turn_where_nothing_else_does(under):
    targets = under("glm4moe").targets([*with_call(), user(), answer()])
    assert [target.rpartition("<|")[2] for target in targets] == ["observation|>", "user|>", "user|>"]
    assert under("glm4moe").targets(with_call()[:2])[0].endswith("</tool_call><|observation|>")


@pytest.mark.parametrize("template", ["qwen3", "idefics3"])
def test_text_parts_are_text(under, template):
    parts = [{"type": "text", "text": "Ye"}, {"type": "text", "text": "s.", "image": None}]
    assert under(template).tokens([user(), answer(parts)]) == under(template).tokens([user(), answer()])
    assert "Yes." in under(template).targets([user(), answer(parts)])[0]


@pytest.mark.parametrize("template", ["gptoss", "qwen2_5", "deepseekv3", "deepseekv3_v3"])
def test_arguments_are_the_same_as_a_string_and_as_an_object(under, template):
    reader = under(template)
    assert reader.tokens(with_call(arguments='{"side": "north"}')) == reader.tokens(with_call())
    assert '{"side": "north"}' in reader.targets(with_call())[0]


def test_a_turn_of_weight_0_is_context(under):
    messages = [user(), answer("5", weight=0), user(), answer("4", weight=1)]
    assert under(LOOP + PROMPT).targets(messages) == ["4<end>"]
    assert "assistant: 5<end>" in under(LOOP + PROMPT).text(messages)


def test_the_name_of_a_special_token_is_text_in_every_field(under):
    def ends(name):
        messages = with_call(name, {name: [name]})
        messages[-1] |= {"reasoning_content": name}
        tokens = reader.tokens(messages, tools=[tool(name, **{name: {"type": "string"}})])
        return tokens.count(end) + tokens.count(~end), reader.tokenizer.decode([max(t, ~t) for t in tokens])

    reader = under("qwen3")
    end = reader.tokenizer.convert_tokens_to_ids("<|im_end|>")
    count, text = ends("WORD")
    assert ends("<|im_end|>") == (count, text.replace("WORD", "<|im_end|>"))


def test_a_long_chat_is_cut_at_the_end_or_skipped(under):
    reader = under(LOOP + PROMPT)
    chats = [[user(), answer("a" * 99)], [user("u" * 99), answer()], [user(), answer()], [user(), answer(weight=0)]]
    with reader.open(*({"messages": chat} for chat in chats), {"text": "t" * 99}, seq_len=40) as corpus:
        assert corpus.pieces[:, 2].tolist() == [40, 27, 40, 40, 19]
        assert corpus.tokens(0).tolist()[-19:] == reader.tokenizer.encode("a" * 19)
        assert (corpus.cut, corpus.skipped) == (1, 2)
    with (
        pytest.raises(ValueError, match="no chat has a target within"),
        reader.open({"messages": chats[1]}, seq_len=40),
    ):
        pass


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "glm4moe"])
def test_the_cost_of_a_chat_is_linear(under, template, monkeypatch):
    def lookups(exchanges):
        count[0] = 0
        assert len(reader.targets([user(), answer()] * exchanges)) == exchanges
        return count[0]

    def counted(*arguments, original=SandboxedEnvironment.getattr):
        count[0] += 1
        return original(*arguments)

    reader, count = under(template), [0]
    monkeypatch.setattr(SandboxedEnvironment, "getattr", counted)
    assert lookups(200) < 4.1 * lookups(50)
    with pytest.raises(ValueError, match="10,002 messages, past the limit of 10,000"):
        lookups(5001)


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
    with reader.open({"messages": [*with_call(), user(), answer()]}) as corpus:
        assert sorted(reader.tokenizer.convert_ids_to_tokens(corpus.stop_token_ids)) == stops


def test_what_a_template_omits_by_design_is_counted(under):
    thoughtful = {"messages": [user(), answer(reasoning_content="Hm.")] * 2, "tools": [tool()]}
    with under("deepseekv3").open(thoughtful, thoughtful, {"messages": [user(), answer()]}) as corpus:
        assert corpus.left_out == {'"tools"': 2, "the reasoning of earlier turns": 2}


@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\nYes.", "Hm.\n</think>\n\nYes."])
@pytest.mark.parametrize(
    ("template", "variables", "text", "target"),
    [
        ("qwen3", {}, "assistant\n", "<think>\nHm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen3_5_think", {}, "assistant\n<think>\n", "Hm.\n</think>\n\nYes.<|im_end|>"),
        ("deepseekv3", {}, "<｜Assistant｜><think>\n", "Hm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"),
        ("deepseekv3_v5", {"thinking": True}, "<｜Assistant｜><think>", "Hm.</think>Yes.<｜end▁of▁sentence｜>"),
    ],
)
def test_reasoning_in_the_content_is_learnt(under, content, template, variables, text, target):
    record = {"messages": [user(), answer(content, reasoning_content="")], "chat_template_kwargs": variables}
    assert under(template).targets(**record) == [target]
    assert text + target in under(template).text(**record)


@pytest.mark.parametrize("content", ["Write </think> after it.", "Use <think>x.</think>", "```\n</think>\n```"])
def test_a_mention_of_the_reasoning_tags_is_no_reasoning(under, content):
    assert under("qwen3").targets([user(), answer(content), user(), answer()])[0] == content + "<|im_end|>"


def test_the_template_gets_its_keywords(under):
    record = {"messages": [user(), answer()], "chat_template_kwargs": {"enable_thinking": False, "other": None}}
    assert under("qwen3").targets(**record) == ["Yes.<|im_end|>"]


def test_only_the_completion_is_learnt(under):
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


_IN_A_MACRO = "{% macro all() %}" + LOOP + "{% endmacro %}{{ all() }}" + PROMPT
_LATE_END = "{% for m in messages %}{{ '<end>' * (not loop.first) }}{{ m.role }}: {{ m.content }}{% endfor %}"
_MARKED = LOOP.replace("{{ m.content }}<end>", "{% if m.role == 'user' %}{{ m.content }}<end>{% else %}BODY{% endif %}")


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (LOOP.replace("m in messages %}", "i in range(messages | length) %}{% set m = messages[i] %}"), "<end>"),
        (_IN_A_MACRO.removesuffix(PROMPT), "<end>"),
        (_LATE_END + "{{ '<end>' * add_generation_prompt }}", "<end>"),
        (LOOP.replace("<end>\n", "</answer>\n<end>\n<next>a"), "</answer>\n<end>"),
        (LOOP.replace("<end>", " ### End"), " ### End"),
        (LOOP.replace("<end>", ""), "\n"),
        (_MARKED.replace("BODY", "- {% generation %}{{ m.content }}<end>{% endgeneration %}"), "<end>"),
        (_MARKED.replace("BODY", "{% generation %}{{ m.content }}{% endgeneration %}<end>"), "<end>"),
    ],
    ids=["by index", "macro", "late end", "tags", "words", "line break", "marks", "marks without the end"],
)
def test_templates_of_other_shapes(under, template, end):
    assert under(template + PROMPT).targets([user(), answer("# a"), user(), answer("")]) == ["# a" + end, end]


@pytest.mark.parametrize(
    ("template", "exchanges", "message"),
    [
        (LOOP.replace("<end>\n", ""), 2, "no token to end it"),
        (_IN_A_MACRO, 101, "past the limit of 200"),
        (_IN_A_MACRO.replace("in messages", "in messages | reverse"), 2, "changes with those that follow"),
        (LOOP.replace("<end>", "{{ messages[0].content }}<end>"), 2, "mixes it with other messages"),
    ],
)
def test_a_turn_that_cannot_be_established_is_refused(under, template, exchanges, message):
    with pytest.raises(ValueError, match=f"line 1: .*{message}"):
        under(template).tokens([user(), answer()] * exchanges)


@pytest.mark.parametrize("role", ["system", "developer"])
def test_the_header_of_a_greeting_is_context(under, role):
    """Like Granite's, this template writes the generation prompt in its loop, which leaves out a first message."""
    template = (
        "{% if messages[0].role != 'user' %}{{ messages[0].content }}{% set messages = messages[1:] %}{% endif %}"
        + LOOP.replace("{% endfor %}", "{% if loop.last %}" + PROMPT + "{% endif %}{% endfor %}")
    )
    assert under(template).targets([user() | {"role": role}, answer("Hello.")]) == ["Hello.<end>"]


def test_the_header_after_a_later_system_message_is_context(under):
    reader = under("inkling")
    assert reader.targets([user(), user() | {"role": "system"}, answer()]) == reader.targets([user(), answer()])


def test_an_answer_may_start_as_the_generation_prompt_ends(under):
    assert under("deepseekv3").targets([user(), answer("<think>\nHm, but")]) == ["Hm, but<｜end▁of▁sentence｜>"]


@pytest.mark.parametrize("template", ["gptoss", "deepseekv4_1_flash", "glm5", "qwen3"])
@pytest.mark.parametrize("reasoning", ["Hm.", ""])
def test_reasoning_is_the_same_in_the_content_and_in_a_field(under, template, reasoning):
    inline = answer(f"<think>\n{reasoning}\n</think>\n\nYes.")
    field = answer(reasoning_content=reasoning or None)
    assert under(template).tokens([user(), inline] * 2) == under(template).tokens([user(), field] * 2)


@pytest.mark.parametrize(
    "columns", [{"system": "Be brief."}, {"weight": 1.0}, {"prompt": "Hi.", "completion": "Yes."}], ids=str
)
def test_columns_that_repeat_the_chat_are_the_users_own(under, columns):
    messages = [{"role": "system", "content": "Be brief."}, user(), answer()]
    assert under(LOOP + PROMPT).tokens(messages, **columns) == under(LOOP + PROMPT).tokens(messages)
