"""Renders a chat with the model's template, in the message format that the template expects.

Templates silently drop what they have no place for. So each chat is also rendered with a numbered tag at both ends of
every string, and a tag that is missing from the output shows what was dropped.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from ep_moe.hf.chat.messages import REASONING_FIELDS, Chat, Message, arguments_of, read_chat, split_reasoning
from ep_moe.hf.chat.tokenizing import OffsetTokenizer
from ep_moe.hf.chat.tracing import BREAK, LITERAL, Trace, TracedTemplate, tag

REASONING, CONTENT, TOOLS = "the reasoning", "the content", '"tools"'

# Messages for probes: small chats that show how a template behaves.
USER: Message = {"role": "user", "content": "u"}
ANSWER: Message = {"role": "assistant", "content": "a"}
_FUNCTION = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"k": "v"}}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_FUNCTION]}
RESULT: Message = {"role": "tool", "content": "r", "tool_call_id": "call00001", "name": "f"}

_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")
_LAST_TAG = 10**8 - 1
_compile = lru_cache(maxsize=8)(TracedTemplate)


class Part(NamedTuple):
    """A string of the chat. Part n lies between the tags 2n and 2n + 1."""

    message: int  # -1 for the tools
    name: str


class Tagged(NamedTuple):
    trace: Trace
    parts: list[Part]

    def missing(self) -> list[Part]:
        tags = self.trace.tags
        return [part for at, part in enumerate(self.parts) if 2 * at not in tags or 2 * at + 1 not in tags]

    def offsets(self, message: int) -> list[int]:
        """Where the strings of a message start and end in the output, on their first appearance."""
        return sorted(at[0] for number, at in self.trace.tags.items() if self.parts[number // 2].message == message)


class _Format(NamedTuple):
    text_parts: bool = False  # the content is a list of parts
    null_content: bool = False  # empty content beside tool calls is None
    json_arguments: bool = False  # a call's arguments are a JSON string


class ChatTemplate:
    """One template with one set of variables."""

    def __init__(
        self, source: str, variables: dict[str, Any], special: re.Pattern[str], context: dict[str, Any]
    ) -> None:
        self._traced, self._special = _compile(source), special
        for name in variables:
            if name in _RESERVED_VARIABLES or name not in self._traced.variables:
                why = "the chat itself sets" if name in _RESERVED_VARIABLES else "the chat template never reads"
                raise ValueError(f'"chat_template_kwargs" has "{name}", which {why}')
        self._context = {"documents": None} | context | self._escape(variables)
        self.reads_tools = "tools" in self._traced.variables

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> Trace:
        """`prompt` adds the generation prompt."""
        return self._render(messages, tools, prompt, self._form, lambda _, text: text)

    def tagged(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, form: _Format | None = None
    ) -> Tagged:
        """Render with tags. The result serves only for checks, since a template may test how a string starts."""
        parts: list[Part] = []

        def enclose(part: Part, text: str) -> str:
            if not (core := text.strip()):
                return text
            parts.append(part)
            start = len(text) - len(text.lstrip())
            return text[:start] + tag(2 * len(parts) - 2) + core + tag(2 * len(parts) - 1) + text[start + len(core) :]

        return Tagged(self._render(messages, tools, prompt, form or self._form, enclose), parts)

    def probe(self, *messages: Message, prompt: bool = False) -> Tagged | None:
        """None if the template refuses the chat."""
        try:
            return self.tagged(list(messages), None, prompt)
        except ValueError:
            return None

    def left_out(self, messages: list[Message], tagged: Tagged) -> list[Part]:
        """The reasoning and tools that the template dropped. Raises if it dropped anything else."""
        missing = []
        for index, name in dict.fromkeys(tagged.missing()):
            if name == CONTENT and "tool_calls" in messages[index] and self._reasons_before_calls:
                name = REASONING
            if name not in (REASONING, TOOLS):
                raise dropped_error(Part(index, name), messages)
            missing.append(Part(index, name))
        return missing

    @cached_property
    def writes_calls(self) -> bool:
        return bool((probe := self.probe(USER, CALL)) and not probe.missing())

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether the template writes `reasoning_content`."""
        return bool((probe := self.probe(USER, ANSWER | {"reasoning_content": "t"})) and not probe.missing())

    @cached_property
    def reasons_inline(self) -> bool:
        """Whether the model writes `<think>` blocks, although this template, made for prompts alone, writes none."""
        prompt = self.probe(USER, prompt=True)
        opening = prompt.trace.text[prompt.offsets(0)[-1] :] if prompt else "</think>"
        if "</think>" in opening:
            return False
        inline = self.probe(USER, {"role": "assistant", "content": "<think>t</think>a"})
        return opening.rstrip().endswith("<think>") or bool(inline and inline.missing() == [Part(1, REASONING)])

    @cached_property
    def _reasons_before_calls(self) -> bool:
        """Whether the text beside a call is written just as its reasoning would be."""
        one, other = (self.probe(USER, CALL | {field: "t"}) for field in ("content", "reasoning_content"))
        return bool(one and other and not one.missing() and one.trace.text == other.trace.text)

    @cached_property
    def _form(self) -> _Format:
        def fits(form: _Format, message: Message) -> bool:
            try:
                tagged = self.tagged([USER, message], form=form)
            except ValueError:
                return False
            # Given a format that it does not expect, a template may print the Python object.
            return not tagged.missing() and not re.search("{'k': 'v'}|{'type': 'text'", tagged.trace.text)

        text_parts = not fits(_Format(), ANSWER) and fits(_Format(text_parts=True), ANSWER)
        forms = [_Format(text_parts, null, as_json) for null in (False, True) for as_json in (False, True)]
        return next((form for form in forms if fits(form, CALL)), forms[0])

    def _render(
        self, messages: list[Message], tools: Any, prompt: bool, form: _Format, enclose: Callable[[Part, str], str]
    ) -> Trace:
        written = [self._message(index, message, form, enclose) for index, message in enumerate(messages)]
        tools = self._escape(tools)
        for function in (tool.get("function", tool) for tool in tools or ()):
            if isinstance(function, dict) and isinstance(function.get("name"), str):
                function["name"] = enclose(Part(-1, TOOLS), function["name"])
        try:
            return self._traced(self._context | {"messages": written, "tools": tools, "add_generation_prompt": prompt})
        except Exception as error:  # a template may raise any kind
            raise ValueError(f"the chat template fails: {error}") from error

    def _message(self, index: int, given: Message, form: _Format, enclose: Callable[[Part, str], str]) -> Message:
        def text(name: str, value: str) -> str:
            value = self._escape(value)
            if given["role"] == "assistant":  # templates cut an answer wherever it mentions these tags
                value = re.sub("<(?=/?think>)", "<" + BREAK, value)
            return enclose(Part(index, name), value)

        message = self._escape({key: value for key, value in given.items() if key not in ("content", "weight")})
        opening, reasoning, closing, content = split_reasoning(given)
        content = opening + text(REASONING, reasoning) + closing + text(CONTENT, content)
        message["content"] = [{"type": "text", "text": content}] if form.text_parts else content
        if "reasoning_content" in given:
            message |= dict.fromkeys(REASONING_FIELDS, text(REASONING, given["reasoning_content"]))
        for at, call in enumerate(given.get("tool_calls", ())):
            part, function = Part(index, f"tool call {at + 1}"), message["tool_calls"][at]["function"]
            plain = self._escape(arguments_of(call))
            arguments = _map_strings(arguments_of(call), partial(text, part.name))
            function["name"] = enclose(part, function["name"])
            if not form.json_arguments:
                function["arguments"] = arguments
            elif arguments != plain or not isinstance(function["arguments"], str):  # else keep the user's string
                function["arguments"] = json.dumps(arguments, ensure_ascii=False)
            if form.null_content and not content:
                message["content"] = None
        return message

    def _escape(self, value: Any) -> Any:
        """Mark the names of special tokens in the user's strings, so that they are tokenized as plain text."""
        return _map_strings(
            value, lambda text: self._special.sub(lambda name: name[0][0] + LITERAL + name[0][1:], text)
        )


class ChatEncoder:
    """Applies a tokenizer's chat template. A special token's name in any field stays text. `now` is the date shown."""

    def __init__(self, tokenizer: Any, now: datetime | None = None) -> None:
        self._tokenizer, self.offset_tokenizer = tokenizer, OffsetTokenizer(tokenizer)
        self._context = dict(tokenizer.special_tokens_map) | {"strftime_now": (now or datetime.now()).strftime}
        self._template = lru_cache(maxsize=64)(self._build)

    def template(self, chat: Chat) -> ChatTemplate:
        if not self._tokenizer.chat_template:
            raise ValueError('the tokenizer has no chat template, which "messages" need')
        return self._template(self._tokenizer.get_chat_template(tools=chat.tools), json.dumps(chat.variables))

    def ids(self, prompt: Trace) -> list[int]:
        return self.offset_tokenizer.mixed_ids(prompt.text, prompt.literal)

    def prompt(self, messages: Any, tools: Any = None, chat_template_kwargs: Any = None) -> Trace:
        """Ends in the generation prompt, or inside the last message if that is the assistant's. Raises ValueError."""
        chat = read_chat(messages, tools, chat_template_kwargs)
        template, messages = self.template(chat), chat.messages
        continues = messages[-1]["role"] == "assistant"
        for part in template.left_out(messages, template.tagged(messages, chat.tools, not continues)):
            if part.name == TOOLS or part.message == len(messages) - 1:
                raise dropped_error(part, messages)
        if not continues:
            return template.render(messages, chat.tools, prompt=True)
        if "tool_calls" in messages[-1]:
            raise ValueError("the last message has tool calls and cannot be continued: add their results")
        # The space shows whether the template trims the content.
        last = messages[-1] | {"content": messages[-1]["content"] + tag(_LAST_TAG) + " "}
        trace = template.render([*messages[:-1], last], chat.tools)
        if _LAST_TAG not in trace.tags:
            raise dropped_error(Part(len(messages) - 1, CONTENT), messages)
        end = trace.tags[_LAST_TAG][-1]
        text = trace.text[:end] if trace.text[end : end + 1] == " " else trace.text[:end].rstrip()
        return Trace(text, {offset for offset in trace.literal if offset < len(text)})

    def _build(self, source: str, variables: str) -> ChatTemplate:
        return ChatTemplate(source, json.loads(variables), self.offset_tokenizer.special, self._context)


def dropped_error(part: Part, messages: list[Message]) -> ValueError:
    if part.name == TOOLS:
        return ValueError('the chat template leaves out "tools": describe them in a message, or use another template')
    whose = f"message {part.message + 1} ({messages[part.message]['role']})"
    switch = ', turn thinking on in "chat_template_kwargs"' * (part.name == REASONING)
    return ValueError(
        f"the chat template leaves out {part.name} of {whose}: remove it{switch}, or use another template"
    )


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
