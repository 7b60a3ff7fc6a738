"""The data of a run of `ep-moe train`: finds the sources, compares them between the ranks, and packs their tokens."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import numpy as np

from ep_moe.cli.job import Job
from ep_moe.cli.train.inputs import Inputs, check_same_content, exit_on_error
from ep_moe.cli.train.options import Options
from ep_moe.parallel.collectives import world_group
from ep_moe.parallel.digests import digest_of
from ep_moe.trainer.data.cache import TokenCache
from ep_moe.trainer.data.corpus import Corpus, read_corpus
from ep_moe.trainer.data.encoding import Encoder
from ep_moe.trainer.data.mixing import Mixture, shares_of
from ep_moe.trainer.data.packing import Sequences, find_repeats, hold_out
from ep_moe.trainer.data.records import FORMS
from ep_moe.trainer.data.sources import Source, locate, parse_source
from ep_moe.trainer.folder import stored_run


@dataclass(frozen=True)
class Sources:
    train: list[Source]
    eval: list[Source]

    @property
    def pins(self) -> dict[str, Any]:
        return {source.hub_key: source.pin for source in self.train + self.eval if source.pin}


@dataclass(frozen=True)
class Data:
    sources: Sources
    corpus: Corpus
    eval_corpus: Corpus  # the same, without --eval-data
    sequences: Sequences | Mixture
    held_out: Sequences
    repeats: int  # the chunks to evaluate on that are also trained on
    digest: str

    def notes(self) -> list[str]:
        """What the user should know of the data before it trains."""
        corpus, notes = self.corpus, []
        if corpus.cut or corpus.skipped:
            notes.append(f"chats past --seq-len: {corpus.cut} cut at the end, {corpus.skipped} skipped for no target")
        notes += [f"the chat template leaves out {what} in {count} chats" for what, count in corpus.left_out.items()]
        notes += _unread(self.sources.train, corpus) + _unread(self.sources.eval, self.eval_corpus)
        if self.repeats and self.sources.eval:
            notes.append(f"{self.repeats} pieces of --eval-data are also in the training data")
        elif self.repeats:
            notes.append(f"{self.repeats} held-out pieces are also in the training data, and are not evaluated on")
        return notes

    def passes(self, samples: int) -> list[str]:
        """How often `samples` sequences go through each source of a mixture."""
        if not isinstance(mixture := self.sequences, Mixture):
            return []
        return [
            f"{source.name}: {float(share):.1%} of the sequences, {float(samples * share / len(part)):.2f} passes"
            for source, share, part in zip(self.sources.train, mixture.shares, mixture.parts, strict=True)
        ]


def _unread(sources: list[Source], corpus: Corpus) -> list[str]:
    return [
        f"{source.name} is read as {' and '.join(form for form in FORMS if corpus.counts[index][form])}, "
        f"without its columns {corpus.unread[index]!r:.400}"
        for index, source in enumerate(sources)
        if corpus.unread[index]
    ]


def find_sources(options: Options, job: Job) -> Sources:
    """A run that resumes reads the Hub at the commits that it began with."""
    with exit_on_error(job):
        train, held = ([parse_source(text) for text in texts] for texts in (options.data, options.eval_data or []))
        shares = shares_of(train)
        if weighted := [source.name for source in held if source.weight is not None]:
            raise ValueError(f"--eval-data {weighted[0]} has a weight, but every held-out token counts the same")
        stored = stored_run(options.output) if job.rank == 0 and options.output else None
    pins = job.gather(stored.data_sets if stored else {})[0]
    with exit_on_error(job):
        check_same_content("the weight of a source", shares, job)
        sources = Sources(locate(train, pins, world_group()), locate(held, pins, world_group()))
        for name, located in (("DATA", sources.train), ("--eval-data", sources.eval)):
            check_same_content(name, [source.content for source in located], job)
    return sources


def read_data(options: Options, inputs: Inputs, sources: Sources, started: datetime, cache: TokenCache) -> Data:
    vocab_size, packing = inputs.config.get_text_config().vocab_size, (options.seq_len, options.seed)
    encoder = Encoder(inputs.tokenizer, started)
    corpus = eval_corpus = read_corpus(sources.train, encoder, options.seq_len, vocab_size, cache)
    kept, held = hold_out(len(corpus.chunks), 0 if sources.eval else options.eval_fraction, options.seed)
    identity: list[Any] = [corpus.digest, len(held)]
    if sources.eval:
        eval_corpus = read_corpus(sources.eval, encoder, options.seq_len, vocab_size, cache)
        held = np.arange(len(eval_corpus.chunks))
    repeats = find_repeats(eval_corpus, held, corpus, kept)
    held_out = Sequences(eval_corpus, held if sources.eval else held[~repeats], *packing)
    if shares := shares_of(sources.train):
        identity += [list(map(str, shares)), np.bincount(corpus.chunks[:, 3]).tolist()]
    sequences = Mixture(corpus, kept, sources.train, *packing) if shares else Sequences(corpus, kept, *packing)
    return Data(sources, corpus, eval_corpus, sequences, held_out, int(repeats.sum()), digest_of(identity))
