"""Reads plain text and JSONL into documents, each of which knows its file and line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TEXT_BLOCK = 1 << 20  # characters: a tokenizer needs many times a text's size in memory


class Document(NamedTuple):
    place: str
    source: str
    is_json: bool

    def parse(self) -> dict[str, Any]:
        """A record with either `text` or `messages`. Raises ValueError, without the place."""
        if not self.is_json:
            return {"text": self.source}
        record = parse_json(self.source)
        if not isinstance(record, dict) or (record.get("text") is None) == (record.get("messages") is None):
            raise ValueError('expected an object with either "text" or "messages"')
        if record.get("messages") is not None:
            _check_lesson(record["messages"])
        elif not isinstance(record["text"], str):
            raise ValueError(f'"text" is {record["text"]!r:.40}, expected a string')
        try:
            json.dumps(record, ensure_ascii=False).encode()
        except UnicodeEncodeError as error:
            raise ValueError("a string holds half of a surrogate pair, which is no character") from error
        return record


def read_documents(path: Path) -> Iterator[Document]:
    """Each line of a JSONL file, or a text file whole, in blocks if it is very long."""
    is_json = path.suffix.lower() in JSON_SUFFIXES
    lines: list[str] = []
    size, first, empty = 0, 1, True
    for number, line in _lines(path):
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


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    if not path.is_file():  # every rank reads it, which a pipe does not allow
        raise FileNotFoundError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, start=1):
            if "\0" in line or not (line.isascii() or line == line.encode(errors="replace").decode()):
                raise ValueError(f"{path}, line {number}: not UTF-8 text: save the file as UTF-8")
            yield number, line


def parse_json(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}): expected one object on each line") from error


def check_messages(messages: Any) -> None:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError('"messages" must be a list of objects with "role" and "content"')
    for number, message in enumerate(messages, start=1):
        if message.get("role") not in _ROLES:  # templates skip other roles silently
            raise ValueError(f"message {number} has the role {message.get('role')!r}, expected {', '.join(_ROLES)}")
        if not isinstance(message.get("content"), str):
            raise ValueError(f"message {number} has the content {message.get('content')!r:.40}, expected a string")


def _check_lesson(messages: Any) -> None:
    check_messages(messages)
    if messages and messages[0]["role"] == "assistant":
        raise ValueError("the chat starts with the assistant: expected a message before its first")
    if not any(message["role"] == "assistant" for message in messages):
        raise ValueError("the chat has no assistant message to learn from")
