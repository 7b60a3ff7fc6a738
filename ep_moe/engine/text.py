"""A request's text while it grows: whole characters, up to the first stop string."""

from collections.abc import Sequence
from typing import Any

from ep_moe.models.loading.vocabulary import Detokenizer, Vocabulary


class TextStream:
    """It holds back an end that may turn out to begin a stop string."""

    def __init__(self, vocabulary: Vocabulary, prompt: list[int], stops: Sequence[str]) -> None:
        self._detokenizer, self._stops = Detokenizer(vocabulary, prompt), stops
        self._held = ""
        self.pieces: list[str] = []  # what each token released
        self.has_stopped = False

    def add(self, token: int, may_stop: bool = True) -> None:
        new = self._detokenizer.add(token) or ""
        if not self._stops:
            self.pieces.append(new)
            return
        text = self._held + new
        if may_stop:
            # A token may complete a stop string and also begin a character, which keeps all its text from `new`.
            seen = text if new else text + (self._detokenizer.rest() or "").rstrip("\ufffd")
            starts = (seen.find(stop, max(len(self._held) - len(stop) + 1, 0)) for stop in self._stops)
            if (start := min((start for start in starts if start >= 0), default=None)) is not None:
                self.pieces.append(seen[:start])
                self.has_stopped = True
                return
        end = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self.pieces.append(text[:end])
        self._held = text[end:]

    def _begins_a_stop(self, text: str) -> bool:
        return any(len(stop) > len(text) and stop.startswith(text) for stop in self._stops)


def special_tokens_among(stops: Sequence[str], vocabulary: Vocabulary) -> list[int]:
    """The ids of the stop strings that are special tokens, since the text never shows those."""
    tokenizer = vocabulary.tokenizer
    ids = ((stop, tokenizer.convert_tokens_to_ids(stop)) for stop in stops)
    known = [token for stop, token in ids if token is not None and tokenizer.convert_ids_to_tokens(token) == stop]
    return [token for token in known if token < vocabulary.size and _is_hidden(tokenizer, token)]


def _is_hidden(tokenizer: Any, token: int) -> bool:
    return tokenizer.decode([token], skip_special_tokens=True) != tokenizer.decode([token], skip_special_tokens=False)
