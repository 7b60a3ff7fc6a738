"""The reference model of a KL penalty: the model itself, with the values that its trained parameters started with.

That costs one more copy of each rank's trained shards, where TRL would load a whole model on every rank. It also gives
the model's own bits, with any kind of adapters and on a packed base.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class Reference:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._others = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The model is the reference inside the block. No backward pass may be waiting."""
        was_training = self._model.training
        self._model.eval()
        self._swap()
        try:
            yield
        finally:
            self._swap()
            self._model.train(was_training)

    @torch.no_grad()
    def _swap(self) -> None:
        """By copying, since FSDP2, CUDA graphs and the Engine hold the parameters' addresses."""
        for name, parameter in self._model.named_parameters():
            if name in self._others:
                present = parameter.detach().clone()
                parameter.copy_(self._others[name])
                self._others[name] = present
