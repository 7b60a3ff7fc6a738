"""Response templates for the models whose tokenizers have none. The chat template shows which one a model needs."""

import re
from contextlib import suppress
from typing import Any

from ep_moe.hf.chat.messages import Chat
from ep_moe.hf.chat.template import CALL, USER, ChatEncoder
from ep_moe.models.loading.vocabulary import HARMONY, Vocabulary

_VERBATIM = {"content_args": {"strip": False}}  # an answer may begin with indented code
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}


def _calls(opening: str, closing: str, **reading: Any) -> dict[str, Any]:
    return {"open_pattern": opening, "close": closing, "repeats": True, "content": "json"} | reading


def _tagged(pattern: str) -> dict[str, Any]:
    """Arguments as text between tags. The tool's schema gives their types."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}} | _NAMED


_THINK = {
    "thinking": {"open_pattern": r"\A\s*<think>", "close_pattern": r"</think>\n*"},
    "content": _VERBATIM,
}
_JSON_CALLS = _calls("<tool_call>", "</tool_call>", transform={"function": "{content}"})
_QWEN_CALLS = _calls(
    r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
    "</tool_call>",
    **_tagged(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
)
_GLM_CALLS = _calls(
    r"<tool_call>(?P<name>[^<\s]+)",
    "</tool_call>",
    **_tagged(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
)
_GEMMA = {"thinking": {"open": "<|channel>thought", "close": "<channel|>"}, "content": _VERBATIM}
_GEMMA_CALLS = _calls(
    r"<\|tool_call>call:(?P<name>[^{\s]+)",
    "<tool_call|>",
    content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    **_NAMED,
)
# gpt-oss's harmony format. A header names a channel, and before or after it the recipient, if that is not the user.
_HEADER_END = r"(?: ?<\|constrain\|>\w*| \w+)? ?<\|message\|>"
_HARMONY = {
    "thinking": {"open_pattern": r"<\|channel\|>analysis" + _HEADER_END, "close": "<|end|>"},
    "content": {"open_pattern": r"<\|channel\|>(?:final|commentary)" + _HEADER_END, "close": "<|end|>"} | _VERBATIM,
}
_HARMONY_CALLS = _calls(
    r" to=(?:functions\.)?(?P<name>[^<\s]+)(?: ?<\|channel\|>\w+)?" + _HEADER_END, "<|call|>", **_NAMED
)

# What begins the assistant's turn, the fields of its text, and the ways in which it may write calls.
_FORMATS: list[tuple[str, dict[str, Any], list[dict[str, Any]]]] = [
    (r"<\|im_start\|>assistant\n", _THINK, [_JSON_CALLS, _QWEN_CALLS]),
    (r"<\|assistant\|>(?:</think>)?", _THINK, [_GLM_CALLS]),
    (r"<\|turn>model\n|<tool_response\|>", _GEMMA, [_GEMMA_CALLS]),
    ("(?:<｜Assistant｜>|<｜tool▁outputs?▁end｜>)(?:</think>)?", _THINK, []),  # noqa: RUF001
]
# Where a prompt ends so, the model would reason first. This leads on to its answer.
_TO_THE_ANSWER = {
    "<|start|>assistant": "<|channel|>final<|message|>",
    "<think>\n": "\n</think>\n\n",
    "<think>": "</think>",
}
_PARAMETERS = {"type": "object", "properties": {"k": {"type": "string"}}}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "d", "parameters": _PARAMETERS}}]


def known_template(vocabulary: Vocabulary) -> dict[str, Any] | None:
    """Where models differ in their calls, it takes the way that reads back a call which the chat template wrote."""
    if HARMONY in vocabulary.markers:
        return {"start_anchor": "<|start|>assistant", "fields": _HARMONY | {"tool_calls": _HARMONY_CALLS}}
    chats = ChatEncoder(vocabulary.tokenizer)
    try:
        prompt = chats.prompt([USER]).text
    except ValueError:
        return None
    for anchor, fields, ways in _FORMATS:
        if re.search(anchor, prompt):
            specs = ({"start_anchor_pattern": anchor, "fields": fields | {"tool_calls": way}} for way in ways)
            without_calls = {"start_anchor_pattern": anchor, "fields": fields}
            return next((spec for spec in specs if _reads_calls(spec, chats)), without_calls)
    return None


def past_the_reasoning(prompt: list[int], tokenizer: Any) -> list[int]:
    """A chat's prompt, with what makes the next token the first of the answer."""
    end = tokenizer.decode(prompt[-32:])
    rest = next((rest for opening, rest in _TO_THE_ANSWER.items() if end.endswith(opening)), "")
    return prompt + tokenizer(rest, add_special_tokens=False, split_special_tokens=False)["input_ids"]


def _reads_calls(spec: dict[str, Any], chats: ChatEncoder) -> bool:
    from transformers.utils.chat_parsing import ResponseParser

    with suppress(ValueError):
        written = chats.template(Chat([USER], _TOOLS, {})).render([USER, CALL], _TOOLS).text
        calls = ResponseParser(spec, prefix=written).finalize()[0].get("tool_calls", ())
        return [call["function"] for call in calls] == [call["function"] for call in CALL["tool_calls"]]
    return False
