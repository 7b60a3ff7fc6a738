"""A checkpoint is a config, a vocabulary, and tensors that are read only when asked for.

This file also reads transformers' layout, from a folder or the Hub. Its weights are plain or quantised.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ep_moe.hf.files import FLOATS, dtype_of, stored_tensors
from ep_moe.hf.hub import model_file
from ep_moe.hf.packed_slices import PackedSlice, plain_slices
from ep_moe.hf.quantization import quantization_of
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.models.families import config_of
from ep_moe.models.loading.vocabulary import Vocabulary, try_tokenizer, vocabulary_of


class Stored(NamedTuple):
    shape: tuple[int, ...]
    format: str | None  # of a QuantizedWeight; None for plain floats
    # Reads it all, or one index of its first axis. A packed weight arrives on the device, as [out, in].
    read: Callable[[int | None, torch.device], Tensor | QuantizedWeight]
    problem: str | None = None  # why it cannot be read, which matters only if the model needs it
    transposed: bool = False  # whether `shape` gives a packed weight as [E, in, out]


class Checkpoint(Protocol):
    name: str
    config: Any
    renames: Mapping[str, str] | None  # in place of the family's

    def vocabulary(self, tokenizer: Any = None) -> Vocabulary: ...

    def tensors(self, is_needed: Callable[[str], bool]) -> AbstractContextManager[dict[str, Stored]]:
        """Those that are not needed are left out, and may be in any format."""


class SafetensorsCheckpoint:
    renames: Mapping[str, str] | None = None

    def __init__(self, name: str, revision: str | None) -> None:
        settings = read_settings(name, revision)
        self.name, self._revision, self.config = name, revision, config_of(name, settings)
        self._quantization = quantization_of(self.config)
        if self._quantization and dtype_of(self.config) is None:  # as in gpt-oss's config
            self.config.dtype = torch.bfloat16

    def vocabulary(self, tokenizer: Any = None) -> Vocabulary:
        return read_vocabulary(self.name, self._revision, self.config, tokenizer)

    @contextmanager
    def tensors(self, is_needed: Callable[[str], bool]) -> Iterator[dict[str, Stored]]:
        with stored_tensors(self.name, revision=self._revision) as slices:
            with naming(self.name):
                plain = plain_slices({name: slices[name] for name in filter(is_needed, slices)}, self._quantization)
            yield {name: _stored(part) for name, part in plain.items()}


@contextmanager
def naming(source: str) -> Iterator[None]:
    """Adds the checkpoint's name to an error about one of its tensors."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in '{source}', {error}") from error


def read_settings(name: str, revision: str | None) -> dict[str, Any]:
    """The contents of config.json."""
    import transformers

    if not model_file(name, "config.json", revision):
        raise FileNotFoundError(f"the model '{name}' has no config.json")
    return transformers.PreTrainedConfig.get_config_dict(name, revision=revision)[0]


def read_vocabulary(name: str, revision: str | None, config: Any, tokenizer: Any) -> Vocabulary:
    """Prompts of ids need no tokenizer, so one that cannot be loaded is an error only for text."""
    import transformers

    problem, settings = Vocabulary.why_no_tokenizer, config
    if tokenizer is None:
        tokenizer, problem = try_tokenizer(name, revision, config=config)
    if model_file(name, "generation_config.json", revision):
        settings = transformers.GenerationConfig.from_pretrained(name, revision=revision)
    return vocabulary_of(config, settings, tokenizer, problem)


def _stored(part: Any) -> Stored:
    def chosen(index: int | None) -> slice | int:
        return slice(None) if index is None else index

    shape, dtype = tuple(part.get_shape()), part.get_dtype()
    if isinstance(part, PackedSlice):
        format, transposed = part.scheme.format, part.transposed
        return Stored(shape, format, lambda index, device: part.packed(device, chosen(index)), None, transposed)
    expected = f"{', '.join(FLOATS)}, or a format that the quantization_config describes"
    problem = None if dtype in FLOATS else f"has dtype {dtype}, expected {expected}"
    return Stored(shape, None, lambda index, device: part[chosen(index)], problem)
