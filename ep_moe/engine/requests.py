"""What a caller asks for, what comes back, and a request's state in between."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.checks import check_range
from ep_moe.models.loading.vocabulary import Vocabulary

_TEMPERATURES = 1e-4, 1e4  # logits that are divided by these stay finite and distinct
_RANK_STRIDE = 0x9E3779B97F4A7C15


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Temperature 0 is greedy. `top_k`, `top_p` and `min_p` apply in that order, and their defaults keep everything.

    The model's own end tokens stop a request beside `stop_token_ids`, unless `ignore_eos`. `logprobs` and `routing`
    ask for the fields of `Completion` with those names.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_tokens: int = 256
    stop_token_ids: Iterable[int] = ()
    ignore_eos: bool = False
    seed: int | None = None
    logprobs: bool = False
    routing: bool = False

    def __post_init__(self) -> None:
        for name, low, high in (("temperature", *_TEMPERATURES), ("top_p", 0, 1), ("min_p", 0, 1)):
            value = self._take(name, Real, float, "a number")
            if value != 0 and not low <= value <= high:
                raise ValueError(f"{name} is {value}, expected {'0, or ' if low else ''}{low:g} to {high:g}")
        check_range("top_k", self._take("top_k", Integral, int, "an integer"), 0)
        check_range("max_tokens", self._take("max_tokens", Integral, int, "an integer"), 1)
        if self.seed is not None:
            check_range("seed", self._take("seed", Integral, int, "an integer or None"), -(2**63), 2**64 - 1)
        for name in ("ignore_eos", "logprobs", "routing"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} is {getattr(self, name)!r}, expected True or False")
        object.__setattr__(self, "stop_token_ids", tuple(_token_ids("stop_token_ids", self.stop_token_ids)))

    def _take(self, name: str, kind: type, plain: type, expected: str) -> Any:
        """The field, as a Python number even if it came from numpy."""
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, kind):
            raise TypeError(f"{name} is {value!r}, expected {expected}")
        object.__setattr__(self, name, plain(value))
        return getattr(self, name)


@dataclass(frozen=True)
class Completion:
    """`token_ids` are the new tokens, with the one that stopped them. `text` leaves out that and special tokens."""

    token_ids: list[int]
    text: str | None  # None without a tokenizer
    logprobs: list[float] | None  # before temperature and the filters
    finish_reason: Literal["stop", "length"]
    prompt_token_ids: list[int]
    # int16 [layers, prompt + new tokens, K]. The last token never enters the model, and has -1.
    routing: Tensor | None = field(compare=False)


@dataclass(frozen=True)
class Token:
    """An item of a stream."""

    index: int  # of its prompt
    token_id: int
    logprob: float
    text: str | None  # a request's pieces join to its completion's text; None without a tokenizer
    completion: Completion | None  # with the request's last token


@dataclass(eq=False)
class Request:
    index: int  # among the prompts of its call
    params: SamplingParams
    seed: int
    stop_tokens: frozenset[int]
    tokens: list[int]  # the prompt, then the new tokens that have reached the host
    prompt_length: int
    max_length: int
    logprobs: list[float] = field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    num_in_flight: int = 0  # tokens that a launched step samples, and that have not reached the host
    num_computed: int = 0  # tokens that launched steps put in the KV cache
    slot: int = -1  # while it runs, its request slot: the index of its latest token and recurrent state on the device
    just_admitted: bool = True  # its slot holds nothing of its own yet
    block_table: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)  # of the tokens up to the end of each full block
    num_cached_blocks: int = 0  # its first blocks, which the prefix cache already knows
    snapshot_positions: tuple[int, ...] = ()  # where a recurrent state is worth a snapshot

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_in_flight

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    def add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in self.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def completion(self, vocabulary: Vocabulary, routing: Tensor | None = None) -> Completion:
        prompt, new = self.prompt, self.tokens[self.prompt_length :]
        return Completion(
            token_ids=new,
            text=vocabulary.text_after(prompt, new[:-1] if self.finish_reason == "stop" else new),
            logprobs=self.logprobs if self.params.logprobs else None,
            finish_reason=self.finish_reason or "length",
            prompt_token_ids=prompt,
            routing=routing,
        )


Prompts = Iterable[str | Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams] | None
# Of one step: the requests that gained a token, each with its completion if that token was the last.
Progress = list[tuple[Request, Completion | None]]


def requests_of(prompts: Prompts, params: Params, vocabulary: Vocabulary, max_seq_len: int) -> list[Request]:
    """Tokenise and check a call's prompts."""
    if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts is a {type(prompts).__name__}, expected a list of prompts")
    prompts = list(prompts)
    # Ranks often share torch's seed, and would otherwise answer one prompt alike.
    offset = _RANK_STRIDE * dist.get_rank() if dist.is_initialized() else 0
    draws = torch.randint(2**62, (len(prompts),), device="cpu").tolist()
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, _for_each(params, len(prompts)), strict=True)):
        name = f"prompts[{index}]"
        tokens = vocabulary.encode(name, prompt, max_seq_len) if isinstance(prompt, str) else _token_ids(name, prompt)
        if not tokens:
            raise ValueError(f"{name} is empty")
        if len(tokens) >= max_seq_len:
            raise ValueError(f"{name} has {len(tokens)} tokens, which leave no room below max_seq_len, {max_seq_len}")
        vocabulary.check(name, tokens)
        vocabulary.check("stop_token_ids", list(own.stop_token_ids))
        stop_tokens = frozenset([*own.stop_token_ids, *(() if own.ignore_eos else vocabulary.end_tokens)])
        seed = (draws[index] + offset if own.seed is None else own.seed) % 2**64
        longest = min(len(tokens) + own.max_tokens, max_seq_len)
        requests.append(Request(index, own, seed, stop_tokens, tokens, len(tokens), longest))
    return requests


def _for_each(params: Any, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, (list, tuple)) or not all(isinstance(own, SamplingParams) for own in params):
        raise TypeError(f"params is {params!r:.80}, expected a SamplingParams, or a list with one for each prompt")
    if len(params) != count:
        raise ValueError(f"params has {len(params)} entries, expected one for each of the {count} prompts")
    return params


def _token_ids(name: str, values: Any) -> list[int]:
    """From any sequence, array or tensor of integers."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, (str, bytes, dict)):
        raise TypeError(f"{name} is a {type(values).__name__}, expected a list of token ids")
    values = list(values)
    for kind in set(map(type, values)):
        if kind is bool or not issubclass(kind, Integral):
            raise TypeError(f"{name} holds a {kind.__name__}, expected integer token ids")
    return list(map(operator.index, values))
