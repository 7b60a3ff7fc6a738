"""Structured output: which tokens keep an answer within its JSON schema, by llguidance."""

import functools
import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ep_moe._utils.tensors import cdiv
from ep_moe.models.loading.vocabulary import Vocabulary

# A space, or a new line with its indent. Given no whitespace, a model that wants to indent picks unlikely keys. Given
# any amount, it may write nothing else until max_tokens.
_LAYOUT = {"whitespace_pattern": r"( |\n[ \t]{0,40})"}
_KEPT_SCHEMAS = 128
_MOST_OBJECTS, _STACK_PER_OBJECT = 10_000, 2**16  # bytes: several times what llguidance 1.9 takes
_stack_size_lock = threading.Lock()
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

    return functools.lru_cache(_KEPT_SCHEMAS)(functools.partial(_with_enough_stack, compile_schema))


def _with_enough_stack(compile_schema: Callable[[str], Any], schema: str) -> Any:
    """llguidance follows "$ref" by recursion, and a long chain would overflow the stack, which kills the process."""
    objects = schema.count("{") if "$ref" in schema else 0
    if objects > _MOST_OBJECTS:
        raise ValueError(f'json_schema has "$ref" and {objects:,} objects, expected at most {_MOST_OBJECTS:,}')
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:  # the size is a setting of the process
            before = threading.stack_size(2**23 + objects * _STACK_PER_OBJECT)
            try:
                compiled = thread.submit(compile_schema, schema)
            finally:
                threading.stack_size(before)
        return compiled.result()


def _first_line(matcher: Any) -> str:
    return f"{matcher.get_error().strip().partition(chr(10))[0]:.300}"
