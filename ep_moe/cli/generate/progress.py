"""Shows on stderr how far `generate` is: a bar on a terminal, and elsewhere a line now and then."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from ep_moe.cli.generate.output import Output

_LOG_SECONDS = 10


class ProgressBar:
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
        early = f", {len(output.early)} more finished" if output.early else ""
        speed = f"{self._tokens:,} tokens at {self._tokens / (time.monotonic() - self._start):,.1f} a second"
        return f"{output.written} of {len(output.prompts)} answers written{early}, {speed}"
