"""A stream's items, and the text that each new token adds."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain

from ep_moe.engine.lockstep import Progress
from ep_moe.engine.requests import Completion
from ep_moe.models.loading.vocabulary import Detokenizer, Vocabulary


@dataclass(frozen=True)
class Token:
    index: int  # of its prompt
    token_id: int
    logprob: float
    text: str | None  # a request's pieces join to its completion's text; None without a tokenizer
    completion: Completion | None  # with the request's last token


def tokens_of(steps: Generator[Progress, None, None], vocabulary: Vocabulary) -> Generator[Token | None, None, None]:
    """None comes first, and no step has run by then."""
    detokenizers: dict[int, Detokenizer] = {}
    with closing(steps):
        yield None
        for request, completion in chain.from_iterable(steps):
            own = detokenizers.pop(request.index, None) or Detokenizer(vocabulary, request.prompt)
            if completion is None:
                text, detokenizers[request.index] = own.add(request.tokens[-1]), own
            else:
                text = completion.text and completion.text[own.characters :]
            yield Token(request.index, request.tokens[-1], request.logprobs[-1], text, completion)
