"""Reads a transformers checkpoint into a split model, each rank taking only its own parts from the files.

Names and layouts on disk differ from those in memory. transformers' own conversion rules are followed, but applied to
just the experts that this rank holds.
"""

import copy
import json
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ep_moe.integrations.hub import weight_files
from ep_moe.parallel.dtensor import fill_from, local_tensor, own_slices

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
_QUANTISED = ("F8", "F4", "F6")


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
    """That of the largest of these lazy slices, if it is a plain float."""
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
        raise ValueError(f"'{path}' is truncated, or is not a safetensors file: {_first_cut(path) or error}") from error


def _first_cut(path: Path) -> str | None:
    """Name the tensor that the file ends in, if its header is whole."""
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
    if missing := [name for name in wanted if name not in stored]:
        raise ValueError(f"{source} lacks {_some(missing)}")
    if extra := [name for name in stored if name not in wanted]:
        raise ValueError(f"{source} holds {_some(extra)}, which the model does not have")
    for name, shape in wanted.items():
        if list(stored[name]) != list(shape):
            raise ValueError(f"{name} has shape {list(stored[name])} in {source}, but {list(shape)} in the model")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@dataclass
class Source:
    """The stored tensors that make one tensor of the model, or a few."""

    target: str
    converter: Any  # None if one stored tensor is the target as it stands
    parts: dict[str, list[tuple[str, Any]]] = field(default_factory=dict)  # by pattern: (key, lazy slice)

    def only_part(self) -> Any:
        return next(iter(self.parts.values()))[0][1]

    def shapes(self, model: Any) -> dict[str, torch.Size]:
        converted = self._convert(model, lambda part: torch.empty(part.get_shape(), device="meta"))
        return {name: tensor.shape for name, tensor in converted.items()}

    def check_numbering(self) -> None:
        """Experts are stacked in the order of their keys, so a gap would shift all that follow."""
        for parts in self.parts.values() if self.converter and self._stacks_experts() else ():
            for expert, (key, _) in enumerate(parts):
                if len(parts) > 1 and int(re.findall(r"\.(\d+)\.", key)[-1]) != expert:
                    raise ValueError(f"the checkpoint has {key} where expert {expert} should be")

    def read_into(self, model: Any, state: dict[str, Tensor]) -> None:
        tensor = state[self.target]
        if self.converter is None:
            fill_from(tensor, self.only_part())
        elif not self._stacks_experts():
            for name, converted in self._convert(model, lambda part: part[...]).items():
                fill_from(state[name], converted)
        elif local_tensor(tensor).numel():
            experts, *within = own_slices(tensor)
            local_tensor(tensor).copy_(self._convert(model, lambda part: part[...], experts)[self.target][:, *within])

    def _stacks_experts(self) -> bool:
        stack, *others = [(type(step).__name__, getattr(step, "dim", None)) for step in self.converter.operations]
        return stack == ("MergeModulelist", 0) and others in ([], [("Concatenate", 1)])

    def _convert(self, model: Any, read: Callable[[Any], Tensor], chosen: slice = slice(None)) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: read(self.only_part())}
        converter = copy.deepcopy(self.converter)
        for pattern, parts in self.parts.items():
            for key, part in parts[chosen]:
                converter.add_tensor(self.target, key, pattern, read(part))
        try:
            converted = converter.convert(self.target, model=model, config=model.config)
        except RuntimeError as error:
            raise ValueError(f"the stored parts of {self.target} do not fit together: {error}") from error
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in converted.items()}


def targets_of(model: Any, keys: Iterable[str], tensors: Mapping[str, Tensor]) -> dict[str, tuple[str, Any, str]]:
    """For each stored key: its name in a model with these `tensors`, its converter if any, and the pattern that fits.

    A model that has no rules of its own yet is given its family's.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    if getattr(model, "_weight_conversions", None) is None:
        model._weight_conversions = get_model_conversion_mapping(model)
    converters = [rule for rule in model._weight_conversions if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in model._weight_conversions if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    targets = {}
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, tensors)
        if target not in tensors and key in tensors:
            target, pattern = key, None
        targets[key] = target, by_pattern.get(pattern), pattern or key
    return targets


def match_sources(model: Any, stored: dict[str, Any]) -> tuple[list[Source], list[str]]:
    """Group the `stored` lazy slices by what they make in `model`. Also return the keys that it has no use for."""
    state = model.state_dict()
    ignored = [r"rotary_emb\.inv_freq", *(model._keys_to_ignore_on_load_unexpected or ())]
    sources: dict[str, Source] = {}
    unused = []
    for key, (target, converter, pattern) in targets_of(model, stored, state).items():
        if stored[key].get_dtype().startswith(_QUANTISED):
            raise ValueError(f"{key} has dtype {stored[key].get_dtype()}: quantised weights cannot be trained")
        if target in state:
            source = sources.setdefault(target, Source(target, converter))
            source.parts.setdefault(pattern, []).append((key, stored[key]))
        elif not any(re.search(expression, target) for expression in ignored):
            unused.append(key)
    for source in sources.values():
        source.check_numbering()
    return list(sources.values()), unused
