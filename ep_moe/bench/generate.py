"""Whole generation jobs with random weights: the Engine, the floor, and transformers' continuous batching."""

import logging
import math
import random
import time
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import median
from typing import Any, NamedTuple

import transformers
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.bench import measure
from ep_moe.bench.models import checked_logprobs, stock_model
from ep_moe.engine import Completion, Engine, SamplingParams
from ep_moe.engine.cache_sizes import cache_bytes, divide_cache
from ep_moe.engine.scheduler import Limits
from ep_moe.models.decoder import Decoder
from ep_moe.models.loading.vocabulary import Vocabulary

_STEP_TOKENS, _BLOCK_SIZE = 8192, 64
_RECURRENT_BATCH = 64  # beside Qwen3.5's weights, an 80 GB card has no room for the states of 256 requests
_LEAST_STEPS = 8  # of decoding, for an estimate of transformers' rate
_FILTERS: dict[str, Any] = {"top_k": 20, "top_p": 0.95}


@dataclass(frozen=True)
class Job:
    requests: int
    prompt_tokens: tuple[int, int]  # the least and the most
    new_tokens: tuple[int, int]
    batch: int = 1  # the most requests at once
    cache_tokens: int | None = None  # by default, enough for a batch
    repeats: int = 1  # the median counts


JOBS = {
    "mixed": Job(512, (100, 512), (100, 400), batch=256, cache_tokens=147_200),
    "first-token": Job(1, (512, 512), (1, 1), repeats=9),
    "single": Job(1, (128, 128), (256, 256), repeats=3),
    "1024-1024": Job(512, (1024, 1024), (1024, 1024), batch=512),
}


@dataclass(frozen=True)
class JobResult:
    requests: int
    batch: int
    seconds: float
    new_tokens_per_second: float
    floor_seconds: float
    logprob_error: float
    transformers_new_tokens_per_second: float | None
    transformers_note: str | None  # why its figure is missing, or is not of the whole job


class Rates(NamedTuple):
    bytes_per_us: float
    flops_per_us: float


class _Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


class _Run(NamedTuple):
    seconds: float
    steps: list[list[tuple[int, int]]]  # for each token of a step: the tokens that ran for it, and its context
    last: Completion


class _Arrival(NamedTuple):
    """How far transformers had come when it streamed a token."""

    seconds: float
    tokens: int
    started: int  # requests
    finished: int


def run_job(model: Decoder, job: Job, rates: Rates, stock_seconds: float) -> JobResult:
    job = replace(job, batch=min(job.batch, job.requests, _RECURRENT_BATCH if model.is_recurrent else job.batch))
    draw, words = random.Random(0), range(model.config.vocab_size)
    requests = [
        _Request(draw.choices(words, k=draw.randint(*job.prompt_tokens)), draw.randint(*job.new_tokens))
        for _ in range(job.requests)
    ]
    engine = _engine(model, job)
    _run(engine, [request._replace(new_tokens=min(request.new_tokens, 2)) for request in requests[:2]])
    runs = [_run(engine, requests, records=left == 0) for left in reversed(range(job.repeats))]
    if any(run.last.logprobs != runs[-1].last.logprobs for run in runs):
        raise measure.WrongResultError("the repeats of a seeded job differ")
    seconds, floor = median(run.seconds for run in runs), _floor_seconds(model, runs[0], engine.expert_load(), rates)
    del engine
    measure.free_gib()
    stock = stock_model(model)
    error = checked_logprobs(stock, runs[-1].last)
    measure.free_gib()  # transformers sizes its cache by what is free
    rate = sum(request.new_tokens for request in requests) / seconds
    return JobResult(job.requests, job.batch, seconds, rate, floor, error, *_stock_rate(stock, requests, stock_seconds))


def _engine(model: Decoder, job: Job) -> Engine:
    longest = job.prompt_tokens[1] + job.new_tokens[1]
    limits = Limits(job.batch, min(_STEP_TOKENS, job.batch * longest), longest, _BLOCK_SIZE, 0)
    tokens = job.batch * (cdiv(longest, _BLOCK_SIZE) + 1) * _BLOCK_SIZE
    blocks, window_pool = divide_cache(model, limits, None, min(job.cache_tokens or tokens, tokens), longest)
    limits = replace(limits, num_blocks=blocks, window_pool=window_pool)
    # A repeat must not find its prompt in the cache.
    return Engine(model, Vocabulary(model.config.vocab_size), limits, None, reuse_prefixes=False, cuda_graphs=True)


def _run(engine: Engine, requests: list[_Request], records: bool = True) -> _Run:
    """The last request keeps what the check needs. Copying its routing to the host is no part of a user's job."""
    start, steps, done = time.perf_counter(), [], {}
    contexts: dict[int, tuple[int, int]] = {}
    for number, (prompt, new_tokens) in enumerate(requests, 1):
        is_last = number == len(requests)
        routing = is_last and records
        params = SamplingParams(max_tokens=new_tokens, seed=number, logprobs=is_last, routing=routing, **_FILTERS)
        contexts[engine.add_request(prompt, params)] = len(prompt), len(prompt)
    while engine.has_work():
        steps.append(step := list[tuple[int, int]]())
        for token in engine.step():
            step.append(contexts[token.index])
            contexts[token.index] = 1, step[-1][1] + 1
            if token.completion is not None:
                done[token.index] = token.completion
    seconds = time.perf_counter() - start
    if [len(done[index].token_ids) for index in contexts] != [request.new_tokens for request in requests]:
        raise measure.WrongResultError("some requests did not get all their tokens")
    return _Run(seconds, list(filter(None, steps)), done[max(done)])


def _floor_seconds(model: Decoder, run: _Run, load: Tensor, rates: Rates) -> float:
    """Each step takes the longer of reading what it needs once, and of its matrices' arithmetic.

    A prompt counts in the step of its first token, and each token chooses experts with the odds that `load` shows.
    """
    config, stack = model.config, model.routed_experts[0]
    expert_bytes = sum(tensor.nbytes for tensor in stack.state_dict().values()) / stack.num_experts
    dense = [weight for name, weight in model.named_parameters() if not (".experts." in name or "embed" in name)]
    head = config.vocab_size * config.hidden_size
    active = sum(map(Tensor.numel, dense)) - head
    active += model.routed_layers * config.num_experts_per_tok * 3 * stack.hidden_size * stack.intermediate_size
    token_bytes, state_bytes = cache_bytes(model, 1)
    window_bytes = cache_bytes(model, 1, window_blocks=2)[0] - token_bytes
    unchosen = 1 - config.num_experts_per_tok * load / load.sum(1, keepdim=True).double()
    dense_bytes, total = sum(weight.nbytes for weight in dense), 0.0
    for step in run.steps:
        tokens = sum(new for new, _ in step)
        read = dense_bytes + expert_bytes * (1 - unchosen**tokens).sum().item() + 2 * state_bytes * len(step)
        read += sum(context * token_bytes - max(context - model.window, 0) * window_bytes for _, context in step)
        total += max(read / rates.bytes_per_us, 2 * (tokens * active + len(step) * head) / rates.flops_per_us)
    return total / 1e6


def _stock_rate(stock: Any, requests: list[_Request], seconds: float) -> tuple[float | None, str | None]:
    """With transformers' defaults, for at most so many `seconds`."""
    if not seconds:
        return None, "not run"
    settings = transformers.GenerationConfig(do_sample=True, eos_token_id=-1, **_FILTERS)
    try:
        with stock.continuous_batching_context_manager(settings) as manager:
            _stream(manager, [_Request(requests[0].prompt[::-1], 2)], math.inf)  # no prefix that it could reuse
            arrivals = _stream(manager, requests, seconds)
    except Exception as error:
        return None, f"failed: {error!r:.200}"
    return _whole_job_rate(arrivals, sum(request.new_tokens for request in requests))


def _whole_job_rate(arrivals: list[_Arrival], total: int) -> tuple[float | None, str | None]:
    """A job starts with prompts, which give few tokens. So what is left of it is taken to run at the rate after them.

    That leaves out that contexts grow, and that the batch shrinks at the end.
    """
    if arrivals and arrivals[-1].tokens == total:
        return total / arrivals[-1].seconds, None
    batch = max((arrival for arrival in arrivals if not arrival.finished), key=attrgetter("started"), default=None)
    last = arrivals[-1] if arrivals else None
    if batch is None or last is None or last.tokens - batch.tokens < _LEAST_STEPS * batch.started:
        return None, "stopped before it had decoded enough for an estimate"
    rate = (last.tokens - batch.tokens) / (last.seconds - batch.seconds)
    return total / (last.seconds + (total - last.tokens) / rate), f"estimated from its first {last.seconds:.0f} s"


def _stream(manager: Any, requests: list[_Request], seconds: float) -> list[_Arrival]:
    start, arrivals, now = time.perf_counter(), [], _Arrival(0.0, 0, 0, 0)
    counts = {manager.add_request(prompt, max_new_tokens=count, streaming=True): 0 for prompt, count in requests}
    while counts and time.perf_counter() - start < seconds:
        output = manager.get_result(timeout=0.1)
        if (output and output.error) or not manager.is_running():
            raise RuntimeError((output and output.error) or "its thread has ended")
        if output and output.request_id in counts:
            before, count = counts.pop(output.request_id), len(output.generated_tokens)
            if not output.is_finished():
                counts[output.request_id] = count
            tokens, started = now.tokens + count - before, now.started + (before == 0 < count)
            arrivals.append(now := _Arrival(time.perf_counter() - start, tokens, started, len(requests) - len(counts)))
    if counts:
        logging.getLogger("ContinuousBatchingLogger").setLevel(logging.ERROR)  # it warns of each request that it drops
        manager.stop(hard_stop=True)
    return arrivals
