"""Which tokens of a chat are targets, under real templates and under odd ones."""

# ruff: noqa: RUF001, F811 (DeepSeek's tokens, and a fixture)

import pytest
from jinja2.sandbox import SandboxedEnvironment

from tests.hf.chat.chats import LOOP, PROMPT, answer, tool, under, user, with_call  # noqa: F401 (a fixture)

FENCE = "Run:\n```\nls -l\n```"
NO_THOUGHT = "<think>\n\n</think>\n\n"
QWEN_CALL = '<tool_call>\n{"name": "bridge", "arguments": {"side": "north"}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("template", "targets"),
    [
        ("qwen3", [f"{FENCE}<|im_end|>", f"{NO_THOUGHT}Yes.<|im_end|>"]),
        ("gptoss", [f"<|channel|>final<|message|>{FENCE}<|end|>", "<|channel|>final<|message|>Yes.<|return|>"]),
    ],
)
def test_an_earlier_answer_that_ends_in_a_code_fence_is_a_whole_target(under, template, targets):
    assert under(template).targets([user(), answer(FENCE), user(), answer()]) == targets


@pytest.mark.parametrize("content", ["", None, []])
def test_a_call_without_content_is_a_whole_target(under, content):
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
def test_reasoning_in_the_content_is_a_target(under, content, template, variables, text, target):
    record = {"messages": [user(), answer(content, reasoning_content="")], "chat_template_kwargs": variables}
    assert under(template).targets(**record) == [target]
    assert text + target in under(template).text(**record)


@pytest.mark.parametrize("content", ["Write </think> after it.", "Use <think>x.</think>", "```\n</think>\n```"])
def test_a_mention_of_the_reasoning_tags_is_no_reasoning(under, content):
    assert under("qwen3").targets([user(), answer(content), user(), answer()])[0] == content + "<|im_end|>"


def test_the_template_gets_its_keywords(under):
    record = {"messages": [user(), answer()], "chat_template_kwargs": {"enable_thinking": False, "other": None}}
    assert under("qwen3").targets(**record) == ["Yes.<|im_end|>"]


_IN_A_MACRO = "{% macro all() %}" + LOOP + "{% endmacro %}{{ all() }}" + PROMPT
_LATE_END = "{% for m in messages %}{{ '<end>' * (not loop.first) }}{{ m.role }}: {{ m.content }}{% endfor %}"
_WITH_BLOCKS = LOOP.replace(
    "{{ m.content }}<end>", "{% if m.role == 'user' %}{{ m.content }}<end>{% else %}BODY{% endif %}"
)


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (LOOP.replace("m in messages %}", "i in range(messages | length) %}{% set m = messages[i] %}"), "<end>"),
        (_IN_A_MACRO.removesuffix(PROMPT), "<end>"),
        (_LATE_END + "{{ '<end>' * add_generation_prompt }}", "<end>"),
        (LOOP.replace("<end>\n", "</answer>\n<end>\n<next>a"), "</answer>\n<end>"),
        (LOOP.replace("<end>", " ### End"), " ### End"),
        (LOOP.replace("<end>", ""), "\n"),
        (_WITH_BLOCKS.replace("BODY", "- {% generation %}{{ m.content }}<end>{% endgeneration %}"), "<end>"),
        (_WITH_BLOCKS.replace("BODY", "{% generation %}{{ m.content }}{% endgeneration %}<end>"), "<end>"),
    ],
    ids=[
        "by index",
        "macro",
        "late end",
        "tags",
        "words",
        "line break",
        "generation blocks",
        "generation blocks without the end",
    ],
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
