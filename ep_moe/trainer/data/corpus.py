"""Tokenizes the data into the token cache, each rank a part, and cuts the documents into chunks that fit a sequence.

The result does not depend on the number of ranks, so a run can resume on another.
"""

import hashlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ep_moe._utils import lines
from ep_moe._utils.files import explain_write_errors
from ep_moe.hf import chat
from ep_moe.parallel.collectives import all_gather_object, fail_together, is_first
from ep_moe.parallel.digests import digest_of, file_digests
from ep_moe.trainer.data.cache import TokenCache
from ep_moe.trainer.data.documents import Document, read_documents
from ep_moe.trainer.data.encoding import Encoder, Example
from ep_moe.trainer.data.records import unread_columns, with_columns
from ep_moe.trainer.data.sources import Source

_FIRST_ROUND = 256  # documents for each rank
_MAX_UNREAD = 20  # names of columns, for each source


@dataclass(frozen=True)
class Corpus:
    files: list[np.ndarray]  # each rank's tokens, as `Encoder` gives them
    chunks: np.ndarray  # [N, 4]: file, start, length and source; a chunk has one more token, its last target
    digest: str  # of the tokens, which of them are targets, and their order
    # For each source: its records of each form, its "tokens" and "targets", its chats that were "cut" and so lost
    # targets at their end, and those "skipped" for having no target within a sequence.
    counts: list[Counter[str]]
    stop_token_ids: list[int]  # the tokens that end the answers, where generation must stop
    left_out: dict[str, int]  # what the template omits by design, and in how many chats
    unread: list[list[str]]  # for each source, the columns that hold something but were not read
    was_cached: bool

    @property
    def cut(self) -> int:
        return sum(counts["cut"] for counts in self.counts)

    @property
    def skipped(self) -> int:
        return sum(counts["skipped"] for counts in self.counts)

    def tokens(self, chunk: int) -> np.ndarray:
        file, start, length, _ = self.chunks[chunk]
        return self.files[file][start : start + length + 1]


@dataclass
class _RankPart:
    """What one rank has read."""

    rank: int
    chunks: array = field(default_factory=lambda: array("q"))  # rows of 5: the document, then as in Corpus
    digest: int = 0  # a sum over the documents, so that it does not depend on which rank read which
    written: int = 0  # tokens
    counts: defaultdict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    stop_token_ids: set[int] = field(default_factory=set)
    left_out: Counter[str] = field(default_factory=Counter)
    unread: defaultdict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    dates: dict[str, str] = field(default_factory=dict)  # what the template asked of the date

    def add(self, number: int, source: int, example: Example, seq_len: int, file: BinaryIO) -> None:
        tokens, counts = example.tokens, self.counts[source]
        counts[example.form] += 1
        if example.has_prompt:
            tokens = tokens[: seq_len + 1]
            if (tokens[1:] >= 0).any():
                counts["cut"] += bool((example.tokens[seq_len + 1 :] >= 0).any())
            else:
                counts["skipped"] += 1
        for start in range(0, len(tokens) - 1, seq_len):
            if found := int(np.count_nonzero((targets := tokens[start + 1 : start + 1 + seq_len]) >= 0)):
                self.chunks.extend((number, self.rank, self.written + start, len(targets), source))
                counts.update(tokens=len(targets), targets=found)
        self.stop_token_ids |= example.stop_token_ids
        self.left_out.update(example.left_out)
        content = tokens.astype("<i4").tobytes()
        self.digest += int.from_bytes(hashlib.sha512(number.to_bytes(8) + content).digest())
        self.written += file.write(content) // 4


def read_corpus(sources: list[Source], encoder: Encoder, seq_len: int, vocab_size: int, cache: TokenCache) -> Corpus:
    """Every rank of the cache's group calls it, with sources from `locate`."""
    key = digest_of([[source.content for source in sources], encoder.identity, seq_len, vocab_size, _code_identity()])
    key = all_gather_object(key, cache.group)[0]  # hosts may differ in their libraries
    summary = cache.read(key)
    was_cached = summary is not None and all(encoder.clock.now.strftime(p) == d for p, d in summary["dates"].items())
    if summary is None or not was_cached:
        with cache.writing(key):
            summary = _tokenize(sources, encoder, seq_len, vocab_size, cache, key)
    with fail_together(cache.group):
        paths = [cache.path(key, f"tokens-{rank}") for rank in range(summary["files"])]
        return Corpus(
            [np.memmap(path, "<i4", "r") if path.stat().st_size else np.empty(0) for path in paths],
            np.fromfile(cache.path(key, "chunks"), "<i8").reshape(-1, 4),
            summary["digest"],
            [Counter(counts) for counts in summary["counts"]],
            summary["stop_token_ids"],
            summary["left_out"],
            summary.get("unread", [[] for _ in sources]),  # optional in version 1
            was_cached,
        )


def _tokenize(
    sources: list[Source], encoder: Encoder, seq_len: int, vocab_size: int, cache: TokenCache, key: str
) -> dict[str, Any]:
    """Write the cache's entry, and return its summary."""
    group = cache.group
    rank, world = (0, 1) if group is None else (group.rank(), group.size())
    own, written = _RankPart(rank), [f"tokens-{rank}"]
    documents, path, size, number = enumerate(_documents(sources)), cache.path(key, written[0]), 0, -1
    # The ranks meet after rounds that double in length, so that one rank's bad record does not wait for all the rest.
    while any(all_gather_object(number + 1 == size, group)):
        count = size or _FIRST_ROUND * world
        with fail_together(group), explain_write_errors(cache.folder), path.open("ab" if size else "wb") as file:
            for number, (index, document) in islice(documents, count):
                if number % world == rank:
                    example, unread = _example(document, sources[index], encoder, vocab_size)
                    own.add(number, index, example, seq_len, file)
                    own.unread[index] = sorted(unread.union(own.unread[index]))[:_MAX_UNREAD]
        size += count
    own.dates = encoder.clock.asked
    parts = all_gather_object(own, group)
    table = np.concatenate([np.array(part.chunks, dtype=np.int64).reshape(-1, 5) for part in parts])
    counts = [sum((part.counts[index] for part in parts), Counter[str]()) for index in range(len(sources))]
    with fail_together(group), explain_write_errors(cache.folder):
        if not len(table):
            why = f": no chat has a target within --seq-len, {seq_len} tokens" * any(c["skipped"] for c in counts)
            raise ValueError(f"there is nothing to predict in {', '.join(source.name for source in sources)}{why}")
        if is_first(group):
            cache.path(key, "chunks").write_bytes(table[table[:, 0].argsort(kind="stable"), 1:].astype("<i8").tobytes())
            written.append("chunks")
    summary = {
        "files": world,
        "digest": hashlib.sha256(sum(part.digest for part in parts).to_bytes(72)).hexdigest(),
        "counts": [dict(sorted(of_source.items())) for of_source in counts],
        "stop_token_ids": sorted(set().union(*(part.stop_token_ids for part in parts))),
        "left_out": dict(sorted(sum((part.left_out for part in parts), Counter()).items())),
        "unread": [
            sorted({name for part in parts for name in part.unread[index]})[:_MAX_UNREAD]
            for index in range(len(sources))
        ],
        "dates": {pattern: date for part in parts for pattern, date in part.dates.items()},
    }
    cache.finish(key, written, summary)
    return summary


def _documents(sources: list[Source]) -> Iterator[tuple[int, Document]]:
    for index, source in enumerate(sources):
        for path in source.files:
            yield from ((index, document) for document in read_documents(path, source.columns))


def _example(document: Document, source: Source, encoder: Encoder, vocab_size: int) -> tuple[Example, set[str]]:
    """The tokens, and the columns that were not read."""
    try:
        example = encoder.encode(with_columns(record := document.parse(), source.columns))
        if (largest := np.maximum(example.tokens, ~example.tokens).max(initial=0)) >= vocab_size:
            origin = '"input_ids" has' if example.form == "token ids" else "the tokenizer gives"
            raise ValueError(f"{origin} id {largest}, but the model's vocab_size is {vocab_size}")
    except Exception as error:  # a tokenizer may raise any kind
        raise ValueError(f"{document.location}: {error}") from error
    return example, unread_columns(record, example.form, source.columns)


@lru_cache
def _code_identity() -> list[str]:
    """Other code may give other tokens. Our own is known by its content, as it changes between releases too."""
    folders = (Path(__file__).parent, Path(chat.__file__).parent)
    files = [Path(lines.__file__), *(path for folder in folders for path in sorted(folder.glob("*.py")))]
    return [*file_digests(files, None), *map(version, ("transformers", "tokenizers", "jinja2"))]
