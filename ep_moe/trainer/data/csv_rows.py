"""Reads a CSV or TSV table, with every cell as the text that it holds."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, dropwhile, islice, tee
from pathlib import Path
from typing import Any

from ep_moe._utils.lines import MAX_LINE, Numbered, format_suffix
from ep_moe.trainer.data.conversions import from_json
from ep_moe.trainer.data.records import EXPECTED, FIELDS, FORMS, NAME_COLUMNS

_DELIMITERS = ",\t;|"
_PREAMBLE = re.compile(r"[,;|\s]*|sep=.\n")  # empty rows, and the line with which Excel is told the delimiter
_FLAGS = ("label", "kto_tag")
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def csv_rows(path: Path, numbered: Numbered, columns: Mapping[str, str]) -> Iterator[tuple[int, Callable[[], Any]]]:
    """For each row that is not empty, the line on which it starts, and a call that gives its record."""
    numbered = dropwhile(lambda line: _PREAMBLE.fullmatch(line[1]), numbered)
    if (header := next(numbered, None)) is None:
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    dialect, names = _header(path, *header, columns)
    lines, copies = tee(line for _, line in chain([header], numbered))
    rows = csv.reader(lines, strict=True, **dialect)
    number, first = header[0], None
    try:
        for row in rows:
            first = first or row
            own_lines = list(islice(copies, header[0] + rows.line_num - number))
            if dialect["delimiter"] == "\t" and _are_rows(own_lines, len(names)):
                raise ValueError(
                    f"{path}, line {number}: a quote joins {len(own_lines)} lines that could each be a row: if it is "
                    "text, put its cell in quotes and double it, and otherwise write the table as CSV or JSONL"
                )
            if row != first and any(cell.strip() for cell in row):  # joined files repeat the header
                if len(row) != len(names):
                    raise csv.Error(f"the row has {len(row)} cells, but the header has {len(names)}")
                yield number, partial(_record, dict(zip(names, row, strict=True)), columns)
            number = header[0] + rows.line_num
    except csv.Error as error:
        advice = "put a cell that holds the delimiter, a quote or a line break in quotes, and double its own quotes"
        raise ValueError(f"{path}, line {number}: {error}: {advice}") from error


def _are_rows(lines: list[str], cells: int) -> bool:
    """Many programs write TSV without quoting, so a quote that opens a cell may be its text."""
    tabs = [line.count("\t") for line in lines if line.strip()]
    return len(tabs) > 1 and set(tabs) == {cells - 1}


def _record(cells: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Restore a prompt and a completion that are lists of messages. Left as text, they would be learnt as JSON."""
    pair = [columns.get(field, field) for field in ("prompt", "completion")]
    if _MESSAGES.match(cells.get(pair[0], "")) and pair[1] in cells:
        cells |= {name: from_json(name, cells[name]) for name in pair if _MESSAGES.match(cells[name])}
    return cells


def _header(path: Path, number: int, line: str, columns: Mapping[str, str]) -> tuple[dict[str, Any], list[str]]:
    """The dialect and the names. The delimiter is the one with which the header has the columns that a record needs."""
    spellings = {name.lower(): name for name in (*FIELDS, *_FLAGS, *columns.values())}
    splits = {}
    # A table of one column does not show its delimiter.
    for delimiter in "\t" * (format_suffix(path) == ".tsv") + _DELIMITERS:
        # Spaces after the delimiter are part of the cells, unless the header has them too.
        is_spaced = 0 < line.count(delimiter) == line.count(delimiter + " ")
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
        splits[delimiter] = cells = next(csv.reader([line], **dialect))
        names = [cell if cell in columns.values() else spellings.get(cell.strip().lower(), cell) for cell in cells]
        fields = {*names, *columns}
        if set(names) >= set(columns.values()) and any(fields >= set(needed) for needed in FORMS.values()):
            if twice := [name for name in spellings.values() if names.count(name) > 1]:
                raise ValueError(f'{path}, line {number}: two columns are named "{twice[0]}": rename one')
            return dialect, names
    cells = max(splits.values(), key=len)
    missing = [column for column in columns.values() if column not in cells]
    wanted = f'the column "{missing[0]}"' if missing else f"columns named {EXPECTED}"
    raise ValueError(
        f"{path} is a CSV or TSV table, whose header on line {number} has {cells!r:.200}, expected {wanted}: "
        f"put the header first, and {NAME_COLUMNS}"
    )
