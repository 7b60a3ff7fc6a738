"""The Engine. A call turns its prompts into requests, and takes steps until the requests of all ranks have ended.

`Engine._step` is the place to start reading: schedule, agree with the other ranks, launch, and read the last step.
"""

import math
from collections.abc import Generator, Mapping
from contextlib import closing
from enum import IntEnum
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep_moe._utils.torch_compat import timeout_of
from ep_moe.engine import build
from ep_moe.engine.rebalance import PlacementsOrPath, Rebalancer
from ep_moe.engine.requests import Completion, Params, Progress, Prompts, Request, Token, requests_of
from ep_moe.engine.runner import Runner, Samples
from ep_moe.engine.scheduler import Limits, Scheduler
from ep_moe.engine.weight_sync import NewWeights
from ep_moe.models.decoder import Decoder
from ep_moe.models.loading.loader import checksum
from ep_moe.models.loading.vocabulary import Detokenizer, Vocabulary
from ep_moe.parallel import Placements
from ep_moe.parallel.collectives import Group, check_same, fail_together
from ep_moe.parallel.host_exchange import open_host_exchange


class _State(IntEnum):
    """What a rank would do in a step. The highest among the ranks decides."""

    DONE = 0
    WAITING = 1  # for the tokens of the last step
    RUNNING = 2
    FAILED = 3


class Engine:
    """Batch generation, made by `from_pretrained`. Every rank of the group makes every call, with its own prompts."""

    def __init__(
        self,
        model: Decoder,
        vocabulary: Vocabulary,
        limits: Limits,
        group: Group,
        *,
        reuse_prefixes: bool,
        cuda_graphs: bool,
        rebalance_every: int | None = None,
    ) -> None:
        self._model, self._vocabulary, self._limits, self._group = model, vocabulary, limits, group
        self._scheduler = Scheduler(limits, reuse_prefixes=reuse_prefixes, is_recurrent=model.is_recurrent)
        # gloo moves a GPU's tensors through the host, which a CUDA graph cannot capture.
        can_capture = group is None or dist.get_backend(group) != "gloo"
        self._runner = Runner(model, limits, cuda_graphs=cuda_graphs and can_capture)
        self._rebalancer = Rebalancer(model, group, self._runner.load, rebalance_every)
        self._ranks: _Ranks | None = None  # opened by the first call
        self._in_flight: Samples | None = None  # of the last step that was launched
        self._failed: Request | None = None  # its logits were not finite, which the next step tells the other ranks
        self._refusal: str | None = None  # why no call can start now
        self._mixed_weights = False

    from_pretrained = classmethod(build.from_pretrained)

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None."""
        return self._vocabulary.tokenizer

    @property
    def max_seq_len(self) -> int:
        """The most tokens in a prompt and its completion together."""
        return self._limits.max_seq_len

    @property
    def cache_tokens(self) -> int:
        return self._limits.num_blocks * self._limits.block_size

    @property
    def placements(self) -> Placements:
        """Where the experts are now."""
        return self._rebalancer.placements

    def expert_load(self) -> Tensor:
        """[routed layers, E] on the host: all ranks' tokens that chose each expert since the last rebalancing."""
        self._check_idle()
        return self._rebalancer.load()

    def rebalance(self, placements: PlacementsOrPath | None = None) -> Placements:
        """EPLB: move the experts to `placements`, by default a plan for `expert_load()`, and return where they are.

        Each rank keeps its number of slots, its KV cache and its CUDA graphs.
        """
        self._check_idle()
        new = self._rebalancer.plan() if placements is None else self._rebalancer.checked(placements)
        self._refusal = "an earlier rebalance failed while experts were moving"
        self._rebalancer.move_to(new)
        self._refusal = None
        return self.placements

    def generate(self, prompts: Prompts, params: Params = None) -> list[Completion]:
        """Continue each text or list of token ids. `params` is one for all, or a list with one for each."""
        with closing(self._steps(prompts, params)) as steps:
            done = {request.index: last for progress in steps for request, last in progress if last is not None}
        return [done[index] for index in range(len(done))]

    def stream(self, prompts: Prompts, params: Params = None) -> Generator[Token, None, None]:
        """`generate`, a token at a time, with the requests interleaved. Closing the stream drops what is left."""
        return _primed(_tokens(self._steps(prompts, params), self._vocabulary))

    def update_weights(self, model: nn.Module | Mapping[str, Tensor]) -> None:
        """Take the weights of a transformers model, split for training or not, with any adapters merged in."""
        self._check_idle()
        weights = NewWeights(self._model, model, self._group)
        self._scheduler.reset()  # the prefix cache came from the old weights
        self._mixed_weights = True
        weights.copy()
        check_same("the checksum of the new weights", checksum(self._model), self._group)
        self._mixed_weights = False

    def _steps(self, prompts: Prompts, params: Params) -> Generator[Progress, None, None]:
        """An item for each step, on all ranks at once, so the caller may run collectives in between."""
        self._check_idle()
        with fail_together(self._group):
            if self._mixed_weights:
                raise RuntimeError("the last update_weights failed after it had changed some weights: repeat it")
            requests = requests_of(prompts, params, self._vocabulary, self.max_seq_len)
        self._ranks = self._ranks or _Ranks(self._group, self._model.device)
        return _primed(self._run(requests, self._ranks))

    def _run(self, requests: list[Request], ranks: "_Ranks") -> Generator[Progress, None, None]:
        self._refusal = "a stream is still open: read it to its end, or close it"
        try:
            self._scheduler.add(requests)
            try:
                yield []
                while (progress := self._step(ranks)) is not None:
                    yield progress
            except GeneratorExit:  # the caller has left, but the other ranks still need this one's experts
                self._scheduler.abort()
                self._in_flight = self._failed = None
                while self._step(ranks) is not None:
                    pass
        except BaseException as error:
            self._scheduler.reset()  # the prefix cache may list blocks whose tokens never ran
            in_step = self._group is None or isinstance(error, FloatingPointError)
            self._refusal = None if in_step else f"an earlier call left the ranks out of step: {error!r}"
            raise
        finally:
            self._in_flight = self._failed = None
            self._runner.end_call()
        self._refusal = None

    def _step(self, ranks: "_Ranks") -> Progress | None:
        """Launch a step, then read the one before it, so that the GPU never waits for the host. None once all are done.

        All ranks take each step together. One without requests still runs its experts for the others.
        """
        chunks = self._scheduler.schedule()
        own = _State.RUNNING if chunks else _State.DONE if self._scheduler.is_done else _State.WAITING
        own = own if self._failed is None else _State.FAILED
        has_prefills = any(chunk.end - chunk.start > 1 for chunk in chunks)
        state, largest_batch, any_prefills = ranks.max([own, len(chunks), has_prefills])
        if state == _State.FAILED:
            culprit = "a prompt of another rank" if self._failed is None else f"prompts[{self._failed.index}]"
            raise FloatingPointError(f"the logits of {culprit} are not finite: bad weights, or a float16 overflow")
        if state == _State.DONE:
            return None
        previous, self._in_flight = self._in_flight, None
        if state == _State.RUNNING:
            self._rebalancer.before_step()
            self._in_flight = self._runner.launch(chunks, 0 if any_prefills else largest_batch)
        return [] if previous is None else self._accept(previous)

    def _accept(self, samples: Samples) -> Progress:
        """Give each request its new token, and release those that end with it."""
        progress: Progress = []
        for request, token, logprob in samples.wait():
            if request.finish_reason is not None:  # it stopped after this step was scheduled
                continue
            if math.isnan(logprob):
                self._runner.check()  # a failed dispatch gives NaN too, and has a better error
                self._failed = request
                continue
            request.add(token, logprob)
            request.num_in_flight -= 1
            completion = None
            if request.finish_reason is not None:
                routing = self._runner.routing_of(request) if request.params.routing else None
                completion = request.completion(self._vocabulary, routing)
                self._scheduler.release(request)
            progress.append((request, completion))
        return progress

    def _check_idle(self) -> None:
        """It raises on this rank alone: while a stream is open, the other ranks are in another collective."""
        if self._refusal is not None:
            raise RuntimeError(self._refusal)


class _Ranks:
    """The ranks that step together. On one host they compare through shared memory, so that none waits for its GPU."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        if group is not None:
            self._hosts, self._timeout = open_host_exchange(group), timeout_of(group, device)

    def max(self, values: list[int]) -> list[int]:
        """Each value's maximum over the ranks."""
        if self._group is None:
            return values
        if self._hosts is not None:
            return [max(column) for column in zip(*self._hosts.all_gather(values, self._timeout), strict=True)]
        tensor = torch.tensor(values, device=self._device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()


def _tokens(steps: Generator[Progress, None, None], vocabulary: Vocabulary) -> Generator[Token | None, None, None]:
    """Each new token, with the text that it adds. None comes first, for `_primed`."""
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


def _primed(generator: Generator[Any, None, None]) -> Any:
    """Run it to its first, empty item, before any step: only a generator that has started cleans up when closed."""
    next(generator)
    return generator
