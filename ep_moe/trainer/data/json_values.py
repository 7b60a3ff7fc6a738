"""Reads JSON arrays and indented JSON one record at a time, so that a file need not fit in memory."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ep_moe._utils.lines import MAX_LINE, Numbered

_READ_AHEAD = 1 << 16  # characters
_FILLED = re.compile(r"[^ \t\r\n]")
_DECODER = json.JSONDecoder()


def json_values(path: Path, parts: Numbered) -> Iterator[tuple[int, Any]]:
    """Each item of the file's arrays, and each object outside one, with the line on which it starts."""
    reader = _Reader(path, parts)
    while reader.peek():
        if not reader.skip("["):
            yield reader.value()
            continue
        while not reader.skip("]"):
            yield reader.value()
            if not reader.skip(",") and (found := reader.peek()) != "]":
                what = repr(found) if found else "the end of the file"
                raise ValueError(f"{path}, line {reader.line}: not JSON: expected ',' or ']', but found {what}")


class _Reader:
    def __init__(self, path: Path, parts: Numbered) -> None:
        self._path, self._parts = path, parts
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """Move to the next character that is no white space, and return it. It is empty at the end of the file."""
        while not (found := _FILLED.search(self._text, self._at)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def skip(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except RecursionError as error:
                raise ValueError(f"{self._path}, line {self.line}: the JSON is nested too deeply") from error
            except json.JSONDecodeError as error:  # perhaps only because the rest is yet to be read
                is_long = len(self._text) - self._at > MAX_LINE
                if is_long or not self._read_more():
                    line = self.line + self._text.count("\n", self._at, error.pos)
                    or_long = f", or a record is past the limit of {MAX_LINE:,} characters" * is_long
                    raise ValueError(f"{self._path}, line {line}: not JSON ({error.msg}){or_long}") from error
        line = self.line
        self._move_to(end)
        return line, value

    def _move_to(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long record is parsed in linear time."""
        more, wanted = [], max(len(self._text) - self._at, _READ_AHEAD)
        for _, part in self._parts:
            more.append(part)
            if (wanted := wanted - len(part)) <= 0:
                break
        if more:
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)
