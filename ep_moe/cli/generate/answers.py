"""Collects the answers of all ranks after every step, shows the progress, and stops the ranks together."""

import sys
import time
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext

from rich import progress
from rich.console import Console

from ep_moe.cli.errors import CommandError
from ep_moe.cli.generate.lines import Answer, Answers
from ep_moe.cli.generate.output import Output
from ep_moe.cli.job import Job
from ep_moe.cli.terminal import deferred_signals
from ep_moe.engine import Completion
from ep_moe.engine.requests import NOT_FINITE, Progress

_LOG_SECONDS = 10


class Collector:
    """Only rank 0 has the `output`. If that fails, or any rank gets SIGTERM or Ctrl-C, all stop after the same step.

    `indices` are the positions of this rank's prompts among all.
    """

    def __init__(self, indices: Sequence[int], answers: Answers, output: Output | None, job: Job) -> None:
        self._indices, self._answers, self._output, self._job = indices, answers, output, job
        self._samples: dict[int, dict[int, Completion]] = defaultdict(dict)  # they wait for the rest of their n
        self._failure: str | None = None
        self.exit_status = 0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Around the generation, on every rank."""
        with deferred_signals() as self._signals:
            with nullcontext() if self._output is None else closing(ProgressBar(self._output)) as self._bar:
                try:
                    yield
                except FloatingPointError:  # on all ranks
                    self._failure = self._failure or NOT_FINITE
                except CommandError as error:
                    self._failure = str(error)
            with self._job.together():
                if self._output is not None:
                    self._output.end()
                if self._failure:
                    raise CommandError(self._failure)
                if self._output is not None and (errors := self._output.errors) and not self.exit_status:
                    count = f"{len(errors)} of {len(self._output.prompts)} prompts"
                    raise CommandError(f"the output has an error in place of the answer for {count}. {errors[0]}")

    def add(self, step: Progress) -> bool:
        """Every rank calls it after each step. It returns whether to go on, the same on all."""
        gathered = self._job.gather((self._finished(step), len(step), self._signals.received, self._failure))
        answers, tokens, signals, failures = zip(*gathered, strict=True)
        if self._output is not None and self._bar is not None and self._failure is None:
            try:
                with self._bar.step(sum(tokens), writes=any(answers)):
                    self._output.add(dict(ChainMap(*answers)))
            except CommandError as error:
                self._failure = str(error)  # the others hear of it after the next step
        signal = max(signals)
        self.exit_status = signal and 128 + signal
        return not (signal or any(failures))

    def _finished(self, step: Progress) -> dict[int, Answer]:
        answers = {}
        for request, done in step:
            if done is not None:
                samples = self._samples[index := self._indices[request.index]]
                samples[request.sample] = done
                if len(samples) == request.params.n:
                    answers[index] = self._answers.of(index, [samples[at] for at in sorted(self._samples.pop(index))])
        return answers


class ProgressBar:
    """On stderr: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, output: Output) -> None:
        console = Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
        columns = progress.BarColumn(20), progress.TimeRemainingColumn(), "{task.description}"
        self._bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("", total=len(output.prompts), completed=output.finished)
        self._output, self._tokens = output, 0
        self._start = self._logged = time.monotonic()

    @contextmanager
    def step(self, tokens: int, writes: bool) -> Iterator[None]:
        """Around the writing of a step's answers."""
        self._tokens += tokens
        if writes and self._output.is_terminal:
            self._bar.live.stop()  # or it would be drawn over them
        yield
        self._bar.update(self._task, completed=self._output.finished, description=self._status())
        if self._bar.console.is_terminal:
            self._bar.start()
        elif time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            self._bar.console.print(self._status())

    def close(self) -> None:
        self._bar.live.stop()
        self._bar.console.print(self._status())

    def _status(self) -> str:
        output = self._output
        pending = f", {len(output.pending)} more finished" if output.pending else ""
        speed = f"{self._tokens:,} tokens at {self._tokens / (time.monotonic() - self._start):,.1f} a second"
        return f"{output.written} of {len(output.prompts)} answers written{pending}, {speed}"
