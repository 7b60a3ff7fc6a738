"""Reads a file of any format as documents, each of which parses to a record.

JSON and CSV do not go through Arrow, whose readers guess types: they would turn "007" into 7 and "NA" into null.
"""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ep_moe._utils import lines
from ep_moe._utils.files import check_is_file
from ep_moe._utils.lines import Format, Numbered, decode_lines, parse_json, whole_lines
from ep_moe.trainer.data.arrow import arrow_rows, open_zstd
from ep_moe.trainer.data.csv_rows import csv_rows
from ep_moe.trainer.data.json_values import json_values

_TEXT_BLOCK = 1 << 20  # characters
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    lines.GZIP: gzip.open,
    lines.BZIP2: bz2.open,
    lines.XZ: lzma.open,
    lines.ZSTD: open_zstd,
}


class Document(NamedTuple):
    location: str
    # Only the rank that tokenizes a document calls it. It raises ValueError, to which the caller adds the location.
    parse: Callable[[], Any]


def read_documents(path: Path, columns: Mapping[str, str]) -> Iterator[Document]:
    """Each record of a file, or a text file whole, in blocks if it is very long. A table must have the `columns`."""
    check_is_file(path)  # every rank reads it, which a pipe does not allow
    with path.open("rb") as file:
        start = file.read(16)
    if (is_parquet := bool(re.match(lines.PARQUET, start))) or re.match(lines.ARROW, start):
        documents = (Document(f"{path}, row {number}", parse) for number, parse in arrow_rows(path, is_parquet))
    else:
        opener = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)
        documents = _decoded(path, opener or partial(open, mode="rb"), columns)  # type: ignore[assignment]
    if (first := next(documents, None)) is None:
        raise ValueError(f"{path} is empty")
    yield first
    yield from documents


def _decoded(path: Path, opener: Callable[[Path], Any], columns: Mapping[str, str]) -> Iterator[Document]:
    try:
        with opener(path) as file, decode_lines(path, file) as (found, parts):
            if found in (Format.JSON_ARRAY, Format.INDENTED_JSON):
                for number, (line, value) in enumerate(json_values(path, parts), start=1):
                    yield Document(f"{path}, record {number} on line {line}", partial(_checked, value))
            elif found == Format.JSONL:
                for number, text in whole_lines(path, parts):
                    if text := text.strip():
                        yield Document(f"{path}, line {number}", partial(_parse_line, text))
            elif found == Format.TABLE or columns:
                for number, parse in csv_rows(path, whole_lines(path, parts), columns):
                    yield Document(f"{path}, line {number}", parse)
            else:
                for number, text in _blocks(whole_lines(path, parts)):
                    yield Document(f"{path}, line {number}", {"text": text}.copy)
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):  # the system's error, and not a decompressor's
            raise
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _blocks(numbered: Numbered) -> Numbered:
    block: list[str] = []
    size, first = 0, 1
    for number, line in numbered:
        block.append(line)
        if (size := size + len(line)) >= _TEXT_BLOCK:
            if (text := "".join(block)).strip():
                yield first, text
            block, size, first = [], 0, number + 1
    if text := "".join(block).rstrip():
        yield first, text


def _parse_line(line: str) -> Any:
    return _checked(parse_json(line))


def _checked(record: Any) -> Any:
    try:
        json.dumps(record, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise ValueError("a string holds half of a surrogate pair, which is no character") from error
    return record
