"""A stream's items, and the text that each new token adds."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

from ep_moe.engine.lockstep import Progress
from ep_moe.engine.requests import Completion, Request
from ep_moe.models.vocabulary import Vocabulary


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
        self._context, self._shown = (
            vocabulary.context_of(request.tokens[: request.prompt_length]),
            request.prompt_length,
        )
        self._characters = 0

    def advance(self, completion: Completion | None) -> str | None:
        if completion is not None:
            return completion.text and completion.text[self._characters :]
        new = self._tokens[self._shown :]
        text = self._decode(new, self._context)
        if not text or text.endswith("\ufffd"):  # a character's other bytes are yet to come
            return text and ""
        self._context, self._shown = new, len(self._tokens)
        self._characters += len(text)
        return text
