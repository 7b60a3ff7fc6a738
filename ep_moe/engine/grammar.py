"""Structured output: which tokens keep an answer within its JSON schema, by llguidance."""

import functools
import json
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ep_moe._utils.tensors import cdiv
from ep_moe.models.loading.vocabulary import Vocabulary

# A space, or a new line with its indent. Given no whitespace, a model that wants to indent picks unlikely keys. Given
# any amount, it may write nothing else until max_tokens.
_LAYOUT = {"whitespace_pattern": r"( |\n[ \t]{0,40})"}
_KEPT_SCHEMAS = 128
_compilers: WeakKeyDictionary[Vocabulary, Callable[[str], Any]] = WeakKeyDictionary()


class Grammar:
    """One answer's place in its grammar. A schema that cannot be enforced in full is refused."""

    def __init__(self, schema: Any, vocabulary: Vocabulary) -> None:
        if vocabulary not in _compilers:
            _compilers[vocabulary] = _compiler_for(vocabulary)
        self._compile, self._schema = _compilers[vocabulary], json.dumps(schema)
        self._words = cdiv(vocabulary.size, 32)
        self._compile(self._schema)

    @functools.cached_property
    def _matcher(self) -> Any:
        """Made late, so that a request that waits holds none."""
        return self._compile(self._schema).deep_copy()

    @property
    def error(self) -> str | None:
        """Such as a grammar that outgrew the parser's limits."""
        return f"json_schema cannot be followed: {_first_line(self._matcher)}" if self._matcher.is_error() else None

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> np.ndarray:
        """int32 [V / 32], with a bit for each token. After an error, any token will do."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]
        return np.full_like(mask, -1) if self._matcher.is_error() else mask

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)


def _compiler_for(vocabulary: Vocabulary) -> Callable[[str], Any]:
    if vocabulary.tokenizer is None:
        raise ValueError(f"json_schema needs a tokenizer, but the model {vocabulary.why_no_tokenizer}")
    try:
        import llguidance.hf
    except ImportError as error:
        raise ValueError("json_schema needs llguidance: pip install 'ep-moe[json]'") from error
    size, ends = max(vocabulary.size, len(vocabulary.tokenizer)), list(vocabulary.end_tokens) or None
    try:
        tokenizer = llguidance.hf.from_tokenizer(vocabulary.tokenizer, size, ends)
    except ValueError as error:
        raise ValueError(f"json_schema cannot be used with this tokenizer: {error}") from error

    @functools.lru_cache(_KEPT_SCHEMAS)
    def compile_schema(schema: str) -> Any:
        layout: Any = _LAYOUT
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, layout)
        except ValueError as error:
            raise ValueError(f"json_schema cannot be enforced: {error}") from error
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise ValueError(f"json_schema cannot be enforced: {_first_line(matcher)}")
        return matcher

    return compile_schema


def _first_line(matcher: Any) -> str:
    return f"{matcher.get_error().strip().partition(chr(10))[0]:.300}"
