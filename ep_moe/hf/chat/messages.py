"""Validates chats in OpenAI's and TRL's formats and normalizes them. The caller adds the file and line to errors."""

import json
from typing import Any, NamedTuple

MAX_MESSAGES = 10_000
THINK, END_THINK = "<think>", "</think>"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_UNSUPPORTED_FIELDS = {
    "function_call": 'write it as "tool_calls"',
    "refusal": 'write it as "content"',
    "audio": "only text is supported",
} | dict.fromkeys(("train", "training", "loss", "loss_mask", "mask"), 'use "weight": 0 or 1')

Message = dict[str, Any]


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    variables: dict[str, Any]  # from chat_template_kwargs


def read_chat(messages: Any, tools: Any = None, chat_template_kwargs: Any = None) -> Chat:
    """`tools` and `chat_template_kwargs` may be JSON strings."""
    tools = _decoded('"tools"', tools) or None
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(f'"tools" is {tools!r:.40}, expected a list of objects')
    variables = _decoded('"chat_template_kwargs"', chat_template_kwargs) or {}
    if not isinstance(variables, dict):
        raise ValueError(f'"chat_template_kwargs" is {variables!r:.40}, expected an object')
    chat = Chat(normalize_messages(messages), _schema_without_nulls(tools), _without_nulls(variables))
    _drop_null_arguments(chat)
    return chat


def normalize_messages(messages: Any) -> list[Message]:
    """Copies with no null field, `content` as a string, reasoning as `reasoning_content`, and calls in OpenAI's form.

    A call's `arguments` is an object, or a string that holds one. The result may be passed in again.
    """
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError('"messages" must be a list of objects with "role" and "content"')
    if not messages:
        raise ValueError("the chat has no messages")
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"the chat has {len(messages):,} messages, past the limit of {MAX_MESSAGES:,}")
    return [_message(f"message {number}", message) for number, message in enumerate(messages, start=1)]


def arguments_of(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    return json.loads(arguments) if isinstance(arguments, str) else arguments


def split_reasoning(message: Message) -> tuple[str, str, str, str]:
    """Split the content into `<think>`, the reasoning, `</think>` and the answer. Parts that it lacks are empty."""
    content = message["content"]
    before, closing, after = content.partition(END_THINK)
    if message["role"] == "assistant" and closing:
        if before.lstrip().startswith(THINK):
            start = before.index(THINK) + len(THINK)
            return before[:start], before[start:], closing, after
        # Where the prompt opens the reasoning, models only close it: after a sentence, and not in a code block.
        ends_sentence = before.endswith(("\n", ".", "?", "!", "。"))
        in_code = before.count("```") % 2 == 1
        if ends_sentence and not in_code and THINK not in before and "reasoning_content" not in message:
            return "", before, closing, after
    return "", "", "", content


def extract_reasoning(message: Message) -> Message:
    """Move a `<think>` block from the content to `reasoning_content`."""
    _, inline, closing, content = split_reasoning(message)
    if not closing:
        return message
    moved = message | {"content": content.lstrip("\n")}
    if inline.strip():
        if message.get("reasoning_content", "").strip() not in ("", inline.strip()):
            raise ValueError("a message has one reasoning in its content and another in a field: keep one")
        moved["reasoning_content"] = inline.strip("\n")
    return moved


def _message(name: str, given: Message) -> Message:
    message = _without_nulls(given)
    if (role := message.get("role")) not in _ROLES:  # templates skip other roles silently
        raise ValueError(f"{name} has the role {role!r}, expected {', '.join(_ROLES)}")
    for field, advice in _UNSUPPORTED_FIELDS.items():
        if field in message:
            raise ValueError(f'{name} has "{field}", which would have no effect: {advice}')
    if message.get("weight", 0) not in ((0, 1) if role == "assistant" else (0,)):
        raise ValueError(f"{name} has the weight {message['weight']!r:.40}, expected 0, or 1 for the assistant")

    reasonings = [message.pop(field) for field in REASONING_FIELDS if field in message]
    if not all(isinstance(reasoning, str) for reasoning in reasonings) or len(set(reasonings) - {""}) > 1:
        raise ValueError(f"{name} has the reasoning {reasonings!r:.60}, expected one string")
    calls = _decoded(f'"tool_calls" of {name}', message.pop("tool_calls", None)) or []
    if not isinstance(calls, list):
        raise ValueError(f'{name} has the "tool_calls" {calls!r:.40}, expected a list')
    if role != "assistant" and (calls or any(reasonings)):
        raise ValueError(f"{name} has tool calls or reasoning, which only the assistant's messages may have")
    content = _content(name, message.get("content", "" if calls or any(reasonings) else None))
    # Given an empty field, templates would overlook the reasoning in the content.
    if reasonings and role == "assistant" and (any(reasonings) or END_THINK not in content):
        message["reasoning_content"] = max(reasonings)
    if calls:
        message["tool_calls"] = [_call(f"tool call {at} of {name}", call) for at, call in enumerate(calls, start=1)]
    return message | {"content": content}


def _content(name: str, content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"{name} has the content {content!r:.40}, expected a string or a list of text parts")
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f'{name} has the part {part!r:.40}, expected {{"type": "text", "text": "..."}}')
    return "".join(part["text"] for part in content)


def _call(name: str, given: Any) -> dict[str, Any]:
    call = _without_nulls(given) if isinstance(given, dict) else {}
    function = call.pop("function", None) or {key: call.pop(key) for key in ("name", "arguments") if key in call}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"].strip():
        raise ValueError(f'{name} is {given!r:.60}, expected a "function" with a "name"')
    function = _without_nulls(function)
    if unknown := function.keys() & {"parameters", "args", "input"} or call.keys() & {"parameters", "args", "input"}:
        raise ValueError(f'{name} has "{min(unknown)}", expected "arguments"')
    arguments = _decoded(f'"arguments" of {name}', function.get("arguments"))
    if arguments is None:
        function["arguments"] = {}
    elif not isinstance(arguments, dict):
        raise ValueError(f"{name} has the arguments {arguments!r:.40}, expected an object, or one as a JSON string")
    return {"type": "function"} | call | {"function": function}


def _decoded(name: str, value: Any) -> Any:
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is a string that is not JSON ({error.msg}, column {error.colno})") from error


# An Arrow table gives every row the fields of all rows, so `datasets` writes null for those that a row lacks.
def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _schema_without_nulls(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_schema_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = (key for key, value in schema.items() if value is not None or key in ("default", "const"))
    return {key: _schema_without_nulls(schema[key]) for key in kept}


def _drop_null_arguments(chat: Chat) -> None:
    """Null is a value like any other, unless the tool has no such parameter."""
    declared = {}
    for tool in chat.tools or ():
        match tool.get("function", tool):
            case {"name": str(name), "parameters": {"properties": dict(properties)}}:
                declared[name] = properties
    for function in (call["function"] for message in chat.messages for call in message.get("tool_calls", ())):
        if function["name"] in declared and isinstance(arguments := function["arguments"], dict):
            known = declared[function["name"]]
            function["arguments"] = {key: item for key, item in arguments.items() if item is not None or key in known}
