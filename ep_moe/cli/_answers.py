"""Runs the Engine on all ranks, each with its share of the prompts, and collects their answers after every step."""

import signal
from collections import ChainMap
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from ep_moe.cli._job import Job
from ep_moe.engine import Engine, SamplingParams


class News(NamedTuple):
    tokens: int  # made since the last news
    answers: dict[int, dict[str, Any]]  # by the prompt's index


def engine_answers(
    engine: Engine, prompts: list[list[int]], params: list[SamplingParams], job: Job
) -> Generator[News, None, None]:
    """On every rank. Ctrl-C on any of them raises KeyboardInterrupt on all, after the same step."""
    mine = range(job.rank, len(prompts), job.world)
    steps = engine._steps([prompts[index] for index in mine], [params[index] for index in mine])
    with _noting_interrupts() as interrupts, closing(steps):
        for progress in steps:
            answers = {
                mine[request.index]: {
                    "text": done.text,
                    "token_ids": done.token_ids,
                    "finish_reason": done.finish_reason,
                }
                | ({} if done.logprobs is None else {"logprobs": done.logprobs})
                for request, done in progress
                if done is not None
            }
            news = job.gather((News(len(progress), answers), bool(interrupts)))
            yield News(sum(own.tokens for own, _ in news), dict(ChainMap(*(own.answers for own, _ in news))))
            if any(interrupted for _, interrupted in news):
                raise KeyboardInterrupt


@contextmanager
def _noting_interrupts() -> Iterator[list[bool]]:
    interrupts: list[bool] = []

    def note(*unused: object) -> None:
        interrupts.append(True)
        signal.signal(signal.SIGINT, before)  # a second Ctrl-C does not wait

    before = signal.signal(signal.SIGINT, note)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, before)
