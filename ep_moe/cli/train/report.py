"""Shows a training run: a progress bar, a JSONL file, TensorBoard's logs and a picture of the experts' load."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console
from torch import Tensor

from ep_moe._utils.files import atomic_write
from ep_moe.trainer.folder import METRICS, PICTURE, TENSORBOARD


@dataclass
class Report:
    folder: Path
    bar: progress.Progress
    board: "_Board | None"
    evaluated: bool  # whether the step that the run starts after has its held-out loss

    def step(self, step: int, figures: dict[str, float]) -> None:
        speed = f"{figures['tokens_per_second']:,.0f} tokens/s"
        status = f"loss {figures['loss']:.4f}, {speed}, imbalance {figures['imbalance']:.2f}"
        status += f", dropped {figures['dropped']:.1%}" if "dropped" in figures else ""
        self.bar.update(self.bar.task_ids[0], completed=step, description=status)
        if self.bar.disable:  # a log file gets a line for each step
            self.bar.console.print(f"step {step}: {status}")
        self._record(step, figures)

    def evaluation(self, step: int, loss: float) -> None:
        self.bar.console.print(f"step {step}: held-out loss {loss:.4f}")
        self._record(step, {"eval_loss": loss})

    def load(self, steps: range, load: Tensor) -> None:
        if not find_spec("matplotlib"):
            return
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(9, 5), layout="constrained")
        axes = figure.subplots()
        share = (load / load.double().mean(1, keepdim=True)).clamp(min=1 / 8)
        image = axes.imshow(
            share.numpy(), cmap="RdBu_r", norm=LogNorm(1 / 8, 8), aspect="auto", interpolation="nearest"
        )
        axes.set(xlabel="expert", ylabel="MoE layer", title=f"Expert load, steps {steps[0]} to {steps[-1]}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        scale = figure.colorbar(image, label="tokens over the layer's mean", extend="both")
        scale.set_ticks([2.0**power for power in range(-3, 4)], labels=["1/8", "1/4", "1/2", "1", "2", "4", "8"])
        scale.minorticks_off()
        with atomic_write(self.folder / PICTURE) as temporary:
            figure.savefig(temporary, format="png")

    def _record(self, step: int, figures: dict[str, float]) -> None:
        with (self.folder / METRICS).open("a", encoding="utf-8") as metrics:
            metrics.write(json.dumps({"step": step, **figures}) + "\n")
        if self.board is not None:
            values = [{"tag": name, "simple_value": value} for name, value in figures.items()]
            self.board.write(step=step, summary={"value": values})


class _Board:
    """A file of TensorBoard's events. Its own writer has a thread, which a full disk ends with a traceback."""

    def __init__(self, folder: Path, done: int) -> None:
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.write(file_version="brain.Event:2")
        self.write(step=done and done + 1, session_log={"status": "START"})  # hides what was logged from there on

    def write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `tee` that reads the output, and the run has yet to save."""
        with suppress(SystemExit):
            super().on_broken_pipe()


@contextmanager
def open_report(folder: Path, done: int, steps: int) -> Iterator[Report]:
    """What an interrupted run logged after step `done` is dropped, as those steps are taken again."""
    console = _Console(markup=False, highlight=False, soft_wrap=True)
    if missing := [name for name in ("tensorboard", "matplotlib") if not find_spec(name)]:
        console.print(f"going on without {' and '.join(missing)}: install ep-moe with its `logs` extra")
    path = folder / METRICS
    lines = path.read_bytes().split(b"\n")[:-1] if done and path.exists() else []
    kept = [line for line in lines if _step_of(line) <= done]
    with atomic_write(path) as temporary:
        temporary.write_bytes(b"".join(line + b"\n" for line in kept))
    evaluated = any(b'"eval_loss"' in line and _step_of(line) == done for line in kept)
    columns = (
        progress.MofNCompleteColumn(),
        progress.BarColumn(20),
        progress.TimeRemainingColumn(),
        "{task.description}",
    )
    board = None if "tensorboard" in missing else _Board(folder / TENSORBOARD, done)
    bar = progress.Progress(*columns, console=console, disable=not console.is_terminal, speed_estimate_period=600)
    bar.add_task("", total=steps, completed=done)
    with bar:
        yield Report(folder, bar, board, evaluated)


def _step_of(line: bytes) -> int:
    """A damaged line counts as an early one, and so stays."""
    found = re.match(rb'{"step": (\d+),', line)
    return int(found[1]) if found else -1
