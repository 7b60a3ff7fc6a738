"""Files that a kill leaves either as they were or complete, and that say which format they have."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any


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
        _lock(file, path)
        yield


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Hold the lock on `folder`, which is made if it is missing. The lock's file is there only meanwhile."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".lock"
    with path.open("ab") as file:
        _lock(file, folder)
        if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
            raise _busy(folder)  # its holder removed the file between our opening and locking it
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _lock(file: IO[bytes], what: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise _busy(what) from error
    except OSError as error:
        raise OSError(f"cannot lock '{what}' ({error.strerror}): write to a file system with flock") from error


def _busy(what: Path) -> OSError:
    return OSError(f"another job is using '{what}': wait for it to end, or choose another output")


@contextmanager
def writing_with_torch() -> Iterator[None]:
    """`torch.save` follows a failed write with a RuntimeError of its own. Raise the cause, such as a full disk."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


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
