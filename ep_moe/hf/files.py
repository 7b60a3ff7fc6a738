"""Opens a checkpoint's safetensors files lazily, and inspects their tensors: dtypes, shapes and checksums."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ep_moe.hf.hub import weight_files

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """CRC-32 of the names, shapes, dtypes and bytes of tensors on the CPU."""
    total = 0
    for name in sorted(tensors):
        tensor = tensors[name].contiguous()
        total = zlib.crc32(f"{name} {list(tensor.shape)} {tensor.dtype}".encode(), total)
        if tensor.numel():
            total = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data, total)
    return total


def dtype_of(config: Any) -> torch.dtype | None:
    return config.dtype or config.get_text_config().dtype


def main_dtype(stored: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype of the largest of these lazy slices, or None if that is not a float of 16 bits or more."""
    largest = max(stored.values(), key=lambda part: math.prod(part.get_shape()), default=None)
    return None if largest is None else FLOATS.get(largest.get_dtype())


def same_values(first: Any, second: Any) -> bool:
    """Compares two lazy slices, some rows at a time."""
    blocks = (slice(start, start + 4096) for start in range(0, first.get_shape()[0], 4096))
    same_shape = first.get_shape() == second.get_shape()
    return same_shape and all(torch.equal(first[rows].double(), second[rows].double()) for rows in blocks)


def open_tensors(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"the file '{path}' does not exist")
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(
            f"'{path}' is truncated, or is not a safetensors file: {_truncated_tensor(path) or error}"
        ) from error


def _truncated_tensor(path: Path) -> str | None:
    """Name the tensor that the file ends in, if its header is complete."""
    with path.open("rb") as file, suppress(ValueError, LookupError, TypeError, AttributeError):
        header_size = int.from_bytes(file.read(8), "little")
        if (held := path.stat().st_size - 8 - header_size) >= 0:
            tensors = json.loads(file.read(header_size)).items()
            ends = [(entry["data_offsets"][1], name) for name, entry in tensors if name != "__metadata__"]
            return f"it ends inside {min(end for end in ends if end[0] > held)[1]}"
    return None


@contextmanager
def stored_tensors(name_or_path: str, **hub_options: Any) -> Iterator[dict[str, Any]]:
    """A checkpoint's tensors as lazy slices: only the parts that are indexed are read."""
    stored: dict[str, Any] = {}
    with ExitStack() as files:
        for path in weight_files(name_or_path, **hub_options):
            file = files.enter_context(open_tensors(path))
            if repeated := stored.keys() & file.keys():
                raise ValueError(f"'{name_or_path}' holds {min(repeated)} in two files")
            stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118 (it is no dict)
        yield stored


def check_shapes(source: str, stored: Mapping[str, Sequence[int]], wanted: Mapping[str, Sequence[int]]) -> None:
    """Raise unless the stored tensors have exactly the model's names and shapes. `source` names them in errors."""
    if missing := [name for name in wanted if name not in stored]:
        raise ValueError(f"{source} lacks {_some(missing)}")
    if extra := [name for name in stored if name not in wanted]:
        raise ValueError(f"{source} holds {_some(extra)}, which the model does not have")
    for name, shape in wanted.items():
        if list(stored[name]) != list(shape):
            raise ValueError(f"{name} has shape {list(stored[name])} in {source}, but {list(shape)} in the model")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
