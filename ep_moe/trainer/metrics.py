"""Logs a training run: a progress bar, a JSONL file, TensorBoard, Weights & Biases and a plot of the expert load."""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from torch import Tensor

from ep_moe._utils.files import atomic_write
from ep_moe.trainer.folder import LOAD_PLOT, METRICS, TENSORBOARD


class MetricsLogger:
    """For the first rank. A failed write sets `failure` and does not raise, so that the ranks can save and stop."""

    def __init__(self, folder: Path, done: int, steps: int, wandb: Any = None) -> None:
        """What an interrupted run logged after step `done` is dropped, as those steps are taken again."""
        self._folder, self._wandb, self.failure = folder, wandb, ""
        console = _Console(markup=False, highlight=False, soft_wrap=True)
        if missing := [name for name in ("tensorboard", "matplotlib") if not find_spec(name)]:
            console.print(f"going on without {' and '.join(missing)}: install ep-moe with its `logs` extra")
        path = folder / METRICS
        lines = path.read_bytes().split(b"\n")[:-1] if done and path.exists() else []
        kept = [line for line in lines if _step_of(line) <= done]
        with atomic_write(path) as temporary:
            temporary.write_bytes(b"".join(line + b"\n" for line in kept))
        self.has_first_evaluation = any(b'"eval_loss"' in line and _step_of(line) == done for line in kept)
        self._events = None if "tensorboard" in missing else _EventFile(folder / TENSORBOARD, done)
        columns = MofNCompleteColumn(), BarColumn(20), TimeRemainingColumn(), "{task.description}"
        self._bar = Progress(*columns, console=console, disable=not console.is_terminal, speed_estimate_period=600)
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
        speed += f", MFU {metrics['mfu']:.0%}" if "mfu" in metrics else ""
        status = f"loss {metrics['loss']:.4f}, {speed}, imbalance {metrics['imbalance']:.2f}"
        status += f", dropped {metrics['dropped']:.1%}" if "dropped" in metrics else ""
        with self._recording_failure():
            self._bar.update(self._task, completed=step, description=status)
            if self._bar.disable:  # a log file gets a line for each step
                self._bar.console.print(f"step {step}: {status}")
            self._write(step, metrics)

    def log_evaluation(self, step: int, loss: float) -> None:
        with self._recording_failure():
            self._bar.console.print(f"step {step}: held-out loss {loss:.4f}")
            self._write(step, {"eval_loss": loss})

    def plot_load(self, steps: range, load: Tensor) -> None:
        if not find_spec("matplotlib"):
            return
        from matplotlib.colors import LogNorm
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator

        figure = Figure(figsize=(9, 5), layout="constrained")
        axes = figure.subplots()
        ratio = (load / load.double().mean(1, keepdim=True)).clamp(min=1 / 8).numpy()
        image = axes.imshow(ratio, cmap="RdBu_r", norm=LogNorm(1 / 8, 8), aspect="auto", interpolation="nearest")
        axes.set(xlabel="expert", ylabel="MoE layer", title=f"Expert load, steps {steps[0]} to {steps[-1]}")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        scale = figure.colorbar(image, label="tokens over the layer's mean", extend="both")
        scale.set_ticks([2.0**power for power in range(-3, 4)], labels=["1/8", "1/4", "1/2", "1", "2", "4", "8"])
        scale.minorticks_off()
        with self._recording_failure(), atomic_write(self._folder / LOAD_PLOT) as temporary:
            figure.savefig(temporary, format="png")

    def _write(self, step: int, metrics: dict[str, float]) -> None:
        with (self._folder / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **metrics}) + "\n")
        if self._events is not None:
            values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
            self._events.write(step=step, summary={"value": values})
        if self._wandb is not None:
            try:
                self._wandb.log({"step": step, **metrics})
            except Exception as error:  # its client raises several kinds
                self.failure = f"cannot log to Weights & Biases: {error}"

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = f"cannot write the logs in '{self._folder}': {error}"


class _EventFile:
    """TensorBoard's own writer runs in a thread, where a full disk gives a traceback and no error that we can catch."""

    def __init__(self, folder: Path, done: int) -> None:
        folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.write(file_version="brain.Event:2")
        self.write(step=done and done + 1, session_log={"status": "START"})  # hides older events from this step on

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


def _step_of(line: bytes) -> int:
    """A damaged line gets step -1, so it is kept."""
    found = re.match(rb'{"step": (\d+),', line)
    return int(found[1]) if found else -1
