"""safetensors files with a format name, a version and a checksum, for adapters and recorded routing."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ep_moe._utils.files import atomic_write, check_format, explain_write_errors
from ep_moe.hf.files import checksum, open_tensors
from ep_moe.hf.hub import SINGLE_FILE


def write_tensors(path: str | os.PathLike, tensors: dict[str, Tensor], name: str, version: int, **notes: str) -> None:
    """Replaces only an empty file, or one of the same format."""
    path = Path(path)
    if path.exists() and not _has_format(path, name):
        raise FileExistsError(f"'{path}' exists and is not an {name}: remove it, or name another file")
    if path.name == SINGLE_FILE and path.with_name("config.json").exists():
        raise ValueError(f"transformers would take '{path}' for the model in that folder: name another file")
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary:
            tensors = {key: tensor.cpu().contiguous() for key, tensor in tensors.items()}
            header = {"format": name, "version": str(version), "checksum": str(_checksum(tensors, notes))}
            save_file(tensors, temporary, header | notes)


def read_tensors(path: str | os.PathLike, name: str, version: int) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, and the `notes` that were written with them."""
    with open_tensors(Path(path)) as file:
        header = file.metadata() or {}
        check_format(Path(path), header, name, version)
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
    notes = {key: value for key, value in header.items() if key not in ("format", "version", "checksum")}
    if "checksum" in header and header["checksum"] != str(_checksum(tensors, notes)):
        raise ValueError(f"'{path}' is damaged: it does not match its checksum")
    return tensors, notes


def _checksum(tensors: dict[str, Tensor], notes: dict[str, str]) -> int:
    return zlib.crc32(repr(sorted(notes.items())).encode(), checksum(tensors))


def _has_format(path: Path, name: str) -> bool:
    if not path.is_file():
        return False
    with suppress(ValueError), open_tensors(path) as file:
        return (file.metadata() or {}).get("format") == name
    return path.stat().st_size == 0
