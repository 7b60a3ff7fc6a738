"""Sequence packing: fills rows of one length with chunks of documents, and shuffles them by the seed alone."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ep_moe.kernels.dense.cross_entropy import IGNORE_INDEX
from ep_moe.trainer.data.corpus import Corpus

_PADDING = (0, IGNORE_INDEX, 0, 0)  # for each field of a Batch
_MAX_HELD_OUT = 1000  # chunks


class Batch(NamedTuple):
    ids: Tensor  # [B, S]
    targets: Tensor  # the next token, or IGNORE_INDEX
    positions: Tensor  # from 0 in each chunk, which is how transformers keeps attention inside it
    mask: Tensor  # 0 for the padding at a sequence's end


class Sequences:
    def __init__(self, corpus: Corpus, chunks: np.ndarray, seq_len: int, seed: int) -> None:
        self._corpus, self._seq_len, self._seed = corpus, seq_len, seed
        self._rows = pack(chunks, corpus.chunks[chunks, 2], seq_len)
        self._epoch, self._order = -1, torch.empty(0)

    def __len__(self) -> int:
        return len(self._rows)

    def shuffled(self, index: int) -> int:
        """The row that training takes as its sample number `index`. Each epoch has an order of its own."""
        epoch, offset = divmod(index, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, _permutation(len(self), self._seed + 1 + epoch)
        return int(self._order[offset])

    def batch(self, rows: Iterable[int]) -> Batch:
        """Rows past the last are all padding."""
        return Batch(*torch.from_numpy(np.stack([self._row(row) for row in rows], 1)))

    def _row(self, row: int) -> np.ndarray:
        ids, targets, positions, mask = fields = np.zeros((4, self._seq_len), dtype=np.int64)
        targets[:], end = IGNORE_INDEX, 0
        for chunk in self._rows[row] if row < len(self) else ():
            tokens = self._corpus.tokens(chunk)
            here = slice(end, end := end + len(tokens) - 1)
            ids[here], targets[here] = np.maximum(tokens, ~tokens)[:-1], np.where(tokens >= 0, tokens, IGNORE_INDEX)[1:]
            positions[here], mask[here] = np.arange(len(tokens) - 1), 1
        positions[end:] = np.arange(self._seq_len - end)
        return fields


def hold_out(num_chunks: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the chunks to train on, and of those to evaluate on."""
    order = _permutation(num_chunks, seed).numpy()
    count = min(int(np.ceil(fraction * num_chunks)), _MAX_HELD_OUT, num_chunks - 1)
    return order[count:], order[:count]


def find_repeats(corpus: Corpus, chunks: np.ndarray, other: Corpus, other_chunks: np.ndarray) -> np.ndarray:
    """For each of the few `chunks`, whether one of `other_chunks` has the same tokens."""

    def content(source: Corpus, chunk: int) -> bytes:
        return np.maximum(tokens := source.tokens(chunk), ~tokens).tobytes()

    contents = [content(corpus, chunk) for chunk in chunks]
    unseen = set(contents)
    for chunk in other_chunks[np.isin(other.chunks[other_chunks, 2], corpus.chunks[chunks, 2])]:
        unseen.discard(content(other, chunk))
    return np.array([each not in unseen for each in contents], dtype=bool)


def _permutation(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def pack(chunks: np.ndarray, lengths: np.ndarray, seq_len: int) -> list[list[int]]:
    """Best-fit decreasing: the longest chunk first, each into the fullest row that has room. No chunk is split."""
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # sorted: the keys of by_room that have a row
    order = np.argsort(-lengths, kind="stable")
    for chunk, length in zip(chunks[order].tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            rows.append([])
            row, room = rows[-1], seq_len
        else:
            row, room = by_room[rooms[at]].pop(), rooms[at]
            if not by_room[room]:
                del rooms[at]
        row.append(chunk)
        if not by_room[room - length]:
            bisect.insort(rooms, room - length)
        by_room[room - length].append(row)
    return rows


def unpack(batches: Iterable[Batch], max_tokens: int) -> list[Batch]:
    """Give each document its own row. Similar lengths share a batch, of at most `max_tokens` with its padding."""
    documents = []
    for batch in batches:
        mask = batch.mask.bool()
        starts = (batch.positions[mask] == 0).nonzero().flatten()
        documents += list(torch.stack([field[mask] for field in batch], 1).tensor_split(starts))[1:]  # each [length, 4]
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
