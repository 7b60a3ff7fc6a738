"""A step as CUDA graphs, and the sizes that steps are padded to, their buckets.

A step is one graph, unless it has parts that depend on its batch's shape. Those run eagerly, between the pieces.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from ep_moe._utils.cuda_graphs import without_garbage_collection
from ep_moe._utils.tensors import cdiv, next_power_of_2

_T = TypeVar("_T")
Eagerly = Callable[[Callable[[Any], None]], None]  # a step hands it each part that no graph can hold

MAX_PROMPT_BUCKET = 4096  # tokens. In a larger step the GPU takes longer than Python.
MAX_PREFILLS = 64  # in a graph, where the unused ones cost idle programs


def decode_bucket(requests: int) -> int:
    """1, 2, 4, then steps of 8 up to 64, and of an eighth of the next power of two beyond."""
    power = next_power_of_2(requests)
    step = min(power, max(power // 8, 8))
    return cdiv(requests, step) * step


def prompt_bucket(tokens: int) -> int:
    """16, 32, 64, then steps of 128 up to 1024, and of an eighth of the next power of two beyond."""
    power = max(next_power_of_2(tokens), 16)
    step = min(power, max(power // 8, 128))
    return cdiv(tokens, step) * step


class StepGraph(Generic[_T]):
    """Capturing computes nothing. Graphs share a `pool`, so a replay overwrites the results of the others."""

    def __init__(self, step: Callable[[Eagerly], _T], stream: torch.cuda.Stream, pool: Any) -> None:
        self.pool = pool or torch.cuda.graph_pool_handle()
        self._pieces: list[torch.cuda.CUDAGraph] = []
        self._between: list[Callable[[Any], None]] = []
        # As `torch.cuda.graph` does, but once for all pieces. During a capture, the allocator cannot free its cache.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        with without_garbage_collection(), torch.cuda.stream(stream):
            self._begin_piece()
            try:
                self._results = step(self._cut)
            finally:
                self._pieces[-1].capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def replay(self, argument: Any = None) -> _T:
        """The eager parts are called with `argument`."""
        for piece, part in zip(self._pieces, self._between, strict=False):
            piece.replay()
            part(argument)
        self._pieces[-1].replay()
        return self._results

    def _cut(self, part: Callable[[Any], None]) -> None:
        self._pieces[-1].capture_end()
        self._between.append(part)
        self._begin_piece()

    def _begin_piece(self) -> None:
        self._pieces.append(torch.cuda.CUDAGraph())
        self._pieces[-1].capture_begin(self.pool, capture_error_mode="thread_local")
