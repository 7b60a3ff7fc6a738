"""Reads Parquet and Arrow files a batch at a time, and undoes what Arrow's fixed columns did to their records."""

import importlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

_BATCH = 256  # rows


def import_extra(module: str, needed_by: object) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f"reading {needed_by} needs {module}: install ep-moe with its `datasets` extra") from error


def open_zstd(path: Path) -> Any:
    return import_extra("pyarrow", path).input_stream(str(path), compression="zstd")


def arrow_rows(path: Path, is_parquet: bool) -> Iterator[tuple[int, Callable[[], Any]]]:
    """Each row's number, and a call that gives its record. No image or sound is decoded."""
    arrow, number = import_extra("pyarrow", path), 0
    try:
        with arrow.OSFile(str(path)) as file:
            for batch in _batches(arrow, file, is_parquet):
                for row in range(batch.num_rows):
                    yield (number := number + 1), partial(_record, arrow, batch, row)
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error


def _batches(arrow: Any, file: Any, is_parquet: bool) -> Iterator[Any]:
    if is_parquet:
        parquet = importlib.import_module("pyarrow.parquet").ParquetFile(file, page_checksum_verification=True)
        yield from parquet.iter_batches(_BATCH)
    elif file.read_at(6, 0) == b"ARROW1":
        reader = arrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        file.seek(0)
        yield from arrow.ipc.open_stream(file)


def _record(arrow: Any, batch: Any, row: int) -> dict[str, Any]:
    columns = zip(batch.schema, batch.columns, strict=True)
    return {field.name: _plain(arrow, column[row].as_py(), field.type) for field, column in columns}


def _plain(arrow: Any, value: Any, kind: Any) -> Any:
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if arrow.types.is_struct(kind):  # each row has the keys of all rows, with null for those that it lacked
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _plain(arrow, value[field.name], field.type) for field in present}
    if arrow.types.is_map(kind):
        return {key: _plain(arrow, item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_field") and not arrow.types.is_primitive(kind.value_type):
        return [_plain(arrow, item, kind.value_type) for item in value]
    return value
