"""Hands a chat to the model's template in the form that the template takes, and checks that all of it comes out."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from ep_moe.hf.chat.messages import REASONING_FIELDS, Chat, Message, arguments_of, read_chat
from ep_moe.hf.chat.tokenizing import Tokenizing
from ep_moe.hf.chat.tracing import BREAK, LITERAL, Trace, compile_traced, tag

THINK, END_THINK = "<think>", "</think>"
REASONING, CONTENT, TOOLS = "the reasoning", "the content", '"tools"'

# Small chats of these show how a template behaves.
USER: Message = {"role": "user", "content": "u"}
ANSWER: Message = {"role": "assistant", "content": "a"}
_FUNCTION = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"k": "v"}}}
CALL: Message = {"role": "assistant", "content": "", "tool_calls": [_FUNCTION]}
RESULT: Message = {"role": "tool", "content": "r", "tool_call_id": "call00001", "name": "f"}

_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")
_LAST_TAG = 10**8 - 1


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

    def places(self, message: int) -> list[int]:
        """Where the parts of a message first start and end."""
        return sorted(at[0] for number, at in self.trace.tags.items() if self.parts[number // 2].message == message)


class _Form(NamedTuple):
    text_parts: bool = False  # content as a list
    null_content: bool = False  # beside calls
    json_arguments: bool = False


class ChatTemplate:
    """One template with one set of variables."""

    def __init__(self, source: str, variables: dict[str, Any], special: re.Pattern[str], given: dict[str, Any]) -> None:
        self._traced, self._special = compile_traced(source), special
        for name in variables:
            if name in _OWN_VARIABLES or name not in self._traced.variables:
                why = "the chat itself sets" if name in _OWN_VARIABLES else "the chat template never reads"
                raise ValueError(f'"chat_template_kwargs" has "{name}", which {why}')
        self._context = {"documents": None} | given | self._hidden(variables)
        self.reads_tools = "tools" in self._traced.variables

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> Trace:
        """With `prompt`, up to where the assistant starts to answer."""
        return self._render(messages, tools, prompt, self._form, lambda _, text: text)

    def tagged(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> Tagged:
        """The same with a tag at both ends of each string. Templates may test how text starts, so it only checks."""
        return self._tagged(messages, tools, prompt, self._form)

    def probe(self, *messages: Message, prompt: bool = False) -> Tagged | None:
        """None if the template refuses the chat."""
        try:
            return self.tagged(list(messages), None, prompt)
        except ValueError:
            return None

    def left_out(self, messages: list[Message], tagged: Tagged) -> list[Part]:
        """What a template may leave out: reasoning and tools. Raises if anything else is missing."""
        missing = []
        for index, name in dict.fromkeys(tagged.missing()):
            if name == CONTENT and "tool_calls" in messages[index] and self._reasons_before_calls:
                name = REASONING
            if name not in (REASONING, TOOLS):
                raise leaves_out(Part(index, name), messages)
            missing.append(Part(index, name))
        return missing

    @cached_property
    def writes_calls(self) -> bool:
        return bool((probe := self.probe(USER, CALL)) and not probe.missing())

    @cached_property
    def writes_reasoning(self) -> bool:
        """Whether it has a place for the field."""
        return bool((probe := self.probe(USER, ANSWER | {"reasoning_content": "t"})) and not probe.missing())

    @cached_property
    def _reasons_before_calls(self) -> bool:
        """Whether the text beside a call is written just as its reasoning would be."""
        one, other = (self.probe(USER, CALL | {field: "t"}) for field in ("content", "reasoning_content"))
        return bool(one and other and not one.missing() and one.trace.text == other.trace.text)

    @cached_property
    def _form(self) -> _Form:
        def fits(form: _Form, message: Message) -> bool:
            try:
                tagged = self._tagged([USER, message], None, False, form)
            except ValueError:
                return False
            # Given another form than it expects, a template may print the Python object.
            return not tagged.missing() and not re.search("{'k': 'v'}|{'type': 'text'", tagged.trace.text)

        text_parts = not fits(_Form(), ANSWER) and fits(_Form(text_parts=True), ANSWER)
        forms = [_Form(text_parts, null, as_json) for null in (False, True) for as_json in (False, True)]
        return next((form for form in forms if fits(form, CALL)), forms[0])

    def _tagged(self, messages: list[Message], tools: Any, prompt: bool, form: _Form) -> Tagged:
        parts: list[Part] = []

        def enclose(part: Part, text: str) -> str:
            if not (core := text.strip()):
                return text
            parts.append(part)
            start = len(text) - len(text.lstrip())
            return text[:start] + tag(2 * len(parts) - 2) + core + tag(2 * len(parts) - 1) + text[start + len(core) :]

        return Tagged(self._render(messages, tools, prompt, form, enclose), parts)

    def _render(
        self, messages: list[Message], tools: Any, prompt: bool, form: _Form, enclose: Callable[[Part, str], str]
    ) -> Trace:
        written = [self._message(index, message, form, enclose) for index, message in enumerate(messages)]
        tools = self._hidden(tools)
        for function in (tool.get("function", tool) for tool in tools or ()):
            if isinstance(function, dict) and isinstance(function.get("name"), str):
                function["name"] = enclose(Part(-1, TOOLS), function["name"])
        try:
            return self._traced(self._context | {"messages": written, "tools": tools, "add_generation_prompt": prompt})
        except Exception as error:  # a template may raise any kind
            raise ValueError(f"the chat template fails: {error}") from error

    def _message(self, index: int, given: Message, form: _Form, enclose: Callable[[Part, str], str]) -> Message:
        def text(name: str, value: str) -> str:
            value = self._hidden(value)
            if given["role"] == "assistant":  # templates cut an answer at any mention of these
                value = re.sub("<(?=/?think>)", "<" + BREAK, value)
            return enclose(Part(index, name), value)

        message = self._hidden({key: value for key, value in given.items() if key not in ("content", "weight")})
        opening, reasoning, closing, content = split_reasoning(given)
        content = opening + text(REASONING, reasoning) + closing + text(CONTENT, content)
        message["content"] = [{"type": "text", "text": content}] if form.text_parts else content
        if "reasoning_content" in given:
            message |= dict.fromkeys(REASONING_FIELDS, text(REASONING, given["reasoning_content"]))
        for at, call in enumerate(given.get("tool_calls", ())):
            part, function = Part(index, f"tool call {at + 1}"), message["tool_calls"][at]["function"]
            plain = self._hidden(arguments_of(call))
            arguments = _map_strings(arguments_of(call), partial(text, part.name))
            function["name"] = enclose(part, function["name"])
            if not form.json_arguments:
                function["arguments"] = arguments
            elif arguments != plain or not isinstance(function["arguments"], str):  # or else the user's own string
                function["arguments"] = json.dumps(arguments, ensure_ascii=False)
            if form.null_content and not content:
                message["content"] = None
        return message

    def _hidden(self, value: Any) -> Any:
        return _map_strings(
            value, lambda text: self._special.sub(lambda name: name[0][0] + LITERAL + name[0][1:], text)
        )


class ChatEncoder:
    """A tokenizer's chat template, under which special tokens' names in any field stay text. `now` is its date."""

    def __init__(self, tokenizer: Any, now: datetime | None = None) -> None:
        self._tokenizer, self.tokenizing = tokenizer, Tokenizing(tokenizer)
        self._given = dict(tokenizer.special_tokens_map) | {"strftime_now": (now or datetime.now()).strftime}
        self._template = lru_cache(maxsize=64)(self._build)

    def template(self, chat: Chat) -> ChatTemplate:
        if not self._tokenizer.chat_template:
            raise ValueError('the tokenizer has no chat template, which "messages" need')
        return self._template(self._tokenizer.get_chat_template(tools=chat.tools), json.dumps(chat.variables))

    def prompt_ids(self, messages: Any, tools: Any = None, chat_template_kwargs: Any = None) -> list[int]:
        return self.ids(self.prompt(messages, tools, chat_template_kwargs))

    def ids(self, prompt: Trace) -> list[int]:
        return self.tokenizing.mixed_ids(prompt.text, prompt.literal)

    def prompt(self, messages: Any, tools: Any = None, chat_template_kwargs: Any = None) -> Trace:
        """Up to where the assistant answers, or goes on if the last message is its own. Raises ValueError."""
        chat = read_chat(messages, tools, chat_template_kwargs)
        template, messages = self.template(chat), chat.messages
        goes_on = messages[-1]["role"] == "assistant"
        for part in template.left_out(messages, template.tagged(messages, chat.tools, not goes_on)):
            if part.name == TOOLS or part.message == len(messages) - 1:
                raise leaves_out(part, messages)
        if not goes_on:
            return template.render(messages, chat.tools, prompt=True)
        if "tool_calls" in messages[-1]:
            raise ValueError("the last message has tool calls and cannot be continued: add their results")
        # The space shows whether the template trims the content.
        last = messages[-1] | {"content": messages[-1]["content"] + tag(_LAST_TAG) + " "}
        trace = template.render([*messages[:-1], last], chat.tools)
        if _LAST_TAG not in trace.tags:
            raise leaves_out(Part(len(messages) - 1, CONTENT), messages)
        end = trace.tags[_LAST_TAG][-1]
        text = trace.text[:end] if trace.text[end : end + 1] == " " else trace.text[:end].rstrip()
        return Trace(text, {place for place in trace.literal if place < len(text)})

    def _build(self, source: str, variables: str) -> ChatTemplate:
        return ChatTemplate(source, json.loads(variables), self.tokenizing.special, self._given)


def leaves_out(part: Part, messages: list[Message]) -> ValueError:
    if part.name == TOOLS:
        return ValueError('the chat template leaves out "tools": describe them in a message, or use another template')
    whose = f"message {part.message + 1} ({messages[part.message]['role']})"
    switch = ', turn thinking on in "chat_template_kwargs"' * (part.name == REASONING)
    return ValueError(
        f"the chat template leaves out {part.name} of {whose}: remove it{switch}, or use another template"
    )


def split_reasoning(message: Message) -> tuple[str, str, str, str]:
    """An answer that starts with its reasoning, as `<think>`, the reasoning, `</think>` and the rest."""
    content = message["content"]
    before, closing, after = content.partition(END_THINK)
    if message["role"] == "assistant" and closing:
        if before.lstrip().startswith(THINK):
            start = before.index(THINK) + len(THINK)
            return before[:start], before[start:], closing, after
        # Where the prompt opens the reasoning, models only close it: after a sentence, and not in a code block.
        ends_sentence = before.endswith(("\n", ".", "?", "!", "。"))
        if (
            ends_sentence
            and THINK not in before
            and before.count("```") % 2 == 0
            and "reasoning_content" not in message
        ):
            return "", before, closing, after
    return "", "", "", content


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
