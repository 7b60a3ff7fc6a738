"""Gives each packed document a row of its own, for families in which state would cross from one to the next."""

from collections.abc import Iterable

import torch
from torch.nn.utils.rnn import pad_sequence

from ep_moe.trainer.data.packing import IGNORED, Batch

_PADDING = (0, IGNORED, 0, 0)  # for each field of a batch


def unpack(batches: Iterable[Batch], max_tokens: int) -> list[Batch]:
    """Documents of like length go together, in batches of at most `max_tokens` with their padding."""
    documents = []
    for batch in batches:
        real = batch.real.bool()
        starts = (batch.positions[real] == 0).nonzero().flatten()
        documents += list(torch.stack([field[real] for field in batch], 1).tensor_split(starts))[1:]  # each [length, 4]
    documents.sort(key=len, reverse=True)
    unpacked, start = [], 0
    while start < len(documents):
        rows = documents[start : start + max_tokens // len(documents[start])]
        fields = ([row[:, index] for row in rows] for index in range(len(_PADDING)))
        unpacked.append(Batch(*(pad_sequence(f, True, padding) for f, padding in zip(fields, _PADDING, strict=True))))
        start += len(rows)
    return unpacked


def empty_batch() -> Batch:
    return Batch(*(torch.full((1, 2), padding) for padding in _PADDING))
