"""Mixes sources by weight. Each is packed and shuffled alone, and starts again when it runs out."""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import accumulate

import numpy as np
import torch

from ep_moe.trainer.data.corpus import Corpus
from ep_moe.trainer.data.packing import Batch, Sequences
from ep_moe.trainer.data.sources import Source

_HALF = Fraction(1, 2)


def shares_of(sources: list[Source]) -> list[Fraction] | None:
    """The weights as parts of 1, or None if there are none."""
    weights = [Fraction(str(source.weight)) for source in sources if source.weight is not None]
    if weights and (without := [source.name for source in sources if source.weight is None]):
        raise ValueError(f"{without[0]} has no weight: give one to every source, or to none")
    return [weight / sum(weights) for weight in weights] if len(weights) > 1 else None


class Mixture:
    """Has the training step's part of `Sequences`. An epoch is as many sequences as the sources have together."""

    def __init__(self, corpus: Corpus, chunks: np.ndarray, sources: list[Source], seq_len: int, seed: int) -> None:
        self.shares = shares_of(sources) or [Fraction(1)]
        self.parts = []
        for index, source in enumerate(sources):
            if not len(own := chunks[corpus.chunks[chunks, 3] == index]):
                why = "all of it is held out" if corpus.counts[index]["targets"] else "it has nothing to predict"
                raise ValueError(f"{source.name} cannot get its weight, as {why}")
            self.parts.append(Sequences(corpus, own, seq_len, seed + (index << 20)))
        self._rows = [(part, row) for part in self.parts for row in range(len(part))]
        self._starts = [0, *accumulate(map(len, self.parts))]

    def __len__(self) -> int:
        return len(self._rows)

    def shuffled(self, index: int) -> int:
        source, turn = draw(self.shares, index)
        return self._starts[source] + self.parts[source].shuffled(turn)

    def batch(self, rows: Iterable[int]) -> Batch:
        batches = [part.batch([own]) for part, own in map(self._rows.__getitem__, rows)]
        return Batch(*map(torch.cat, zip(*batches, strict=True)))


def draw(shares: list[Fraction], index: int) -> tuple[int, int]:
    """The source of sample number `index`, and how many samples that source gave before it.

    A source's turn k is due at time (k + 1/2) / share, and the samples are all turns in the order of their times. So
    every stretch of samples has close to the given shares, and sample i is due within len(shares) of time i.
    """

    def turns_before(time: int) -> list[int]:
        return [max(0, math.ceil(time * share - _HALF)) for share in shares]

    first, last = turns_before(index - len(shares)), turns_before(index + len(shares) + 1)
    near = [(source, turn) for source in range(len(shares)) for turn in range(first[source], last[source])]
    return sorted(near, key=lambda pair: (pair[1] + _HALF) / shares[pair[0]])[index - sum(first)]
