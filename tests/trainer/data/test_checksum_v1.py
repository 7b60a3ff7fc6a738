"""The figures here are what version 1 itself computed for these files."""

import json
from datetime import datetime

import pytest

from ep_moe.trainer.data.checksum_v1 import checksum_v1
from ep_moe.trainer.data.encoding import Encoder
from ep_moe.trainer.data.packing import Sequences, hold_out
from tests.tiny_models import VOCAB, byte_tokenizer
from tests.trainer.data.reading import corpus_of

STARTED = datetime(2020, 2, 3)
TEMPLATE = (
    "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}: {{ '(hm)' * (loop.last and m.role != 'user') }}"
    "{{ m.content }}<end> {% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)


def write_files(folder, longest):
    def chat(size):
        turns = ["<end>?", "```\na\n```", "é", "b" * size]
        return {"messages": [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(turns)]}

    records = [record for size in range(1, longest, 3) for record in (chat(size), {"text": "t" * 5 * size})]
    (folder / "a.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    (folder / "b.txt").write_text("a line\n" * 50)
    return [folder / "a.jsonl", folder / "b.txt"]


@pytest.mark.parametrize(("fraction", "stored"), [(0.1, (147694762736, 229)), (0, (147694762707, 255))])
def test_the_checksum_is_that_of_version_1(tmp_path, fraction, stored):
    paths, tokenizer = write_files(tmp_path, 99), byte_tokenizer(TEMPLATE)
    assert checksum_v1(paths, tokenizer, STARTED, 48, fraction, 5) == stored
    assert checksum_v1(paths[::-1], tokenizer, STARTED, 48, fraction, 5)[0] != stored[0]


def test_data_that_fits_is_packed_as_in_version_1(tmp_path):
    encode = Encoder(byte_tokenizer(TEMPLATE), STARTED)
    corpus = corpus_of(write_files(tmp_path, 40), encode, 160, VOCAB, tmp_path / "tokens")
    kept, held = hold_out(len(corpus.chunks), 0.1, 5)
    data = Sequences(corpus, kept, 160, 5)
    lengths = data.batch(map(data.shuffled, range(len(data)))).mask.sum(1).tolist()
    assert (held.tolist(), lengths) == (
        [20, 25, 23, 0],
        [160, 160, 158, 158, 160, 158, 160, 104, 160, 154, 160, 91, 160, 159, 160],
    )
