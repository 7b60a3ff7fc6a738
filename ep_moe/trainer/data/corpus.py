"""Tokenizes the data to disk, each rank a part, and cuts the documents into chunks that fit a sequence.

The result does not depend on the number of ranks, so a run can resume on another.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ep_moe.parallel.collectives import Group, all_gather_object, fail_together
from ep_moe.trainer.data.documents import Document, read_documents
from ep_moe.trainer.data.encoding import Encoder, Example


@dataclass(frozen=True)
class Corpus:
    files: list[np.ndarray]  # each rank's tokens, as `Encoder` gives them
    chunks: np.ndarray  # [N, 3]: file, start and length; a chunk has one more token, its last target
    digest: str  # of the tokens, which of them are targets, and their order
    cut: int  # chats that lost targets at their end
    skipped: int  # chats with no target, or none within a sequence
    stop_token_ids: list[int]  # the tokens that end the answers, where generation must stop
    left_out: dict[str, int]  # what the template omits by design, and in how many chats

    def tokens(self, chunk: int) -> np.ndarray:
        file, start, length = self.chunks[chunk]
        return self.files[file][start : start + length + 1]


@dataclass
class _RankPart:
    """What one rank has read."""

    rank: int
    chunks: array = field(default_factory=lambda: array("q"))  # rows of 4: the document, then as in Corpus
    digest: int = 0  # a sum over the documents, so that it does not depend on which rank read which
    written: int = 0  # tokens
    cut: int = 0
    skipped: int = 0
    stop_token_ids: set[int] = field(default_factory=set)
    left_out: Counter[str] = field(default_factory=Counter)

    def add(self, number: int, example: Example, seq_len: int, file: BinaryIO) -> None:
        tokens = example.tokens
        if example.has_prompt:
            tokens = tokens[: seq_len + 1]
            if (tokens[1:] >= 0).any():
                self.cut += bool((example.tokens[seq_len + 1 :] >= 0).any())
            else:
                self.skipped += 1
        for start in range(0, len(tokens) - 1, seq_len):
            if ((targets := tokens[start + 1 : start + 1 + seq_len]) >= 0).any():
                self.chunks.extend((number, self.rank, self.written + start, len(targets)))
        self.stop_token_ids |= example.stop_token_ids
        self.left_out.update(example.left_out)
        content = tokens.astype("<i4").tobytes()
        self.digest += int.from_bytes(hashlib.sha512(number.to_bytes(8) + content).digest())
        self.written += file.write(content) // 4


@contextmanager
def open_corpus(
    paths: list[Path], encoder: Encoder, seq_len: int, vocab_size: int, scratch: Path, group: Group
) -> Iterator[Corpus]:
    """Every rank calls it. The tokens are kept in the files `<scratch>-<rank>` until the block ends."""
    rank, world = (0, 1) if group is None else (group.rank(), group.size())
    names = [scratch.with_name(f"{scratch.name}-{other}") for other in range(world)]
    own = _RankPart(rank)
    try:
        with fail_together(group), names[rank].open("wb") as file:
            for number, document in enumerate(chain.from_iterable(map(read_documents, paths))):
                if number % world == rank:
                    own.add(number, _example(document, encoder, vocab_size), seq_len, file)
        parts = all_gather_object(own, group)
        table = np.concatenate([np.array(part.chunks, dtype=np.int64).reshape(-1, 4) for part in parts])
        skipped = sum(part.skipped for part in parts)
        with fail_together(group):
            if not len(table):
                why = f": no chat has a target within --seq-len, {seq_len} tokens" if skipped else ""
                raise ValueError(f"there is nothing to predict in {', '.join(map(str, paths))}{why}")
            files = [np.memmap(name, "<i4", "r") if name.stat().st_size else np.empty(0) for name in names]
        yield Corpus(
            files,
            table[table[:, 0].argsort(kind="stable"), 1:],
            digest=hashlib.sha256(sum(part.digest for part in parts).to_bytes(72)).hexdigest(),
            cut=sum(part.cut for part in parts),
            skipped=skipped,
            stop_token_ids=sorted(set().union(*(part.stop_token_ids for part in parts))),
            left_out=dict(sorted(sum((part.left_out for part in parts), Counter()).items())),
        )
    finally:
        names[rank].unlink(missing_ok=True)


def _example(document: Document, encoder: Encoder, vocab_size: int) -> Example:
    try:
        example = encoder.encode(document.parse())
        if (largest := np.maximum(example.tokens, ~example.tokens).max(initial=0)) >= vocab_size:
            raise ValueError(f"the tokenizer gives id {largest}, but the model's vocab_size is {vocab_size}")
    except Exception as error:  # a tokenizer may raise any kind
        raise ValueError(f"{document.location}: {error}") from error
    return example
