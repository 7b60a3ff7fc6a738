"""Files that a kill leaves either as they were or complete, and that say which format they have."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of `path` in one step."""
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        flush(draft)
        draft.replace(path)
        flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the lock on the file `path`, which is made if it is missing. A kill releases it."""
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OSError(f"another job is using '{path}': wait for it to end, or choose another output") from error
        yield


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_format(path: Path, header: Mapping[str, Any], name: str, version: int) -> None:
    if header.get("format") != name:
        raise ValueError(f"'{path}' is not an {name}")
    if str(header.get("version")) != str(version):
        raise ValueError(f"'{path}' has format version {header.get('version')}, but this ep_moe reads {version}")
