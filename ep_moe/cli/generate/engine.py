"""Collects the answers of all ranks after every step, and stops them together."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext

from ep_moe.cli.errors import CommandError
from ep_moe.cli.generate.output import Answer, Output
from ep_moe.cli.generate.progress import ProgressBar
from ep_moe.cli.job import Job
from ep_moe.cli.terminal import deferred_signals
from ep_moe.engine import Completion, Engine, SamplingParams
from ep_moe.engine.requests import Progress

# Every rank calls it after each step. It returns whether to go on, the same on all.
AfterStep = Callable[[Progress], bool]


def run_engine(engine: Engine, prompts: list[list[int]], params: list[SamplingParams], after_step: AfterStep) -> None:
    with closing(engine._steps(prompts, params)) as steps:
        for progress in steps:
            if not after_step(progress):
                break


def write_answers(run: Callable[[AfterStep], None], indices: Sequence[int], output: Output | None, job: Job) -> int:
    """Call `run` on every rank, and return the exit status. `indices` are the places of this rank's prompts among all.

    Only rank 0 has the `output`. If that fails, or any rank gets SIGTERM or Ctrl-C, all stop after the same step.
    """
    failure, signal = None, 0

    def after_step(progress: Progress) -> bool:
        nonlocal failure, signal
        own = {indices[request.index]: _answer(done) for request, done in progress if done is not None}
        answers, tokens, received, failures = zip(
            *job.gather((own, len(progress), signals.received, failure)), strict=True
        )
        if output is not None and bar is not None and failure is None:
            try:
                with bar.step(sum(tokens), writes=any(answers)):
                    output.add(dict(ChainMap(*answers)))
            except CommandError as error:
                failure = str(error)  # the others hear of it after the next step
        signal = max(received)
        return not (signal or any(failures))

    with deferred_signals() as signals:
        with nullcontext() if output is None else closing(ProgressBar(output)) as bar:
            try:
                run(after_step)
            except FloatingPointError:  # on all ranks
                failure = failure or "the model's logits are not finite: bad weights, or a float16 overflow"
            except CommandError as error:
                failure = str(error)
        with job.together():
            if output is not None:
                output.end()
            if failure:
                raise CommandError(failure)
    return signal and 128 + signal


def _answer(done: Completion) -> Answer:
    answer = {"text": done.text, "token_ids": done.token_ids, "finish_reason": done.finish_reason}
    return answer if done.logprobs is None else answer | {"logprobs": done.logprobs}
