"""A model's files, whatever their format: a config, a vocabulary, and tensors that are read only when asked for."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.models.loading.vocabulary import Vocabulary


class Stored(NamedTuple):
    shape: tuple[int, ...]
    format: str | None  # of a QuantizedWeight; None for plain floats
    # All of it, or one index of its first axis. A packed weight arrives on the device, and in memory of its own.
    read: Callable[[int | None, torch.device], Tensor | QuantizedWeight]
    problem: str | None = None  # why it cannot be read, which matters only if the model needs it


class Checkpoint(Protocol):
    name: str
    config: Any
    renames: Mapping[str, str] | None  # in place of the family's

    def vocabulary(self, tokenizer: Any = None) -> Vocabulary: ...

    def tensors(self) -> AbstractContextManager[dict[str, Stored]]: ...
