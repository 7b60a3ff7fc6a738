"""What a caller asks of a request."""

import json
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from ep_moe._utils.checks import check_range

_TEMPERATURES = 1e-4, 1e4  # logits that are divided by these stay finite and distinct
_RANGES = {
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}
_LARGEST_BIAS = 1e4
_MOST_SAMPLES = 4096
_MOST_TOP_LOGPROBS = 256
_MOST_STOPS, _LONGEST_STOP = 256, 1024  # every step searches for them, while all other requests wait


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """`logit_bias`, the penalties, `min_tokens` and `json_schema` change the logits, in that order.

    Then come `temperature`, where 0 is greedy, `top_k`, `top_p` and `min_p`. The model's own end tokens stop a request
    beside `stop_token_ids`, unless `ignore_eos`. `logprobs`, `top_logprobs`, `prompt_logprobs` and `routing` ask for
    the fields of `Completion` with those names.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int = 256  # 0 only scores the prompt
    stop_token_ids: Iterable[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: bool = False
    routing: bool = False
    stop: str | Iterable[str] = ()
    n: int = 1
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    min_tokens: int = 0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    repetition_penalty: float = 1.0  # of the tokens in the prompt and the new ones
    presence_penalty: float = 0.0  # of the new tokens alone, as is the next
    frequency_penalty: float = 0.0
    json_schema: Mapping[str, Any] | str | None = field(default=None, hash=False)

    def __post_init__(self) -> None:
        temperature, (low, high) = self._take("temperature", Real, float, "a number"), _TEMPERATURES
        if temperature != 0 and not low <= temperature <= high:
            raise ValueError(f"temperature is {temperature}, expected 0, or {low:g} to {high:g}")
        for name, (low, high) in _RANGES.items():
            if not low <= (value := self._take(name, Real, float, "a number")) <= high:
                raise ValueError(f"{name} is {value}, expected {low:g} to {high:g}")
        for name in ("ignore_eos", "logprobs", "routing", "prompt_logprobs"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} is {getattr(self, name)!r:.40}, expected True or False")
        self._integer("top_k", 0)
        self._integer("max_tokens", 0 if self.prompt_logprobs else 1, None, "0 needs prompt_logprobs")
        self._integer("min_tokens", 0, self.max_tokens, "max_tokens")
        self._integer("n", 1, _MOST_SAMPLES)
        self._integer("top_logprobs", 0, _MOST_TOP_LOGPROBS)
        if self.seed is not None:
            check_range("seed", self._take("seed", Integral, int, "an integer or None"), -(2**63), 2**64 - 1)
        object.__setattr__(self, "stop_token_ids", tuple(token_ids("stop_token_ids", self.stop_token_ids)))
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "logit_bias", _logit_bias(self.logit_bias))
        object.__setattr__(self, "json_schema", _json_schema(self.json_schema))
        if self.min_tokens and self.json_schema is not None:
            raise ValueError(
                f"min_tokens is {self.min_tokens}, but with json_schema the answer ends when its JSON does"
            )

    def _integer(self, name: str, low: int, high: int | None = None, why: str = "") -> None:
        check_range(name, self._take(name, Integral, int, "an integer"), low, high, why)

    def _take(self, name: str, kind: type, plain: type, expected: str) -> Any:
        """The field, as a Python number even if it came from numpy."""
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, kind):
            raise TypeError(f"{name} is {value!r:.40}, expected {expected}")
        try:
            object.__setattr__(self, name, plain(value))
        except OverflowError as error:
            raise ValueError(f"{name} is too large for a float") from error
        return getattr(self, name)


def token_ids(name: str, values: Any) -> list[int]:
    """From any sequence, array or tensor of integers."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes, dict)):
        raise TypeError(f"{name} is a {type(values).__name__}, expected a list of token ids")
    values = list(values)
    for kind in set(map(type, values)):
        if kind is bool or not issubclass(kind, Integral):
            raise TypeError(f"{name} holds a {kind.__name__}, expected integer token ids")
    return list(map(operator.index, values))


def _stop_strings(given: Any) -> tuple[str, ...]:
    is_list = isinstance(given, Iterable) and not isinstance(given, (str, bytes, Mapping))
    strings = tuple(given) if is_list else () if given is None else (given,)
    if not all(isinstance(string, str) for string in strings):
        raise TypeError(f"stop is {given!r:.40}, expected a string or a list of strings")
    if "" in strings:
        raise ValueError("stop holds an empty string, which would end the answer before it begins")
    check_range("the number of stop strings", len(strings), 0, _MOST_STOPS)
    check_range("the length of a stop string", max(map(len, strings), default=1), 1, _LONGEST_STOP)
    try:
        "".join(strings).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"stop is not valid Unicode: {error}") from error
    return strings


def _logit_bias(given: Any) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise TypeError(f"logit_bias is a {type(given).__name__}, expected a dict from token ids to numbers")
    for token, bias in given.items():
        if isinstance(bias, bool) or not isinstance(bias, Real):
            raise TypeError(f"logit_bias[{token!r:.40}] is {bias!r:.40}, expected a number")
        if bias < -_LARGEST_BIAS or not bias <= _LARGEST_BIAS:  # NaN too
            raise ValueError(f"logit_bias[{token!r:.40}] is {bias}, expected {-_LARGEST_BIAS:g} to {_LARGEST_BIAS:g}")
    return dict(zip(token_ids("logit_bias", list(given)), map(float, given.values()), strict=True))


def _json_schema(given: Any) -> dict[str, Any] | None:
    """A copy, from an object or its JSON text."""
    if given is None:
        return None
    try:
        given = dict(given) if isinstance(given, Mapping) else given
        schema = json.loads(given if isinstance(given, str) else json.dumps(given, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"json_schema is not JSON: {error}") from error
    if not isinstance(schema, dict):
        raise TypeError(f"json_schema is {given!r:.40}, expected a JSON object")
    return schema
