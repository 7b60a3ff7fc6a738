"""Decode steps of a whole model with random weights: the Engine, transformers' `generate`, and the floor."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.bench import measure
from ep_moe.bench.models import checked_logprobs, stock_model
from ep_moe.engine import Completion, Engine, SamplingParams
from ep_moe.engine.cache_sizes import cache_bytes
from ep_moe.engine.scheduler import Limits
from ep_moe.models.decoder import Decoder
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.moe import Experts

_STEP_TOKENS, _BLOCK_SIZE = 8192, 64
_TIMED_STEPS, _STOCK_STEPS, _WARM_UP = 32, 8, 4


@dataclass(frozen=True)
class DecodeResult:
    ms: float
    eager_ms: float
    transformers_ms: float
    floor_ms: float
    experts_read: float  # in a layer and step, on average
    prefill_tokens_per_second: float
    logprob_error: float


class _Run(NamedTuple):
    completions: list[Completion]
    ms: float
    positions: Tensor  # [timed steps, requests]: the token that each step ran
    prefill_seconds: float


def run_decode(model: Decoder, batch: int, context: int, bytes_per_us: float) -> DecodeResult:
    prompts = torch.randint(model.config.vocab_size, (batch, context), generator=torch.Generator().manual_seed(0))
    eager, graphed = (run_engine(model, prompts, cuda_graphs) for cuda_graphs in (False, True))
    if eager.completions != graphed.completions:
        raise measure.WrongResultError("graph replay and eager steps give different tokens or log-probabilities")
    step_bytes, experts_read = _bytes_of_a_step(model, graphed)
    stock = stock_model(model)
    return DecodeResult(
        ms=graphed.ms,
        eager_ms=eager.ms,
        transformers_ms=_stock_ms(stock, prompts),
        floor_ms=step_bytes / bytes_per_us / 1000,
        experts_read=experts_read,
        prefill_tokens_per_second=prompts.numel() / graphed.prefill_seconds,
        logprob_error=checked_logprobs(stock, graphed.completions[-1]),
    )


def run_engine(model: Decoder, prompts: Tensor, cuda_graphs: bool) -> _Run:
    """By the host's clock, over steps in which every request decodes."""
    batch, context = prompts.shape
    # The first request already decodes while the last one's prompt runs.
    new_tokens = cdiv(prompts.numel(), _STEP_TOKENS - batch) + 2 * _WARM_UP + _TIMED_STEPS
    longest = context + new_tokens
    limits = Limits(batch, _STEP_TOKENS, longest, _BLOCK_SIZE, batch * (cdiv(longest, _BLOCK_SIZE) + 1))
    vocabulary = Vocabulary(model.config.vocab_size)
    warm_up = None if cuda_graphs else False  # only the prefill of the run with graphs is reported
    engine = Engine(model, vocabulary, limits, None, reuse_prefixes=False, cuda_graphs=cuda_graphs, warm_up=warm_up)
    params = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=True, routing=True)
    times, positions = [], []
    done: dict[int, Completion] = {}
    start = time.perf_counter()
    for progress in engine._steps(prompts, params):
        if len(progress) == batch:
            times.append(time.perf_counter())
            positions.append([len(request.tokens) - 2 for request, _ in sorted(progress, key=lambda p: p[0].index)])
        done |= {request.index: completion for request, completion in progress if completion}
    ms = 1000 * (times[_WARM_UP + _TIMED_STEPS] - times[_WARM_UP]) / _TIMED_STEPS
    timed = torch.tensor(positions[_WARM_UP + 1 :][:_TIMED_STEPS])
    return _Run([done[index] for index in range(batch)], ms, timed, times[0] - start)


def _bytes_of_a_step(model: Decoder, run: _Run) -> tuple[float, float]:
    """The dense weights, the experts that were really chosen and the cached tokens, each read once."""
    stacks = [module for module in model.modules() if isinstance(module, Experts)]
    expert_bytes = sum(stack[0].nbytes for stack in stacks[0].parameters())
    unread = len(stacks) * stacks[0].num_experts * expert_bytes + model.embed_tokens.weight.nbytes
    dense_bytes = sum(weight.nbytes for weight in model.parameters()) - unread
    by_request = zip(run.completions, run.positions.T, strict=True)
    ids = torch.cat([done.routing[:, steps] for done, steps in by_request if done.routing is not None], 2)
    experts_read = 1 + (ids.sort().values.diff() != 0).sum(2).double().mean().item()
    cached_bytes = (run.positions + 1).sum(1).double().mean().item() * cache_bytes(model, 1)[0]
    return dense_bytes + len(stacks) * experts_read * expert_bytes + cached_bytes, experts_read


class _Clock(list[float]):
    """A streamer for `generate`, which hands it each step's tokens on the host."""

    def put(self, tokens: Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def _stock_ms(stock: Any, prompts: Tensor) -> float:
    clock, prompts = _Clock(), prompts.to(stock.device)
    stock.generate(
        prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=_WARM_UP + _STOCK_STEPS, do_sample=False,
        prefill_chunk_size=cdiv(_STEP_TOKENS, len(prompts)), streamer=clock,
    )  # fmt: skip
    return 1000 * torch.tensor(clock[_WARM_UP:], dtype=torch.float64).diff().median().item()
