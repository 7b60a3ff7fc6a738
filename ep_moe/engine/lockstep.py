"""The loop of one call. All ranks take each step together, and one with nothing to do still serves its experts."""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum

import torch
import torch.distributed as dist

from ep_moe._utils.torch_compat import timeout_of
from ep_moe.engine.requests import Completion, Request
from ep_moe.engine.runner import Runner, Samples
from ep_moe.engine.scheduler import Scheduler
from ep_moe.models.loading.vocabulary import Vocabulary
from ep_moe.parallel.collectives import Group
from ep_moe.parallel.host_exchange import open_host_exchange

# The requests that have gained a token, each with its completion if that was the last.
Progress = list[tuple[Request, Completion | None]]
Highest = Callable[[Sequence[int]], list[int]]  # each value's maximum over the ranks


class _State(IntEnum):
    """The highest among the ranks decides."""

    DONE = 0
    WAITING = 1  # for the tokens of the last step
    RUNNING = 2
    FAILED = 3


def highest_of(group: Group, device: torch.device) -> Highest:
    """On one host the ranks compare through its memory, so that none waits for its GPU."""
    if group is None:
        return list
    hosts, timeout = open_host_exchange(group), timeout_of(group, device)

    def highest(values: Sequence[int]) -> list[int]:
        if hosts is not None:
            return [max(column) for column in zip(*hosts.all_gather(values, timeout), strict=True)]
        tensor = torch.tensor(values, device=device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return tensor.tolist()

    return highest


class Lockstep:
    def __init__(
        self, runner: Runner, vocabulary: Vocabulary, highest: Highest, before_step: Callable[[], None]
    ) -> None:
        self._runner, self._vocabulary, self._highest, self._before_step = runner, vocabulary, highest, before_step

    def run(self, scheduler: Scheduler) -> Iterator[Progress]:
        """Yield after each step, equally often on all ranks. A step is launched before the last one is read."""
        pending: Samples | None = None
        failed: Request | None = None
        while True:
            chunks = scheduler.next_step()
            own = _State.RUNNING if chunks else _State.DONE if scheduler.is_done else _State.WAITING
            own_prefills = any(chunk.end - chunk.start > 1 for chunk in chunks)
            agreed, requests, prefills = self._highest(
                [own if failed is None else _State.FAILED, len(chunks), own_prefills]
            )
            state = _State(agreed)
            if state is _State.FAILED:
                culprit = "a prompt of another rank" if failed is None else f"prompts[{failed.index}]"
                raise FloatingPointError(f"the logits of {culprit} are not finite: bad weights, or a float16 overflow")
            if state is _State.DONE:
                return
            launched = None
            if state is _State.RUNNING:
                self._before_step()
                launched = self._runner.launch(chunks, 0 if prefills else requests)
            progress: Progress = []
            for request, token, logprob in pending.wait() if pending else ():
                if request.finish_reason is not None:  # it had stopped when this step was already planned
                    continue
                if math.isnan(logprob):
                    self._runner.check()
                    failed = request
                    continue
                scheduler.accept(request, token, logprob)
                progress.append((request, self._complete(request) if request.finish_reason else None))
                if request.finish_reason:
                    scheduler.retire(request)
            pending = launched
            yield progress

    def _complete(self, request: Request) -> Completion:
        return request.completion(
            self._vocabulary, self._runner.routing_of(request) if request.params.routing else None
        )
