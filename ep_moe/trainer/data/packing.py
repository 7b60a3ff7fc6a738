"""Packs pieces of documents into sequences of one length, and serves them in an order that only the seed decides."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ep_moe.trainer.data.corpus import Corpus

IGNORED = -100
_MOST_HELD_OUT = 1000  # pieces


class Batch(NamedTuple):
    ids: Tensor  # [B, S]
    targets: Tensor  # the next token, or IGNORED
    positions: Tensor  # from 0 in each piece, which is how transformers keeps attention inside it
    real: Tensor  # False for the padding at a sequence's end


class Sequences:
    def __init__(self, corpus: Corpus, pieces: np.ndarray, seq_len: int, seed: int) -> None:
        self._corpus, self._seq_len, self._seed = corpus, seq_len, seed
        self._rows = pack(pieces, corpus.pieces[pieces, 2], seq_len)
        self._epoch, self._order = -1, torch.empty(0)

    def __len__(self) -> int:
        return len(self._rows)

    def shuffled(self, place: int) -> int:
        """The sequence at `place` in an endless run of epochs."""
        epoch, offset = divmod(place, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, _permutation(len(self), self._seed + 1 + epoch)
        return int(self._order[offset])

    def batch(self, rows: Iterable[int]) -> Batch:
        """Rows past the last are all padding."""
        return Batch(*torch.from_numpy(np.stack([self._row(row) for row in rows], 1)))

    def _row(self, row: int) -> np.ndarray:
        ids, targets, positions, real = fields = np.zeros((4, self._seq_len), dtype=np.int64)
        targets[:], end = IGNORED, 0
        for piece in self._rows[row] if row < len(self) else ():
            tokens = self._corpus.tokens(piece)
            here = slice(end, end := end + len(tokens) - 1)
            ids[here], targets[here] = np.maximum(tokens, ~tokens)[:-1], np.where(tokens >= 0, tokens, IGNORED)[1:]
            positions[here], real[here] = np.arange(len(tokens) - 1), 1
        positions[end:] = np.arange(self._seq_len - end)
        return fields


def hold_out(corpus: Corpus, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The pieces to train on, and those to evaluate on."""
    return split_pieces(len(corpus.pieces), fraction, seed)


def split_pieces(pieces: int, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    order = _permutation(pieces, seed).numpy()
    count = min(int(np.ceil(fraction * len(order))), _MOST_HELD_OUT, len(order) - 1)
    return order[count:], order[:count]


def _permutation(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def pack(pieces: np.ndarray, lengths: np.ndarray, seq_len: int) -> list[list[int]]:
    """Longest first, each into the fullest row that has room. No piece is split, and little is left for padding."""
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # sorted: the keys of by_room that have a row
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(pieces[order].tolist(), lengths[order].tolist(), strict=True):
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            rows.append([])
            row, room = rows[-1], seq_len
        else:
            row, room = by_room[rooms[at]].pop(), rooms[at]
            if not by_room[room]:
                del rooms[at]
        row.append(piece)
        if not by_room[room - length]:
            bisect.insort(rooms, room - length)
        by_room[room - length].append(row)
    return rows
