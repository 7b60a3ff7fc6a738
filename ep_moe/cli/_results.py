"""Writes answers in the order of their prompts as soon as it can, and shows the progress on stderr."""

import json
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from rich import progress
from rich.console import Console

from ep_moe.cli._answers import News
from ep_moe.cli._errors import failing_as
from ep_moe.cli._prompts import Prompt

_LOG_SECONDS = 10  # between lines of progress, where stderr is no terminal


def open_output(path: Path) -> TextIO:
    with failing_as(f"cannot write '{path}'"):
        if path.is_file() and path.stat().st_size:
            raise FileExistsError("it is not empty: remove it, or name another file")
        return path.open("w", encoding="utf-8")


def write_results(news: Iterable[News], prompts: list[Prompt], out: TextIO, as_json: bool) -> None:
    console = Console(file=sys.stderr, markup=False, highlight=False, soft_wrap=True)
    columns = progress.BarColumn(20), progress.TimeRemainingColumn(), "{task.description}"
    bar = progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, early = bar.add_task("", total=len(prompts)), {}
    written = tokens = 0
    start = logged = time.monotonic()

    def status() -> str:
        speed = tokens / (time.monotonic() - start)
        return f"{written} of {len(prompts)} answers written, {tokens:,} tokens at {speed:,.1f} a second"

    try:
        for count, answers in news:
            tokens += count
            early.update(answers)
            while written in early:
                if out.isatty():
                    bar.live.stop()  # or the bar would be drawn over the answer
                out.write(_entry(prompts[written].record, early.pop(written), as_json))
                out.flush()
                written += 1
            bar.update(task, completed=written + len(early), description=status())
            if console.is_terminal:
                bar.start()
            elif time.monotonic() > logged + _LOG_SECONDS:
                logged = time.monotonic()
                console.print(status())
    finally:
        bar.live.stop()
        console.print(status())


def _entry(record: dict[str, Any], answer: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(record | answer) + "\n"
    return f"> {record.get('prompt') or record['messages'][-1]['content']}\n{answer['text']}\n\n"
