"""The token cache gives the tokens that tokenizing would, or is not used."""

import functools
import random
import shutil
from datetime import datetime
from pathlib import Path

import pytest

from ep_moe.trainer.data import corpus as corpus_module
from ep_moe.trainer.data.cache import TokenCache
from ep_moe.trainer.data.encoding import Encoder
from tests.faults import contents, count_operations, flip, kill_at
from tests.processes import run_processes
from tests.tiny_models import VOCAB, byte_tokenizer
from tests.trainer.data.reading import DATE, TEMPLATE, chunks_of, corpus_of, read, texts_of, write_jsonl

RECORDS = [{"instruction": "Q" * size, "output": "A", "other": "B"} for size in range(1, 5)]
DATED = "{{ strftime_now('%Y') }}" + TEMPLATE


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", RECORDS)


def test_the_same_content_is_not_tokenized_again(tmp_path, data, monkeypatch):
    first = read(tmp_path, data, seq_len=21)
    monkeypatch.delattr(Encoder, "encode")
    again = read(tmp_path, data.rename(tmp_path / "moved.jsonl"), seq_len=21)
    assert (first.was_cached, again.was_cached, first.cut, first.skipped) == (False, True, 1, 1)
    assert chunks_of(again) == chunks_of(first)
    for name in ("digest", "counts", "stop_token_ids", "left_out"):
        assert getattr(again, name) == getattr(first, name)


def _with_a_token(template):
    (tokenizer := byte_tokenizer(template)).add_tokens(["QQ"])
    return tokenizer


@pytest.mark.parametrize(
    "change",
    [
        {"records": RECORDS[::-1]},
        {"settings": ",output=other"},
        {"template": DATED.replace(": ", "> ")},
        {"tokenizer": _with_a_token},
        {"seq_len": 26},
        {"date": datetime(2021, 2, 3)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_changes_the_tokens_is_in_the_key(tmp_path, change):
    def tokens(cache, records=RECORDS, settings="", template=DATED, tokenizer=byte_tokenizer, seq_len=64, date=DATE):
        name = f"{write_jsonl(tmp_path / 'a.jsonl', records)}{settings}"
        return chunks_of(corpus_of([name], Encoder(tokenizer(template), date), seq_len, 1000, tmp_path / cache))

    assert tokens("used") != tokens("used", **change) == tokens("fresh", **change)


def test_so_are_the_suffix_the_vocabulary_and_the_code(tmp_path, data, monkeypatch):
    (tmp_path / "a.txt").write_text("Text\nb")
    assert texts_of(read(tmp_path, tmp_path / "a.txt")) == ["{Text\nb<end>}"]
    assert texts_of(read(tmp_path, (tmp_path / "a.txt").rename(tmp_path / "a.csv"))) == ["{b<end>}"]
    read(tmp_path, data)
    with pytest.raises(ValueError, match="vocab_size is 99"):
        corpus_of([data], Encoder(byte_tokenizer(TEMPLATE), DATE), 2000, 99, tmp_path / "cache")
    monkeypatch.setattr(corpus_module, "_code_identity", lambda: ["another release"])
    assert not read(tmp_path, data).was_cached


def test_a_date_that_the_template_shows_alike_keeps_the_cache(tmp_path, data):
    read(tmp_path, data, template=DATED)
    later = Encoder(byte_tokenizer(DATED), datetime(2020, 9, 9))
    assert corpus_of([data], later, 2000, VOCAB, tmp_path / "cache").was_cached


@pytest.mark.parametrize("part", ["json", "chunks", "tokens-0"])
def test_damage_is_repaired(tmp_path, data, part):
    right, rng = chunks_of(read(tmp_path, data)), random.Random(0)
    before, (file,) = contents(tmp_path / "cache"), (tmp_path / "cache").glob(f"*.{part}")
    for damage in [lambda: flip(file, rng.randrange(8 * file.stat().st_size))] * 8 + [file.unlink, file.touch]:
        damage()
        assert chunks_of(read(tmp_path, data)) == right
        assert contents(tmp_path / "cache") == before


def _read_with(fault, folder, data):
    fault()
    read(folder, data)


@pytest.mark.slow
def test_a_kill_at_any_file_operation(tmp_path, data):
    def child(fault):
        shutil.rmtree(tmp_path / "cache")
        return run_processes([functools.partial(_read_with, fault, tmp_path, data)], as_ranks=False)[0].returncode

    right = chunks_of(read(tmp_path, data))
    before = contents(tmp_path / "cache")
    child(functools.partial(count_operations, tmp_path / "count"))
    operations = (tmp_path / "count").stat().st_size
    assert operations > 5
    for operation in range(operations):
        assert child(functools.partial(kill_at, operation)) == -9
        assert chunks_of(read(tmp_path, data)) == right
        assert contents(tmp_path / "cache") == before


def test_only_its_own_files_are_removed(tmp_path, data):
    (folder := tmp_path / "cache").mkdir()
    for name in ("notes.json", "a.tokens-0", f"{'0' * 64}.tokens-7", f".{'0' * 64}.json.partial"):
        (folder / name).touch()
    read(tmp_path, data)
    assert len([*folder.iterdir()]) == 2 + 3
    with TokenCache(folder, None).replacing(undo_on_error=False):
        pass
    assert sorted(contents(folder)) == ["a.tokens-0", "notes.json"]


def test_a_cache_of_version_1_opens(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parent / "fixtures/token-cache-v1", tmp_path / "cache")
    (manifest,) = stored.glob("*.json")
    monkeypatch.setattr(corpus_module, "digest_of", lambda _: manifest.stem)  # the key holds the release
    corpus = read(tmp_path, write_jsonl(tmp_path / "a.jsonl", [{"text": "not read"}]))
    assert texts_of(corpus) == ["{Tin.<end>}", "user: Q<end>assistant: {A<end>}"]
