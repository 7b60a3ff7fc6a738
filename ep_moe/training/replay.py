"""Records which experts each token took, and makes a later forward pass take the same ones."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import torch
from torch import Tensor, nn

from ep_moe.moe.tracker import Tracker
from ep_moe.training.balance import require_trackers, track_routing
from ep_moe.training.tensor_files import read_tensors, write_tensors

_FORMAT, _VERSION = "ep_moe routing record", 1


class RoutingRecord:
    """`ids` [layers, ..., tokens, K], where `...` is the batch. A token whose ids are all -1 is routed freely."""

    def __init__(self, ids: Tensor | None = None) -> None:
        self._calls: list[list[Tensor]] = [] if ids is None else [[layer] for layer in _checked(ids)]

    @property
    def ids(self) -> Tensor:
        """Forward passes are joined along the tokens, as the steps of `generate` are."""
        if not self._calls or not all(self._calls):
            raise ValueError("the record is empty: run the whole model inside record_routing")
        try:
            return torch.stack([torch.cat(calls, -2) for calls in self._calls])
        except RuntimeError as error:
            shapes = sorted({tuple(call.shape) for calls in self._calls for call in calls})
            raise ValueError(f"the recorded shapes {shapes} do not join: keep one record for each batch") from error

    def save(self, path: str | os.PathLike) -> None:
        write_tensors(path, {"ids": self.ids}, _FORMAT, _VERSION)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        return cls(read_tensors(path, _FORMAT, _VERSION)[0]["ids"])


@contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingRecord]:
    """Yield a record of the forward passes that this rank makes inside the block."""
    trackers = _free_trackers(model, "record")
    record = RoutingRecord()
    for tracker in trackers:
        tracker.record = []
        record._calls.append(tracker.record)
    try:
        yield record
    finally:
        for tracker in trackers:
            tracker.record = None


@contextmanager
def replay_routing(model: nn.Module, record: RoutingRecord | Tensor) -> Iterator[None]:
    """Inside the block, tokens take the experts in `record`, weighted by the router's present scores.

    Each forward pass takes the next tokens of the record, and after the last one it starts again. Backward may come
    after the block, with activation checkpointing too.
    """
    trackers = _free_trackers(model, "replay")
    ids = record.ids if isinstance(record, RoutingRecord) else _checked(record)
    if len(ids) != len(trackers):
        raise ValueError(f"the record has {len(ids)} layers, but the model has {len(trackers)} routers")
    for layer, tracker in zip(ids, trackers, strict=True):
        _check_experts(layer, tracker.num_choices)
    cursors = [_Cursor(layer) for layer in ids]
    for tracker, cursor in zip(trackers, cursors, strict=True):
        tracker.replay = cursor.take
    try:
        yield
    finally:
        for tracker in trackers:
            tracker.replay = None
    if used := max(cursor.position for cursor in cursors):
        raise ValueError(f"the model took {used} of the record's {ids.shape[-2]} tokens: they are not the same batch")


class _Cursor:
    def __init__(self, ids: Tensor) -> None:
        self.ids, self.position = ids, 0

    def take(self, shape: Sequence[int]) -> Tensor:
        *batch, length, top_k = self.ids.shape
        count = shape[-1] if batch and shape else math.prod(shape)
        if (batch and list(shape[:-1]) != batch) or self.position + count > length:
            left = [*batch, length - self.position]
            raise ValueError(f"the model's tokens have shape {list(shape)}, but what is left of the record has {left}")
        ids = self.ids[..., self.position : self.position + count, :]
        self.position = 0 if self.position + count == length else self.position + count
        return ids.reshape(-1, top_k)


def _free_trackers(model: nn.Module, use: str) -> list[Tracker]:
    trackers = require_trackers(track_routing(model))
    if any(getattr(tracker, use) is not None for tracker in trackers):
        raise RuntimeError(f"the model is already inside {use}_routing")
    return trackers


def _checked(ids: Tensor) -> Tensor:
    if not isinstance(ids, Tensor):
        raise TypeError(f"the record is a {type(ids).__name__}, expected a RoutingRecord or a tensor of ids")
    if ids.ndim < 3 or ids.is_floating_point() or ids.dtype == torch.bool:
        raise ValueError(f"the record is {ids.dtype} {list(ids.shape)}, expected integers [layers, ..., tokens, top_k]")
    return ids


def _check_experts(ids: Tensor, num_experts: int) -> None:
    ids = ids.long()
    rows = ids[(ids != -1).any(-1)].sort().values
    wrong = (rows[:, 0] < 0) | (rows[:, -1] >= num_experts) | (rows.diff() == 0).any(1)
    if wrong.any():
        raise ValueError(
            f"the record gives a token the experts {rows[wrong][0].tolist()}, "
            f"expected distinct ids from 0 to {num_experts - 1}, or all -1"
        )
