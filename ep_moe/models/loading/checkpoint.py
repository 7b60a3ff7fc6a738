"""A checkpoint is a config, a vocabulary, and tensors that are read only when asked for.

This file also reads transformers' layout, from a folder or the Hub. Its weights are plain or block-scaled FP8.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.hf.files import FLOATS, stored_tensors
from ep_moe.hf.hub import model_file
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.kernels.quant.weight import checked_block
from ep_moe.models.families import config_of
from ep_moe.models.loading.vocabulary import Vocabulary, end_tokens, try_tokenizer


class Stored(NamedTuple):
    shape: tuple[int, ...]
    format: str | None  # of a QuantizedWeight; None for plain floats
    # Reads it all, or one index of its first axis. A packed weight arrives on the device, in its own memory.
    read: Callable[[int | None, torch.device], Tensor | QuantizedWeight]
    problem: str | None = None  # why it cannot be read, which matters only if the model needs it


class Checkpoint(Protocol):
    name: str
    config: Any
    renames: Mapping[str, str] | None  # in place of the family's

    def vocabulary(self, tokenizer: Any = None) -> Vocabulary: ...

    def tensors(self) -> AbstractContextManager[dict[str, Stored]]: ...


class SafetensorsCheckpoint:
    renames: Mapping[str, str] | None = None

    def __init__(self, name: str, revision: str | None) -> None:
        settings = read_settings(name, revision)
        self.name, self._revision, self.config = name, revision, config_of(name, settings)
        self._block = _fp8_block(settings.get("quantization_config"))

    def vocabulary(self, tokenizer: Any = None) -> Vocabulary:
        return read_vocabulary(self.name, self._revision, self.config, tokenizer)

    @contextmanager
    def tensors(self) -> Iterator[dict[str, Stored]]:
        with stored_tensors(self.name, revision=self._revision) as slices:
            packed = {name for name, part in slices.items() if self._block and part.get_dtype() == "F8_E4M3"}
            scales = {name: slices.pop(f"{name}_scale_inv", None) for name in packed}
            yield {
                name: _fp8(name, part, scales[name], self._block) if name in packed else _plain(part)
                for name, part in slices.items()
            }


def read_settings(name: str, revision: str | None) -> dict[str, Any]:
    """The contents of config.json."""
    import transformers

    if not model_file(name, "config.json", revision):
        raise FileNotFoundError(f"the model '{name}' has no config.json")
    return transformers.PreTrainedConfig.get_config_dict(name, revision=revision)[0]


def read_vocabulary(name: str, revision: str | None, config: Any, tokenizer: Any) -> Vocabulary:
    """Prompts of ids need no tokenizer, so one that cannot be loaded is an error only for text."""
    import transformers

    problem, text_config, settings = Vocabulary.why_no_tokenizer, config.get_text_config(), config
    if tokenizer is None:
        tokenizer, problem = try_tokenizer(name, revision, config=config)
    if model_file(name, "generation_config.json", revision):
        settings = transformers.GenerationConfig.from_pretrained(name, revision=revision)
    return Vocabulary(text_config.vocab_size, end_tokens(settings, text_config, tokenizer), tokenizer, problem)


def _fp8_block(quantization: dict[str, Any] | None) -> tuple[int, ...]:
    if not quantization:
        return ()
    method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
    if method != "fp8" or block is None or quantization.get("activation_scheme", "dynamic") != "dynamic":
        expected = "'fp8' with a weight_block_size and dynamic activation scales, or a GGUF file"
        raise ValueError(f"the model is quantised by {method!r}, expected {expected}")
    return checked_block(block)


def _sliced(part: Any, index: int | None) -> torch.Tensor:
    return part[slice(None) if index is None else index]


def _plain(part: Any) -> Stored:
    dtype = part.get_dtype()
    expected = f"{', '.join(FLOATS)}, or F8_E4M3 with a quantization_config"
    problem = None if dtype in FLOATS else f"has dtype {dtype}, expected {expected}"
    return Stored(tuple(part.get_shape()), None, lambda index, device: _sliced(part, index), problem)


def _fp8(name: str, part: Any, scales: Any, block: tuple[int, ...]) -> Stored:
    def read(index: int | None, device: torch.device) -> QuantizedWeight:
        values, factors = (_sliced(each, index).to(device, copy=True) for each in (part, scales))
        return QuantizedWeight.from_fp8(values, factors, block)

    shape, problem = part.get_shape(), None
    grid = [*shape[:-2], *map(cdiv, shape[-2:], block)]
    if scales is None:
        problem = f"is FP8, but its {name}_scale_inv is missing"
    elif scales.get_shape() != grid:
        problem = (
            f"needs scales {grid} for blocks of {list(block)}, but {name}_scale_inv has shape {scales.get_shape()}"
        )
    return Stored(tuple(shape), "FP8", read, problem)
