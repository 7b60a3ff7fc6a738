"""The loop of one call. All ranks take each step together, and one with nothing to do still serves its experts."""

import math
from collections.abc import Iterator
from enum import IntEnum

import torch
import torch.distributed as dist

from ep_moe.engine.requests import Completion, Request
from ep_moe.engine.runner import Runner, Samples
from ep_moe.engine.scheduler import Scheduler
from ep_moe.models.vocabulary import Vocabulary
from ep_moe.parallel.agreement import Group

# The requests that have gained a token, each with its completion if that was the last.
Progress = list[tuple[Request, Completion | None]]


class _State(IntEnum):
    """The highest among the ranks decides."""

    DONE = 0
    WAITING = 1  # for the tokens of the last step
    RUNNING = 2
    FAILED = 3


class Lockstep:
    def __init__(self, runner: Runner, vocabulary: Vocabulary, group: Group, device: torch.device) -> None:
        self._runner, self._vocabulary, self._group, self._device = runner, vocabulary, group, device

    def run(self, scheduler: Scheduler) -> Iterator[Progress]:
        """Yield after each step, equally often on all ranks. A step is launched before the last one is read."""
        pending: Samples | None = None
        failed: Request | None = None
        while True:
            chunks = scheduler.next_step()
            own = _State.RUNNING if chunks else _State.DONE if scheduler.is_done else _State.WAITING
            state = self._agree(own if failed is None else _State.FAILED)
            if state is _State.FAILED:
                culprit = "a prompt of another rank" if failed is None else f"prompts[{failed.index}]"
                raise FloatingPointError(f"the logits of {culprit} are not finite: bad weights, or a float16 overflow")
            if state is _State.DONE:
                return
            launched = self._runner.launch(chunks) if state is _State.RUNNING else None
            progress: Progress = []
            for request, token, logprob in pending.wait() if pending else ():
                if request.finish_reason is not None:  # it had stopped when this step was already planned
                    continue
                if math.isnan(logprob):
                    failed = request
                    continue
                scheduler.accept(request, token, logprob)
                progress.append((request, self._complete(request) if request.finish_reason else None))
                if request.finish_reason:
                    scheduler.retire(request)
            pending = launched
            yield progress

    def _agree(self, own: _State) -> _State:
        if self._group is None:
            return own
        state = torch.tensor([own.value], device=self._device)
        dist.all_reduce(state, dist.ReduceOp.MAX, self._group)
        return _State(int(state))

    def _complete(self, request: Request) -> Completion:
        prompt, new = request.tokens[: request.prompt_length], request.tokens[request.prompt_length :]
        shown = new[:-1] if request.finish_reason == "stop" else new
        return Completion(
            token_ids=new,
            text=self._vocabulary.decode(shown, self._vocabulary.context_of(prompt)),
            logprobs=request.logprobs if request.params.logprobs else None,
            finish_reason=request.finish_reason or "length",
            prompt_token_ids=prompt,
            routing=self._runner.routing_of(request) if request.params.routing else None,
        )
