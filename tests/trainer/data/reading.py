"""Reads sources as a run does."""

import json
from datetime import datetime
from itertools import groupby

from ep_moe.trainer.data.cache import TokenCache
from ep_moe.trainer.data.corpus import read_corpus
from ep_moe.trainer.data.encoding import Encoder
from ep_moe.trainer.data.sources import locate, parse_source
from tests.tiny_models import VOCAB, byte_tokenizer

DATE = datetime(2020, 2, 3)
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)


def corpus_of(names, encoder, seq_len, vocab_size, cache, group=None):
    sources = locate([parse_source(str(name)) for name in names], {}, group)
    return read_corpus(sources, encoder, seq_len, vocab_size, TokenCache(cache, group))


def read(folder, *names, template=TEMPLATE, seq_len=2000):
    """The corpus under a tokenizer of bytes, with its cache in `folder`."""
    return corpus_of(names, Encoder(byte_tokenizer(template), DATE), seq_len, VOCAB, folder / "cache")


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def texts_of(corpus):
    """Each chunk decoded, with its targets in braces."""
    decode, texts = byte_tokenizer().decode, []
    for tokens in chunks_of(corpus):
        runs = groupby(tokens, lambda token: token >= 0)
        texts.append("".join(f"{{{decode([*run])}}}" if learnt else decode([~t for t in run]) for learnt, run in runs))
    return texts


def chunks_of(corpus):
    return [corpus.tokens(chunk).tolist() for chunk in range(len(corpus.chunks))]
