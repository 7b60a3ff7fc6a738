"""Tokenizes with offsets and in bounded memory, and keeps chosen names of special tokens as plain text."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer

# A tokenizer needs about 150 bytes for each character, so longer texts go through it in windows that overlap.
MAX_UNSPLIT = 1_250_000
_WINDOW, _OVERLAP = 1 << 18, 1 << 12
_PRIVATE_USE = 0x10FF00


def any_of(names: Iterable[str]) -> str:
    """A regular expression that matches any of the names, the longest first."""
    return "|".join(map(re.escape, sorted(names, key=lambda name: (-len(name), name)))) or "(?!)"


class OffsetTokenizer:
    """Wraps a tokenizer. Tokens are returned as [N, 3]: the id, and the token's start and end offsets in the text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = dict(tokenizer.added_tokens_decoder)
        self.added = {token.content: index for index, token in self._added.items()}
        named = set(tokenizer.all_special_tokens)
        self._special = {name: at for name, at in self.added.items() if self._added[at].special or name in named}
        self.special = re.compile(any_of(self._special))
        self._stripping = [index for index, token in self._added.items() if token.lstrip or token.rstrip]

    def plain(self, text: str) -> np.ndarray:
        """Tokenize every special token's name as plain text."""
        return _in_windows(text, lambda part: self._encode(part, split_special_tokens=True))

    def mixed(self, text: str, literal: Collection[int]) -> np.ndarray:
        """Names that start at the offsets in `literal` are plain text, and the others are special tokens."""
        if literal:
            tokens = self._with_aliases(text, literal)
        else:
            tokens = _in_windows(text, lambda part: self._encode(part, split_special_tokens=False))
        for row in np.flatnonzero(np.isin(tokens[:, 0], self._stripping)):  # these swallow the spaces beside them
            index, start, end = tokens[row]
            if (found := text.find(name := self._added[index].content, start, end)) >= 0:
                tokens[row, 1:] = found, found + len(name)
        return tokens

    def mixed_ids(self, text: str, literal: Collection[int]) -> list[int]:
        """The ids of `mixed`, also from a tokenizer written in Python, which gives no offsets."""
        if self._tokenizer.is_fast:
            return self.mixed(text, literal)[:, 0].tolist()
        options = {"add_special_tokens": False, "verbose": False}
        if not literal:
            return self._tokenizer(text, **options)["input_ids"]
        ids, start = [], 0
        for name in self.special.finditer(text):
            if name.start() not in literal:
                ids += self._tokenizer(text[start : name.start()], split_special_tokens=True, **options)["input_ids"]
                ids.append(self._special[name[0]])
                start = name.end()
        return ids + self._tokenizer(text[start:], split_special_tokens=True, **options)["input_ids"]

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """What the tokenizer adds before and after a text, such as its BOS token."""
        encoded = self._tokenizer("a", return_special_tokens_mask=True)
        own = np.flatnonzero(np.array(encoded["special_tokens_mask"]) == 0)
        return encoded["input_ids"][: own[0]], encoded["input_ids"][own[-1] + 1 :]

    def _encode(self, text: str, split_special_tokens: bool) -> np.ndarray:
        if not self._tokenizer.is_fast:
            raise ValueError("the tokenizer does not say where its tokens lie in a text: use one with a tokenizer.json")
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoded = self._tokenizer(text, split_special_tokens=split_special_tokens, **options)
        return _table(encoded["input_ids"], encoded["offset_mapping"])

    def _with_aliases(self, text: str, literal: Collection[int]) -> np.ndarray:
        """Cutting the text at the names would change the tokens beside them: merges, and SentencePiece's spaces.

        So the whole text goes through a copy of the tokenizer, whose special tokens have aliases of the same length.
        """
        backend, aliases, ids = self._aliased_copy
        wanted = [self._special[name[0]] for name in self.special.finditer(text) if name.start() not in literal]
        text = self.special.sub(lambda name: name[0] if name.start() in literal else aliases[name[0]], text)

        def encode(part: str) -> np.ndarray:
            encoded = backend.encode(part, add_special_tokens=False)
            return _table([ids.get(index, index) for index in encoded.ids], encoded.offsets)

        tokens = _in_windows(text, encode)
        special = list(set(self._special.values()) - {self._tokenizer.unk_token_id}.difference(wanted))
        if tokens[np.isin(tokens[:, 0], special), 0].tolist() != wanted:
            raise ValueError("the text holds a special token's name, which this tokenizer cannot keep as text")
        return tokens

    @cached_property
    def _aliased_copy(self) -> tuple[Tokenizer, dict[str, str], dict[Any, int]]:
        original = self._tokenizer.backend_tokenizer
        backend = Tokenizer(original.model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        initials = sorted({name[0] for name in self._special})
        aliases = {name: chr(_PRIVATE_USE - initials.index(name[0])) + name[1:] for name in self._special}
        names = {index: aliases.get(token.content, token.content) for index, token in self._added.items()}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        backend.add_tokens(
            [AddedToken(names[at], **{flag: getattr(old, flag) for flag in flags}) for at, old in self._added.items()]
        )
        return backend, aliases, {backend.token_to_id(name): index for index, name in names.items()}


def _table(ids: list[int], offsets: list[tuple[int, int]]) -> np.ndarray:
    return np.column_stack([np.array(ids, dtype=np.int32), np.array(offsets, dtype=np.int32).reshape(-1, 2)])


def _in_windows(text: str, encode: Callable[[str], np.ndarray]) -> np.ndarray:
    """Tokenize overlapping windows, and join them at a token on which both agree, far from the edge of either."""
    if len(text) <= MAX_UNSPLIT:
        return encode(text)
    done, last, end = [], encode(text[:_WINDOW]), _WINDOW
    while end < len(text):
        # Starting at a token splits a long run of digits, or of one letter, as the last window did.
        starts = last[last[:, 1] >= end - _OVERLAP, 1]
        start = int(starts[0]) if len(starts) else end - _OVERLAP
        following = encode(text[start : start + _WINDOW]) + np.array([0, start, start], dtype=np.int32)
        ours, theirs = (_first_at_each_offset(tokens, end - _OVERLAP // 2, end) for tokens in (last, following))
        if (shared := next((token for token in ours if token in theirs), None)) is None:
            raise ValueError(f"the text cannot be tokenized in parts near character {end:,}: split it there")
        done.append(last[: ours[shared]])
        last, end = following[theirs[shared] :], start + _WINDOW
    return np.concatenate([*done, last])


def _first_at_each_offset(tokens: np.ndarray, start: int, end: int) -> dict[tuple[int, ...], int]:
    """The bytes of one character may be several tokens, which all start at it."""
    first = np.append(True, tokens[1:, 1] >= np.maximum(tokens[:-1, 2], tokens[:-1, 1] + 1))
    return {tuple(tokens[row]): row for row in np.flatnonzero(first & (start <= tokens[:, 1]) & (tokens[:, 1] < end))}
