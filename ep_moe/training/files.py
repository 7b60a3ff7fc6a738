"""Versioned files that a kill leaves either as they were or complete."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from ep_moe.integrations.weights import open_tensors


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


def write_tensors(path: str | os.PathLike, tensors: dict[str, Tensor], name: str, version: int, **notes: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as draft:
        tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
        save_file(tensors, draft, {"format": name, "version": str(version), **notes})


def read_tensors(path: str | os.PathLike, name: str, version: int) -> tuple[dict[str, Tensor], dict[str, str]]:
    with open_tensors(Path(path)) as file:
        notes = file.metadata() or {}
        check_format(Path(path), notes, name, version)
        return {key: file.get_tensor(key) for key in file.keys()}, notes  # noqa: SIM118 (it is no dict)
