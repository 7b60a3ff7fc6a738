"""The ranks share the reading of the data."""

import json
from datetime import datetime

import pytest

from ep_moe.parallel.collectives import world_group
from ep_moe.trainer.data.encoding import Encoder
from tests.tiny_models import END, VOCAB, byte_tokenizer
from tests.trainer.data.reading import corpus_of, write_jsonl

TEMPLATE = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"


def _read(device, path, shared, cache):
    encode, group = Encoder(byte_tokenizer(TEMPLATE), datetime(2020, 2, 3)), world_group() if shared else None
    corpus = corpus_of([path], encode, 16, VOCAB, path.with_name(cache), group)
    tokens = [corpus.tokens(chunk).tolist() for chunk in range(len(corpus.chunks))]
    return (
        corpus.cut,
        corpus.skipped,
        corpus.stop_token_ids,
        corpus.digest,
        corpus.counts,
        tokens,
        corpus.was_cached,
    )


def test_the_corpus_does_not_depend_on_the_number_of_ranks(run_ranks, tmp_path):
    sizes = [(1, 1), (30, 1), (1, 30), (2, 30), (3, 3)]
    chats = [[{"role": "user", "content": "u" * u}, {"role": "assistant", "content": "a" * a}] for u, a in sizes]
    (path := tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    alone = _read("cpu", path, False, "of one")
    assert alone[:3] == (2, 1, [END])
    assert list(run_ranks(2, _read, path, True, "of two")) == [alone, alone]
    cached = (*alone[:-1], True)
    assert list(run_ranks(2, _read, path, True, "of one")) == [cached, cached]
    assert _read("cpu", path, False, "of two") == cached
    next(tmp_path.glob("of two/*.tokens-1")).write_bytes(b"")
    assert list(run_ranks(2, _read, path, True, "of two")) == [alone, alone]


def _count_until_refused(device, path):
    encoder, records = Encoder(byte_tokenizer(TEMPLATE), datetime(2020, 2, 3)), []
    encode = encoder.encode
    encoder.encode = lambda record: records.append(record) or encode(record)
    with pytest.raises(ValueError, match="line 2: "):
        corpus_of([path], encoder, 16, VOCAB, path.with_name("refused"), world_group())
    return len(records)


def test_one_ranks_bad_record_stops_the_other_early_and_no_round_loses_any(run_ranks, tmp_path):
    records = [{"input_ids": [number % 100, number // 100]} for number in range(2048)]
    bad = write_jsonl(tmp_path / "bad.jsonl", [records[0], {"text": 1}, *records])
    assert max(run_ranks(2, _count_until_refused, bad)) < 500
    for *_, tokens, _ in run_ranks(2, _read, write_jsonl(tmp_path / "good.jsonl", records), True, "cache"):
        assert tokens == [record["input_ids"] for record in records]
