"""What comes back to a caller, and a request's state until then."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe.engine.grammar import Grammar
from ep_moe.engine.params import SamplingParams, token_ids
from ep_moe.engine.text import TextStream, special_tokens_among
from ep_moe.models.loading.vocabulary import Vocabulary

_RANK_STRIDE = 0x9E3779B97F4A7C15
_SAMPLE_STRIDE = 0xD1B54A32D192ED03  # not 1, since callers often count their seeds up
NOT_FINITE = "the model's logits are not finite: bad weights, or a float16 overflow"

TopLogprobs = dict[int, float]  # by token id, likeliest first
FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True)
class Completion:
    """`token_ids` are the new tokens, with those that stopped them.

    `text` leaves out the stop token or string, and special tokens. All log-probabilities are the model's own: before
    the bias, the penalties, the masks, temperature and the filters.
    """

    token_ids: list[int]
    text: str | None  # None without a tokenizer
    logprobs: list[float] | None
    finish_reason: FinishReason
    prompt_token_ids: list[int]
    # int16 [layers, prompt + new tokens, K]. The last new token never enters the model, and has -1.
    routing: Tensor | None = field(compare=False)
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float] | None = None  # for each token of the prompt but the first
    prompt_top_logprobs: list[TopLogprobs] | None = None  # the same, with both prompt_logprobs and top_logprobs
    error: str | None = None  # if that is the finish_reason


@dataclass(frozen=True)
class Token:
    """An item of a stream or a step. A sample that only scores its prompt, or fails, ends with one that has no id."""

    index: int  # of its prompt in a stream, or the id from `add_request`
    token_id: int | None
    logprob: float | None
    text: str | None  # a sample's pieces join to its completion's text; None without a tokenizer
    completion: Completion | None  # with the sample's last token
    sample: int = 0  # which of the request's `n`
    top_logprobs: TopLogprobs | None = None
    prompt_logprobs: list[float] | None = None  # with the sample's first token, as is the next
    prompt_top_logprobs: list[TopLogprobs] | None = None


@dataclass
class PromptScores:
    """A prompt's log-probabilities, which its samples share. Entry i comes from the logits of position i."""

    logprobs: list[float]
    top_logprobs: list[Any] | None
    num_scheduled: int = 0  # the entries that launched steps compute


@dataclass(eq=False)
class Request:
    """One sample of a prompt."""

    index: int  # among the prompts of its call, or the id from `add_request`
    params: SamplingParams
    seed: int
    stop_tokens: frozenset[int]
    tokens: list[int]  # the prompt, then the new tokens that have reached the host
    prompt_length: int
    max_length: int
    vocabulary: Vocabulary = Vocabulary(0)  # noqa: RUF009 (it is frozen)
    sample: int = 0
    grammar: Grammar | None = None
    prompt_scores: PromptScores | None = None
    text: TextStream | None = None  # only where stop strings or a stream need it
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: str | None = None
    num_in_flight: int = 0  # tokens that a launched step samples, and that have not reached the host
    num_computed: int = 0  # tokens that launched steps put in the KV cache
    slot: int = -1  # while it runs, its request slot: the index of its latest token and recurrent state on the device
    just_admitted: bool = True  # its slot holds nothing of its own yet
    block_table: list[int] = field(default_factory=list)
    window_table: list[int] = field(default_factory=list)  # the window pool's blocks for its last computed tokens
    block_hashes: list[bytes] = field(default_factory=list)  # of the tokens up to the end of each full block
    num_cached_blocks: int = 0  # its first blocks, which the prefix cache already knows
    snapshot_positions: tuple[int, ...] = ()  # where a recurrent state is worth a snapshot

    def __post_init__(self) -> None:
        params = self.params
        self.has_penalties = bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)
        self._always_resampled = bool(self.has_penalties or params.logit_bias or params.top_logprobs or self.grammar)
        self.is_plain = not (self._always_resampled or params.min_tokens or params.prompt_logprobs)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_in_flight

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    @property
    def num_reusable(self) -> int:
        """Its first tokens, whose logits are not needed, so that they may come from the prefix cache."""
        scores = self.prompt_scores
        if scores is not None and scores.num_scheduled < len(scores.logprobs):
            return scores.num_scheduled
        return len(self.tokens) - 1

    @functools.cached_property
    def bias(self) -> tuple[np.ndarray, np.ndarray]:
        """`logit_bias` as its tokens and their fp32 values."""
        given = self.params.logit_bias or {}
        return np.fromiter(given, np.int64), np.fromiter(given.values(), np.float32)

    @property
    def may_stop(self) -> bool:
        """With its next token."""
        return len(self.logprobs) >= self.params.min_tokens

    @property
    def is_resampled(self) -> bool:
        """Whether its next token needs more than the sampler."""
        wanted = self._always_resampled or not self.may_stop
        return wanted and self.finish_reason is None and self.params.max_tokens > 0

    def add(self, token: int, logprob: float, top_logprobs: TopLogprobs | None = None) -> None:
        """Take a sampled token. It is left out if the request fails, or only scores its prompt."""
        scores = None if self.logprobs else self.prompt_scores
        if math.isnan(logprob) or (scores is not None and any(map(math.isnan, scores.logprobs))):
            self.finish_reason, self.error = "error", NOT_FINITE
            return
        if not self.params.max_tokens:
            self.finish_reason = "length"
            return
        if self.grammar is not None:
            self.grammar.add(token)
            if error := self.grammar.error:
                self.finish_reason, self.error = "error", error
                return
        stops = token in self.stop_tokens
        if self.params.stop and not stops:
            self._text().add(token, self.may_stop)
            stops = self._text().has_stopped
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if top_logprobs is not None:
            self.top_logprobs.append(top_logprobs)
        if stops or (self.grammar is not None and self.grammar.is_complete):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"

    def completion(self, routing: Tensor | None = None) -> Completion:
        prompt, new = self.prompt, self.tokens[self.prompt_length :]
        if self.text is not None and self.text.has_stopped:
            text: str | None = "".join(self.text.pieces)
        else:
            text = self.vocabulary.text_after(prompt, new[:-1] if new and new[-1] in self.stop_tokens else new)
        self.grammar = None  # its parser is large, and a call keeps its requests to the end
        return Completion(
            token_ids=new,
            text=text,
            logprobs=self.logprobs if self.params.logprobs else None,
            finish_reason=self.finish_reason or "length",
            prompt_token_ids=prompt,
            routing=routing,
            top_logprobs=self.top_logprobs if self.params.top_logprobs else None,
            error=self.error,
            **self._prompt_fields(),
        )

    def latest(self, completion: Completion | None) -> Token:
        """What the last `add` brought. It must follow every `add`, or none."""
        text: str | None = None
        if self.vocabulary.tokenizer is not None:
            stream = self._text()
            if completion is None and not self.params.stop:
                stream.add(self.tokens[-1])
            if completion is None:
                text = stream.pieces[-1]
            else:
                given = stream.pieces[: len(self.logprobs) - (self.error is None)]
                text = (completion.text or "")[sum(map(len, given)) :]
        if self.error is not None or not self.logprobs:
            first = {} if self.logprobs else self._prompt_fields()
            return Token(self.index, None, None, text, completion, self.sample, **first)
        first = self._prompt_fields() if len(self.logprobs) == 1 else {}
        top = self.top_logprobs[-1] if self.top_logprobs else None
        return Token(self.index, self.tokens[-1], self.logprobs[-1], text, completion, self.sample, top, **first)

    def _text(self) -> TextStream:
        self.text = self.text or TextStream(self.vocabulary, self.prompt, tuple(self.params.stop))
        return self.text

    def _prompt_fields(self) -> dict[str, Any]:
        if (scores := self.prompt_scores) is None or (self.error is not None and not self.logprobs):
            return {}
        top = scores.top_logprobs
        return {"prompt_logprobs": scores.logprobs[:], "prompt_top_logprobs": None if top is None else top[:]}


Prompts = Iterable[str | Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams] | None
# Of one step: the requests that gained a token or failed, each with its completion if it has ended.
Progress = list[tuple[Request, Completion | None]]


def requests_of(prompts: Prompts, params: Params, vocabulary: Vocabulary, max_seq_len: int) -> list[Request]:
    """Tokenise and check a call's prompts."""
    if isinstance(prompts, (str, bytes, Mapping)) or not isinstance(prompts, Iterable):
        raise TypeError(f"prompts is a {type(prompts).__name__}, expected a list of prompts")
    prompts = list(prompts)
    requests = []
    for index, (prompt, own) in enumerate(zip(prompts, _for_each(params, len(prompts)), strict=True)):
        requests += samples_of(index, f"prompts[{index}]", prompt, own, vocabulary, max_seq_len)
    return requests


def samples_of(
    index: int, name: str, prompt: Any, params: SamplingParams, vocabulary: Vocabulary, max_seq_len: int
) -> list[Request]:
    """Tokenise and check one prompt, and make its `n` requests."""
    tokens = vocabulary.encode(name, prompt, max_seq_len) if isinstance(prompt, str) else token_ids(name, prompt)
    if not tokens:
        raise ValueError(f"{name} is empty")
    if len(tokens) + (params.max_tokens > 0) > max_seq_len:
        raise ValueError(f"{name} has {len(tokens)} tokens, which leave no room below max_seq_len, {max_seq_len}")
    vocabulary.check(name, tokens)
    stop_tokens = checked_stop_tokens(params, vocabulary)
    # A request that only scores samples one token too, and drops it.
    longest = max(min(len(tokens) + params.max_tokens, max_seq_len), len(tokens) + 1)
    count, scores = len(tokens) - 1, None
    if params.prompt_logprobs:
        scores = PromptScores([math.nan] * count, [None] * count if params.top_logprobs else None)
    # Ranks often share torch's seed, and would otherwise answer one prompt alike.
    offset = _RANK_STRIDE * dist.get_rank() if dist.is_initialized() else 0
    drawn = int(torch.randint(2**62, (), device="cpu")) + offset
    requests = []
    for sample in range(params.n):
        seed = ((drawn if params.seed is None else params.seed) + sample * _SAMPLE_STRIDE) % 2**64
        grammar = None if params.json_schema is None else Grammar(params.json_schema, vocabulary)
        state = tokens[:], len(tokens), longest, vocabulary, sample, grammar, scores
        requests.append(Request(index, params, seed, stop_tokens, *state))
    return requests


def checked_stop_tokens(params: SamplingParams, vocabulary: Vocabulary) -> frozenset[int]:
    """The tokens that end a request, after a check that the parameters suit the vocabulary."""
    vocabulary.check("stop_token_ids", list(params.stop_token_ids))
    vocabulary.check("logit_bias", list(params.logit_bias or ()))
    if params.stop and vocabulary.tokenizer is None:
        raise ValueError(f"stop needs a tokenizer, but the model {vocabulary.why_no_tokenizer}: use stop_token_ids")
    ends = () if params.ignore_eos else [token for token in vocabulary.end_tokens if 0 <= token < vocabulary.size]
    tokens = frozenset([*params.stop_token_ids, *ends, *special_tokens_among(tuple(params.stop), vocabulary)])
    if params.min_tokens and len(tokens) == vocabulary.size:
        raise ValueError(f"min_tokens is {params.min_tokens}, but every token is a stop token")
    return tokens


def _for_each(params: Any, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, (list, tuple)) or not all(isinstance(own, SamplingParams) for own in params):
        raise TypeError(f"params is {params!r:.80}, expected a SamplingParams, or a list with one for each prompt")
    if len(params) != count:
        raise ValueError(f"params has {len(params)} entries, expected one for each of the {count} prompts")
    return params
