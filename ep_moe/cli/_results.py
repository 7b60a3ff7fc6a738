"""Writes answers in the order of their prompts as soon as it can, and shows the progress on stderr."""

import json
import sys
import time
from collections.abc import Generator
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any, TextIO

from rich import progress
from rich.console import Console

from ep_moe.cli._answers import News
from ep_moe.cli._errors import CommandError, failing_as
from ep_moe.cli._job import Job
from ep_moe.cli._prompts import Prompt

_LOG_SECONDS = 10  # between lines of progress, where stderr is no terminal


def open_output(path: Path) -> TextIO:
    with failing_as(f"cannot write '{path}'"):
        if path.is_file() and path.stat().st_size:
            raise FileExistsError("it is not empty: remove it, or name another file")
        return path.open("w", encoding="utf-8")


def write_results(
    news: Generator[News, None, None], prompts: list[Prompt], out: TextIO, as_json: bool, job: Job
) -> None:
    """Every rank reads the news, and rank 0 writes. If that fails, all stop after the same step."""
    failure = None
    try:
        with closing(news), closing(_Writer(prompts, out, as_json)) if job.rank == 0 else nullcontext() as writer:
            for item in news:
                if failure := job.gather(writer and writer.add(item))[0]:
                    break
    except FloatingPointError:  # on all ranks
        failure = "the model's logits are not finite: bad weights, or a float16 overflow"
    with job.together():
        if failure:
            raise CommandError(failure)


class _Writer:
    def __init__(self, prompts: list[Prompt], out: TextIO, as_json: bool) -> None:
        self._prompts, self._out, self._as_json = prompts, out, as_json
        console = Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
        columns = progress.BarColumn(20), progress.TimeRemainingColumn(), "{task.description}"
        self._bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("", total=len(prompts))
        self._early: dict[int, dict[str, Any]] = {}  # answers that wait for an earlier one
        self._written = self._tokens = 0
        self._start = self._logged = time.monotonic()

    def add(self, news: News) -> str | None:
        """Return what went wrong, if anything."""
        self._tokens += news.tokens
        self._early |= news.answers
        while self._written in self._early:
            if self._out.isatty():
                self._bar.live.stop()  # or it would be drawn over the answer
            try:
                self._out.write(
                    _entry(self._prompts[self._written].record, self._early.pop(self._written), self._as_json)
                )
                self._out.flush()
            except OSError as error:
                with suppress(OSError):  # it tries the same bytes again
                    self._out.close()
                return f"cannot write the answer to {self._prompts[self._written].place}: {error}"
            self._written += 1
        self._bar.update(self._task, completed=self._written + len(self._early), description=self._status())
        if self._bar.console.is_terminal:
            self._bar.start()
        elif time.monotonic() > self._logged + _LOG_SECONDS:
            self._logged = time.monotonic()
            self._bar.console.print(self._status())
        return None

    def close(self) -> None:
        self._bar.live.stop()
        self._bar.console.print(self._status())

    def _status(self) -> str:
        speed = f"{self._tokens:,} tokens at {self._tokens / (time.monotonic() - self._start):,.1f} a second"
        return f"{self._written} of {len(self._prompts)} answers written, {speed}"


def _entry(record: dict[str, Any], answer: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(record | answer) + "\n"
    return f"> {record.get('prompt') or record['messages'][-1]['content']}\n{answer['text']}\n\n"
