"""Reads a user's file line by line, and detects from its content whether it is JSONL, other JSON, a table or text."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

MAX_LINE = 64_000_000  # characters
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_HEAD_LINES, _HEAD_SIZE = 64, 1 << 20  # how much of a file is read to detect its format
PARQUET, ARROW = rb"PAR1[\x00-\x1f]", rb"ARROW1\0|\xff\xff\xff\xff"
GZIP, ZSTD, XZ, BZIP2 = rb"\x1f\x8b", rb"\x28\xb5\x2f\xfd", rb"\xfd7zXZ", rb"BZh\d1AY&SY"
_SIGNATURES = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/": "a Git LFS pointer, not the data: run `git lfs pull`",
    PARQUET: "a Parquet file: convert it to JSONL",
    ARROW: "an Arrow file: convert it to JSONL",
    GZIP: "compressed with gzip: unpack it",
    ZSTD: "compressed with zstd: unpack it",
    XZ: "compressed with xz: unpack it",
    BZIP2: "compressed with bzip2: unpack it",
    rb"PK\x03\x04": "a zip archive, or an Office document: unpack it, or save it as text",
    rb"%PDF-\d": "a PDF: extract its text",
}
_OBJECT = re.compile(r"""\s*\{\s*(["'])[^\n]{0,200}?\1\s*:""")
_ARRAY = re.compile(r"""\s*\[\s*(\[\s*)?(\{\s*"|"[^\n]*"\s*(,\s*"|\]\s*\Z))""")
_COLUMN = re.compile(
    r"text|prompt|completion|messages|conversations?|instruction|input|output|question|answer|response|content", re.I
)


Numbered = Iterator[tuple[int, str]]  # counted from 1; blank lines and line ends are kept


class Format(Enum):
    TEXT = auto()
    JSONL = auto()
    JSON_ARRAY = auto()
    INDENTED_JSON = auto()
    TABLE = auto()


_NOT_LINES = {
    Format.JSON_ARRAY: "a JSON array, expected one object on each line: convert it with `jq -c '.[]'`",
    Format.INDENTED_JSON: "indented JSON, expected one object on each line: convert it with `jq -c`",
    Format.TABLE: "a CSV or TSV table: convert it to JSONL, with one object for each row",
}


class Lines(NamedTuple):
    is_json: bool
    numbered: Numbered


@contextmanager
def open_lines(path: Path, jsonl: bool = False) -> Iterator[Lines]:
    """Reads once, so `path` may be a pipe. Raises ValueError, with the path, for anything but JSONL and UTF-8 text."""
    with path.open("rb") as file, decode_lines(path, file) as (found, parts):
        if found in _NOT_LINES:
            raise ValueError(f"{path} is {_NOT_LINES[found]}")
        yield Lines(found == Format.JSONL or jsonl, whole_lines(path, parts))


@contextmanager
def decode_lines(path: Path, file: BinaryIO) -> Iterator[tuple[Format, Numbered]]:
    """The format of UTF-8 text, and its lines. A line past the limit comes in several parts, with one number."""
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape") as text:
        parts = _parts(path, text)
        head, size = [], 0
        for number, line in parts:
            head.append((number, line))
            size += len(line)
            if size >= _HEAD_SIZE or (number >= _HEAD_LINES and line.strip()):
                break
        yield _format(format_suffix(path), [line for _, line in head if line.strip()]), chain(head, parts)


def whole_lines(path: Path, parts: Numbered) -> Numbered:
    for number, line in parts:
        if len(line) > MAX_LINE and not line.endswith("\n"):
            raise ValueError(f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters: split it")
        yield number, line


def format_suffix(path: Path) -> str:
    """The part of the name that helps to tell the format, where the content leaves it open."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path).suffix.lower()


def parse_json(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON ({error.msg}, column {error.colno}): expected one object on each line") from error
    except RecursionError as error:
        raise ValueError("the JSON is nested too deeply") from error


def _parts(path: Path, file: TextIO) -> Numbered:
    number = 1
    for index, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), "")):
        if index == 0:
            for signature, what in _SIGNATURES.items():
                if re.match(signature, line[:64].encode(errors="surrogateescape")):
                    raise ValueError(f"{path} is {what}")
        if "\0" in line:  # UTF-16 can pass for UTF-8
            raise ValueError(f"{path}, line {number}: not UTF-8 text (it holds NUL bytes): save the file as UTF-8")
        if not (line.isascii() or line == line.encode(errors="replace").decode()):
            raise ValueError(f"{path}, line {number}: not UTF-8 text: save the file as UTF-8")
        yield number, line
        number += line.endswith("\n")


def _format(suffix: str, lines: list[str]) -> Format:
    start = "".join(line[:1000] for line in lines[:8])
    if _ARRAY.match(start):
        return Format.JSON_ARRAY
    if _OBJECT.match(start) and lines[0].strip() == "{":
        return Format.INDENTED_JSON
    # Most lines count too, so that a title above JSONL is an error, and does not turn the rest into text.
    if _OBJECT.match(start) or 2 * sum(bool(_OBJECT.match(line)) for line in lines) >= max(len(lines), 1):
        return Format.JSONL
    if suffix in (".csv", ".tsv") or _is_table(lines):
        return Format.TABLE
    return Format.JSONL if suffix in JSON_SUFFIXES else Format.TEXT


def _is_table(lines: list[str]) -> bool:
    """Whether a row of column names is followed by rows of as many cells."""
    for delimiter in ",;\t":
        rows: list[list[str]] = []
        with suppress(csv.Error):  # a cell past the module's limit
            rows.extend(islice(csv.reader(lines, delimiter=delimiter), 8))
        if len(rows) < 2:
            continue
        names, cells = rows[0], rows[1:-1] or rows[1:]  # the last row may be incomplete
        known = any(_COLUMN.fullmatch(name.strip()) for name in names)
        if len(names) == 1:
            is_table = known and names[0].islower()
        elif known:  # in prose, a space follows the comma and there is more than one word
            is_table = all(re.fullmatch(r"(\w[\w .:-]{0,40})?| \w+", name) for name in names)
            is_table = is_table and (len(cells[0]) == len(names) or len(rows) == 2)
        else:
            is_table = all(re.fullmatch(r"[^\W\d][\w.-]*", name) for name in names)
            is_table = is_table and all(len(row) == len(names) for row in cells)
        if is_table:
            return True
    return False
