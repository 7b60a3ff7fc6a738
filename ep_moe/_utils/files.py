"""Atomic writes, file locks, and the checks on JSON files that state their format and version."""

import errno
import fcntl
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

_BUSY = "another job is using '{}': wait for it to end, or choose another output"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` after the block. A kill leaves the old file or the new one."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        flush(temporary)
        temporary.replace(path)
        flush(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, protects: Path | None = None) -> Iterator[BinaryIO]:
    """Lock the file `path`, creating it if need be. A kill releases it. Errors name `protects`, if that is given."""
    name = protects or path
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise OSError(_BUSY.format(name)) from error
        except OSError as error:
            raise OSError(f"cannot lock '{name}' ({error.strerror}): write to a file system with flock") from error
        yield file


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Lock `folder`, creating it if need be. The lock file is removed after the block."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(path := folder / ".lock", folder) as file:
        if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
            raise OSError(_BUSY.format(folder))  # its holder removed the file between our opening and locking it
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Raise a failed write as an OSError, which says so if the disk is full.

    `torch.save` buries that error under a RuntimeError. safetensors and tokenizers only put its number in a message.
    """
    try:
        yield
    except Exception as error:
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        found = re.search(r"\(os error (\d+)\)", str(error))
        code = cause.errno if isinstance(cause, OSError) else found and int(found[1])
        reason = "the disk is full, so " if code in (errno.ENOSPC, errno.EDQUOT) else ""
        if code and (reason or not isinstance(error, OSError)):
            raise OSError(code, f"{reason}'{path}' was not written: {os.strerror(code)}") from error
        raise


def check_is_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file" if path.exists() else f"{path} does not exist")


def write_json(path: Path, content: Any) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"'{path}' is truncated or damaged: {error}") from error
    return content if isinstance(content, dict) else {}


def check_replaceable(path: Path, what: str, *keys: str) -> None:
    """Refuse to overwrite a file, unless it is empty or an earlier `what`: a JSON object with these keys."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file, suppress(ValueError, RecursionError):
            if file.read(1) == b"{" and read_json(path).keys() >= set(keys):
                return
        raise FileExistsError(f"'{path}' exists and is no {what}: remove it, or name another file")


def flush(path: Path) -> None:
    """fsync a file, or the list of names in a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_format(path: Path, header: Mapping[str, Any], name: str, version: int) -> int:
    """Return the file's version, which may be any up to `version`."""
    if header.get("format") != name:
        raise ValueError(f"'{path}' is not an {name}")
    found, known = header.get("version"), [str(number) for number in range(1, version + 1)]
    if str(found) not in known:
        raise ValueError(f"'{path}' has format version {found}, but this ep_moe reads {' and '.join(known)}")
    return int(header["version"])
