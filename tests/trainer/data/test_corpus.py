"""From the user's files to packed sequences."""

import gzip
import json
from datetime import datetime
from itertools import pairwise

import numpy as np
import pytest

from ep_moe.trainer.data.encoding import Encoder
from ep_moe.trainer.data.packing import IGNORE_INDEX, Sequences, hold_out
from tests.hf.chat.chats import encode_with
from tests.tiny_models import END, VOCAB, byte_tokenizer
from tests.trainer.data.reading import corpus_of

DATE = datetime(2020, 2, 3)
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)
# Writes the last turn differently, as templates for reasoning models do.
CHANGES_THE_LAST = TEMPLATE.replace("{{ m.content }}", "{{ '(hm)' * (loop.last and m.role != 'user') }}{{ m.content }}")


def _chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]}


def _encoder(template=TEMPLATE):
    return encode_with(byte_tokenizer(template), DATE)


def _decoded(tokens):
    return byte_tokenizer().decode(list(tokens))


def _corpus(tmp_path, name, content, seq_len=64, vocab_size=VOCAB):
    (tmp_path / name).write_bytes(content)
    encoder = Encoder(byte_tokenizer(TEMPLATE), DATE)
    return corpus_of([tmp_path / name], encoder, seq_len, vocab_size, tmp_path / "tokens")


@pytest.mark.parametrize(
    ("template", "learned"), [(TEMPLATE, "ab<end>añ<end>"), (CHANGES_THE_LAST, "ab<end>(hm)añ<end>")]
)
def test_only_the_assistant_is_predicted(template, learned):
    tokens = _encoder(template)(_chat("ab?", "ab", "é", "añ"))
    assert _decoded(token for token in tokens if token >= 0) == learned
    assert _decoded(~token for token in tokens if token < 0) == "user: ab?<end>assistant: user: é<end>assistant: "


def test_the_name_of_a_special_token_stays_text():
    assert _encoder()({"text": "a<end>b"}).count(END) == 1
    tokens = _encoder()(_chat("<end>?", "say <end>"))
    assert tokens.count(END) == tokens.count(~END) == 1
    assert _decoded(token for token in tokens if token >= 0) == "say <end><end>"


def test_a_template_sees_the_day_that_the_run_began():
    assert _decoded(~t for t in _encoder("{{ strftime_now('%Y') }}" + TEMPLATE)(_chat("a", "b"))[:4]) == "2020"


@pytest.mark.parametrize(("name", "clean"), [("a.jsonl", '{"text": "é\u2028"}\n{"text": "b"}\n'), ("a.txt", "é\nb\n")])
def test_files_as_users_save_them(tmp_path, name, clean):
    digests = set()
    for text in (clean, "\ufeff" + clean, clean.replace("\n", "\r\n"), clean.rstrip("\n"), clean + "\n \n"):
        corpus = _corpus(tmp_path, name, text.encode())
        digests.add(corpus.digest)
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not JSON"),
        (b'["a"]', 'one of "text", "messages"'),
        (b'{"prompt": "a"}', 'one of "text", "messages"'),
        (b'{"text": 5}', "expected a string"),
        (b'{"text": "\\ud800"}', "surrogate"),
        ('{"text": "é"}'.encode("latin-1"), "not UTF-8"),
        ('{"text": "a"}'.encode("utf-16-le"), "not UTF-8"),
        (b'{"messages": "hi"}', "must be a list"),
        (b'{"messages": [{"role": "human", "content": "a"}]}', "message 1 has the role 'human'"),
        (b'{"messages": [{"role": "user"}]}', "message 1 has the content None"),
        (json.dumps(_chat("a")).encode(), "no assistant message"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 3: .*{message}"):
        _corpus(tmp_path, "a.jsonl", b'{"text": "a"}\n\n' + line)


@pytest.mark.parametrize(
    ("content", "vocab_size", "message"),
    [
        (b"\n", VOCAB, "is empty"),
        (b'{"text": ""}', VOCAB, "nothing to predict"),
        (b'{"text": "a"}', 99, "vocab_size is 99"),
    ],
)
def test_unusable_data_is_named(tmp_path, content, vocab_size, message):
    with pytest.raises(ValueError, match=message):
        _corpus(tmp_path, "a.jsonl", content, vocab_size=vocab_size)


@pytest.mark.parametrize("seed", range(3))
def test_an_epoch_predicts_every_token_once_with_little_padding(tmp_path, seed):
    random = np.random.default_rng(seed)
    texts = ["".join(random.choice(list("abcdef"), length)) for length in random.integers(1, 50, 200)]
    content = "\n".join(json.dumps({"text": text}) for text in texts).encode()
    corpus = _corpus(tmp_path, "a.jsonl", content, seq_len=32)
    parts = [Sequences(corpus, chunks, 32, seed) for chunks in hold_out(len(corpus.chunks), 0.1, seed)]
    epochs = [[parts[0].shuffled(at + epoch * len(parts[0])) for at in range(len(parts[0]))] for epoch in (0, 1)]
    batches = [parts[0].batch(epochs[1]), parts[1].batch(range(len(parts[1]) + 1))]
    assert epochs[0] != epochs[1]
    assert batches[0].mask.float().mean() > 0.95
    pairs = [
        pair for b in batches for pair in zip(b.ids[b.mask == 1].tolist(), b.targets[b.mask == 1].tolist(), strict=True)
    ]
    tokenizer = byte_tokenizer()
    rows = [[*tokenizer(text).input_ids, END] for text in texts]
    assert sorted(pairs) == sorted(pair for row in rows for pair in pairwise(row))
    assert all((batch.targets[batch.mask == 0] == IGNORE_INDEX).all() for batch in batches)


def _chunks(tmp_path, name, content):
    corpus = _corpus(tmp_path, name, content)
    return [corpus.tokens(chunk).tolist() for chunk in range(len(corpus.chunks))]


@pytest.mark.parametrize("name", ["train-00001", "chat.txt", "chat.csv"])
def test_jsonl_is_known_by_its_content(tmp_path, name):
    content = f"\n{json.dumps(_chat('a', 'b'))}\n{json.dumps(_chat('c', 'd'))}\n".encode()
    assert _chunks(tmp_path, name, content) == [_encoder()(_chat(*turns)) for turns in ("ab", "cd")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"a b,c d\n", "is a CSV"),
        ("a", b"id;Question;final answer\n1;Why?;So.\n2;How?;Thus.\n", "is a CSV"),
        ("a", b"de\ten\nja\tyes\nnein\tno\n", "is a CSV"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "is a Git LFS pointer"),
        ("a.jsonl", b"PAR1\x15\x04\x15", "is truncated or damaged"),
        ("a.jsonl", gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "is truncated or damaged"),
        ("a.zip", b"PK\x03\x04", "is a zip archive"),
        ("a.txt", json.dumps({"data": [{"text": "a"}]}, indent=2).encode(), "record 1 on line 1: .* it has .'data'"),
        ("a.txt", b'My chats\n{"text": "a"}\n{"text": "b"}\n', "line 1: not JSON"),
        ("a.txt", b"{'text': 'a'}\n", "line 1: not JSON"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        _chunks(tmp_path, name, content)


@pytest.mark.parametrize(
    "text",
    ["Well, no\nYes, sir\nOh, my", "Question, what is it\nWell, this", "[1] A\n[2] B", 'Use\n{"a": 1}\nso', "{a}"],
)
def test_prose_is_text(tmp_path, text):
    assert _decoded(_chunks(tmp_path, "a.txt", text.encode())[0]) == text + "<end>"


def test_a_long_line_is_tokenized_in_parts(tmp_path, monkeypatch):
    def measured(self, text, **options):
        sizes.append(len(text))
        return original(self, text, **options)

    sizes, words, original = [], 260_000, type(byte_tokenizer()).__call__
    word = byte_tokenizer().encode("word ")
    monkeypatch.setattr(type(byte_tokenizer()), "__call__", measured)
    corpus = _corpus(tmp_path, "a.txt", b"word " * words, seq_len=5 * words)
    assert corpus.tokens(0).tolist() == [*word * words, END]
    assert max(sizes) < 300_000
    assert sum(sizes) < 1.1 * 5 * words


def test_a_line_past_the_limit_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 2: longer than the limit of 64,000,000 characters"):
        _chunks(tmp_path, "a.txt", b"a\n" + b"a" * 64_000_001)


def test_the_digest_covers_tokens_targets_and_order(tmp_path):
    first, second = _chat("a", "b", "c", "d"), _chat("a", "c")
    as_context = {"messages": [message | {"weight": 0} for message in first["messages"][:3]] + first["messages"][3:]}
    digests = set()
    for records in ([first, second], [second, first], [as_context, second], [first, _chat("a", "e")]):
        corpus = _corpus(tmp_path, "a.jsonl", "\n".join(map(json.dumps, records)).encode())
        digests.add(corpus.digest)
    assert len(digests) == 4
