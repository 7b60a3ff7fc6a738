"""A stream's items, and the text that each new token adds."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

from ep_moe.engine.lockstep import Progress
from ep_moe.engine.requests import Completion, Request
from ep_moe.engine.vocabulary import Vocabulary


@dataclass(frozen=True)
class Token:
    index: int  # of its prompt
    token_id: int
    logprob: float
    text: str | None  # a request's pieces join to its completion's text; None without a tokenizer
    completion: Completion | None  # with the request's last token


def tokens_of(steps: Generator[Progress, None, None], vocabulary: Vocabulary) -> Generator[Token | None, None, None]:
    """None comes first, and no step has run by then."""
    cursors: dict[int, _TextCursor] = {}
    with closing(steps):
        yield None
        for request, completion in chain.from_iterable(steps):
            cursor = cursors.pop(request.index, None) or _TextCursor(vocabulary, request)
            if completion is None:
                cursors[request.index] = cursor
            yield Token(request.index, request.tokens[-1], request.logprobs[-1], cursor.advance(completion), completion)


class _TextCursor:
    """Decodes only the latest tokens, behind the ones before them: a token's text can depend on its neighbour."""

    def __init__(self, vocabulary: Vocabulary, request: Request) -> None:
        self._decode, self._tokens = vocabulary.decode, request.tokens
        self._context = self._shown = request.prompt_length  # indices into the tokens
        self._characters = 0

    def advance(self, completion: Completion | None) -> str | None:
        if completion is not None:
            return completion.text and completion.text[self._characters :]
        before = self._decode(self._tokens[self._context : self._shown])
        after = self._decode(self._tokens[self._context :])
        if before is None or after is None:
            return None
        if len(after) <= len(before) or after.endswith("\ufffd"):  # a character's other bytes are yet to come
            return ""
        self._context, self._shown = self._shown, len(self._tokens)
        self._characters += len(after) - len(before)
        return after[len(before) :]
