"""Reads text and JSONL files as documents, and parses each as a text, a prompt with its completion, or a chat."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ep_moe._utils.files import check_is_file
from ep_moe._utils.lines import open_lines, parse_json
from ep_moe.hf.chat.messages import Chat, normalize_messages, read_chat

_TEXT_BLOCK = 1 << 20  # characters
_FORMS = '"text", "messages", or "prompt" and "completion"'
# Other trainers act on these fields, so ignoring them would mislead. Any other field is the user's own column.
_UNSUPPORTED_FIELDS = {
    "system": "make it the first message",
    "functions": 'write it as "tools"',
    "documents": 'put it in "chat_template_kwargs", or rename it',
    "weight": 'put "weight": 0 or 1 on a message, or rename it',
} | dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "only text is supported")


class Document(NamedTuple):
    location: str
    source: str
    is_json: bool

    def parse(self) -> Any:
        """The record. Raises ValueError, to which the caller adds the location."""
        if not self.is_json:
            return {"text": self.source}
        record = parse_json(self.source)
        try:
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError("a string holds half of a surrogate pair, which is no character") from error
        return record


class Completion(NamedTuple):
    prompt: str
    completion: str


def read_documents(path: Path) -> Iterator[Document]:
    """Each line of a JSONL file, or a text file whole, in blocks if it is very long."""
    check_is_file(path)  # every rank reads it, which a pipe does not allow
    lines: list[str] = []
    size, first, empty = 0, 1, True
    with open_lines(path) as (is_json, numbered):
        for number, line in numbered:
            empty = empty and not line.strip()
            lines.append(line)
            size += len(line)
            if is_json or size >= _TEXT_BLOCK:
                if text := "".join(lines).strip():
                    yield Document(f"{path}, line {first}", text if is_json else "".join(lines), is_json)
                lines, size, first = [], 0, number + 1
    if empty:
        raise ValueError(f"{path} is empty")
    if text := "".join(lines).rstrip():
        yield Document(f"{path}, line {first}", text, is_json)


def read_record(record: Any) -> str | Completion | Chat:
    """A null field counts as absent. Beside "text" or "messages", a lone "prompt" is one of the user's columns."""
    fields = {key: value for key, value in record.items() if value is not None} if isinstance(record, dict) else {}
    if "messages" in fields:
        fields = _without_repeats(fields)
    paired = "prompt" in fields and "completion" in fields
    if paired + ("text" in fields) + ("messages" in fields) != 1:
        raise ValueError(f"expected an object with one of {_FORMS}, but it has {sorted(fields)!r:.80}")
    if "text" in fields:
        if not isinstance(fields["text"], str):
            raise ValueError(f'"text" is {fields["text"]!r:.40}, expected a string')
        _check_no_template(fields)
        return fields["text"]
    for name, advice in _UNSUPPORTED_FIELDS.items():
        if fields.get(name, "") not in ("", []):
            raise ValueError(f'"{name}" would have no effect: {advice}')
    if not paired:
        return _chat(fields["messages"], fields)

    prompt, completion = fields["prompt"], fields["completion"]
    if fields.get("label") is False:
        raise ValueError('"label" is false, which marks a completion not to learn: remove the line')
    if isinstance(prompt, list) and isinstance(completion, list):
        messages = normalize_messages(prompt + completion)
        return _chat([message | {"weight": 0} for message in messages[: len(prompt)]] + messages[len(prompt) :], fields)
    if not isinstance(prompt, str) or not isinstance(completion, str):
        raise ValueError('"prompt" and "completion" must both be strings, or both be lists of messages')
    _check_no_template(fields)
    return Completion(prompt, completion)


def _without_repeats(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop the columns that only repeat the chat. Data sets often keep those that their chats were made from."""
    repeats: dict[str, Any] = {"weight": 1}
    match fields["messages"]:
        case [{"role": "system" | "developer", "content": content}, *_]:
            repeats["system"] = content
    match fields["messages"]:
        case [*_, {"role": "assistant", "content": content}]:
            repeats["completion"] = content
    return {name: value for name, value in fields.items() if value != repeats.get(name)}


def _check_no_template(fields: dict[str, Any]) -> None:
    for name in ("tools", "chat_template_kwargs"):
        if fields.get(name) not in (None, "", [], {}, "[]", "{}"):
            raise ValueError(f'"{name}" needs lists of messages: plain strings do not go through the chat template')


def _chat(messages: Any, fields: dict[str, Any]) -> Chat:
    chat = read_chat(messages, fields.get("tools"), fields.get("chat_template_kwargs"))
    if chat.messages[0]["role"] == "assistant":
        raise ValueError("the chat starts with the assistant: expected a message before its first")
    if not any(message["role"] == "assistant" for message in chat.messages):
        raise ValueError("the chat has no assistant message to learn from")
    return chat
