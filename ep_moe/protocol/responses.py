"""The bodies of OpenAI's responses."""

import functools
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from ep_moe.engine import Completion
from ep_moe.engine.requests import TopLogprobs
from ep_moe.protocol.fields import CHAT_URL

# Byte-level BPE spells these bytes as the characters with their numbers, and the others as those from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + at): byte for at, byte in enumerate(_OTHERS)}


class Scored(NamedTuple):
    token_id: int
    logprob: float | None  # None for a prompt's first token
    top_logprobs: TopLogprobs | None


class Responses:
    def __init__(self, tokenizer: Any, model: str) -> None:
        self._tokenizer, self._model = tokenizer, model
        self._bytes_of = functools.cache(functools.partial(_token_bytes, tokenizer))

    def body(
        self, url: str, fields: dict[str, Any], samples: Sequence[Completion], name: str, created: int
    ) -> dict[str, Any]:
        """For one prompt. `fields` are the request's, and `name` makes the id unique."""
        is_chat = url == CHAT_URL
        choices = [
            {"index": index, **(self._chat(done) if is_chat else self._text(done, fields))}
            | {"finish_reason": done.finish_reason}
            for index, done in enumerate(samples)
        ]
        return {
            "id": f"chatcmpl-{name}" if is_chat else f"cmpl-{name}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": created,
            "model": self._model,
            "choices": choices,
            "usage": usage(len(samples[0].prompt_token_ids), sum(len(done.token_ids) for done in samples)),
        }

    def chat_logprobs(self, tokens: Sequence[Scored]) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            return {"token": self._spelling(token), "logprob": logprob, "bytes": list(self._bytes_of(token))}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in (top or {}).items()]}
            for token, logprob, top in tokens
        ]
        return {"content": content, "refusal": None}

    def text_logprobs(self, tokens: Sequence[Scored], offset: int = 0) -> dict[str, Any]:
        """Each token is also listed among its own alternatives. `offset` counts the characters before the first."""
        tops: list[dict[str, float] | None] = []
        for token, logprob, top in tokens:
            pairs = [] if logprob is None else [*(top or {}).items(), (token, logprob)]
            listed: dict[str, float] = {}
            for each, value in pairs:
                listed.setdefault(self._spelling(each), value)  # of two that are spelt alike, the likelier
            tops.append(listed or None)
        lengths = (self.characters(token) for token, _, _ in tokens)
        return {
            "tokens": [self._spelling(token) for token, _, _ in tokens],
            "token_logprobs": [logprob for _, logprob, _ in tokens],
            "top_logprobs": tops,
            "text_offset": [max(start, 0) for start in accumulate(lengths, initial=offset)][:-1],
        }

    def characters(self, token: int) -> int:
        """A character counts for the token that has its first byte."""
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes_of(token))

    def echo_offset(self, echoed: str, ids: list[int]) -> int:
        """Of the prompt's first token. It is negative if the text lacks some of the ids, such as a BOS token."""
        return len(echoed) - sum(map(self.characters, ids))

    def prompt_text(self, prompt: str | list[int]) -> str:
        """What `echo` repeats."""
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt, clean_up_tokenization_spaces=False)

    def _chat(self, done: Completion) -> dict[str, Any]:
        logprobs = None if done.logprobs is None else self.chat_logprobs(_new_tokens(done))
        return {"message": {"role": "assistant", "content": done.text, "refusal": None}, "logprobs": logprobs}

    def _text(self, done: Completion, fields: dict[str, Any]) -> dict[str, Any]:
        echoed = self.prompt_text(fields["prompt"]) if fields.get("echo") else ""
        logprobs = None
        if done.logprobs is not None:
            before = prompt_tokens(done.prompt_token_ids, done) if fields.get("echo") else []
            offset = self.echo_offset(echoed, done.prompt_token_ids) if before else 0
            logprobs = self.text_logprobs(before + _new_tokens(done), offset)
        return {"text": echoed + (done.text or ""), "logprobs": logprobs}

    def _spelling(self, token: int) -> str:
        try:
            return self._bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes_of(token))


def prompt_tokens(ids: list[int], source: Any) -> list[Scored]:
    """`source` is a completion, or a sample's first `Token`."""
    tops = source.prompt_top_logprobs or [None] * (len(ids) - 1)
    return [Scored(ids[0], None, None), *map(Scored, ids[1:], source.prompt_logprobs, tops)]


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def error_body(message: str, kind: str = "invalid_request_error", code: str | None = None) -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _new_tokens(done: Completion) -> list[Scored]:
    tops: Sequence[TopLogprobs | None] = done.top_logprobs or [None for _ in done.token_ids]
    return list(map(Scored, done.token_ids, done.logprobs or [], tops))


def _token_bytes(tokenizer: Any, token: int) -> bytes:
    """Empty for an id that only the model has."""
    piece = tokenizer.convert_ids_to_tokens(token)
    if piece is None:
        return b""
    if spelt := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(spelt[1])
    # The second of two keeps the space that some tokenizers drop at the start of a text.
    once, twice = (tokenizer.decode([token] * count, clean_up_tokenization_spaces=False) for count in (1, 2))
    if "\ufffd" in once and all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    return twice[len(once) :].encode()
