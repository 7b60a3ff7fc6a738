"""Tokenizes the data to disk, with the work shared between the ranks, and cuts it into pieces that fit a sequence.

The result does not depend on the number of ranks, so a run can resume on another.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from ep_moe.parallel.agreement import Group, gather, together
from ep_moe.training._run.documents import read_documents
from ep_moe.training._run.encoding import Encoder


@dataclass(frozen=True)
class Corpus:
    files: list[np.ndarray]  # each rank's tokens, as `Encoder` gives them
    pieces: np.ndarray  # [N, 3]: file, start, and the number of inputs, which is one less than that of tokens
    checksum: int

    def tokens(self, piece: int) -> np.ndarray:
        file, start, length = self.pieces[piece]
        return self.files[file][start : start + length + 1]


@contextmanager
def open_corpus(
    paths: list[Path], encode: Encoder, seq_len: int, vocab_size: int, scratch: Path, group: Group
) -> Iterator[Corpus]:
    """The tokens lie in files whose names start with `scratch`, until the block ends."""
    rank, world = (0, 1) if group is None else (group.rank(), group.size())
    names = [scratch.with_name(f"{scratch.name}-{other}") for other in range(world)]
    pieces: list[tuple[int, int, int, int]] = []
    checksum = written = 0
    try:
        with together(group), names[rank].open("wb") as file:
            for number, document in enumerate(chain.from_iterable(map(read_documents, paths))):
                if number % world != rank:
                    continue
                try:
                    tokens = np.array(encode(document.parse()), dtype=np.int32)
                    if (largest := np.maximum(tokens, ~tokens).max(initial=0)) >= vocab_size:
                        raise ValueError(
                            f"the tokenizer gives id {largest}, but the model's vocab_size is {vocab_size}"
                        )
                except Exception as error:  # a chat template may raise any kind
                    raise ValueError(f"{document.place}: {error}") from error
                for start in range(0, len(tokens) - 1, seq_len):
                    if ((targets := tokens[start + 1 : start + 1 + seq_len]) >= 0).any():
                        pieces.append((number, rank, written + start, len(targets)))
                checksum += zlib.crc32(tokens.tobytes(), number)
                written += file.write(tokens.tobytes()) // tokens.itemsize
        shares = gather((np.array(pieces, dtype=np.int64).reshape(-1, 4), checksum), group)
        table = np.concatenate([share for share, _ in shares])
        with together(group):
            if not len(table):
                raise ValueError(f"there is nothing to predict in {', '.join(map(str, paths))}")
            files = [np.memmap(name, np.int32, "r") if name.stat().st_size else np.empty(0) for name in names]
        yield Corpus(files, table[table[:, 0].argsort(kind="stable"), 1:], sum(own for _, own in shares))
    finally:
        names[rank].unlink(missing_ok=True)
