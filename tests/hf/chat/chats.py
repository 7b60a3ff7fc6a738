"""Builds chats, and reads them as the trainer does to show which of their tokens are targets."""

import json
from datetime import datetime
from itertools import groupby

import pytest

from ep_moe.trainer.data.encoding import Encoder
from tests.hf.chat.oracle import tokenizer_for
from tests.tiny_models import byte_tokenizer
from tests.trainer.data.reading import corpus_of

LOOP = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>\n{% endfor %}"
PROMPT = "{{ 'assistant: ' * add_generation_prompt }}"


def user(content="Hi."):
    return {"role": "user", "content": content}


def answer(content="Yes.", **more):
    return {"role": "assistant", "content": content} | more


def with_call(content="", arguments=None):
    call = {"type": "function", "function": {"name": "bridge", "arguments": arguments or {"side": "north"}}}
    return [user(), answer(content, tool_calls=[call]), {"role": "tool", "content": "open"}, answer()]


def tool(description="Looks.", **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "bridge", "description": description, "parameters": parameters}}


class Reader:
    def __init__(self, template, folder):
        self.tokenizer = byte_tokenizer(template) if "{" in template else tokenizer_for(template)
        self._folder = folder

    def corpus(self, *records, seq_len=10**6):
        path = self._folder / "a.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        encoder = Encoder(self.tokenizer, datetime(2020, 2, 3))
        return corpus_of([path], encoder, seq_len, 1000, self._folder / "tokens")

    def tokens(self, messages=None, **fields):
        corpus = self.corpus({"messages": messages} | fields)
        return corpus.tokens(0).tolist()

    def targets(self, messages=None, **fields):
        runs = groupby(self.tokens(messages, **fields), lambda token: token >= 0)
        return [self.tokenizer.decode(list(run)) for is_target, run in runs if is_target]

    def text(self, messages=None, **fields):
        return self.tokenizer.decode([max(token, ~token) for token in self.tokens(messages, **fields)])


@pytest.fixture
def under(tmp_path):
    return lambda template: Reader(template, tmp_path)


def encode_with(tokenizer, date):
    """A function from a record to its tokens as a list."""
    encoder = Encoder(tokenizer, date)
    return lambda record: encoder.encode(record).tokens.tolist()


def prompt_ids(encoder, messages):
    return encoder.ids(encoder.prompt(messages))
