"""The steps of `ep-moe train`, with the evaluations and saves between them, until the last or a request to stop."""

from collections.abc import Callable
from contextlib import ExitStack

import torch

from ep_moe.cli.errors import CommandError, describe, naming_mistakes
from ep_moe.cli.job import Job
from ep_moe.cli.terminal import Signals, deferred_signals
from ep_moe.cli.train.options import Options
from ep_moe.cli.train.report import Report, open_report
from ep_moe.trainer.data.packing import Sequences
from ep_moe.trainer.folder import CHECKPOINT
from ep_moe.trainer.loop import NotFiniteError, Trainer


def take_steps(
    trainer: Trainer, options: Options, data: Sequences, held_out: Sequences, done: int, job: Job
) -> tuple[int, int]:
    """Return the step that the checkpoint has reached, and the signal that stopped the run, or 0."""
    steps, loads = trainer.recipe.steps, []
    with deferred_signals() as signals, ExitStack() as stack:
        with job.together(), naming_mistakes():
            report = stack.enter_context(open_report(options.output, done, steps)) if job.rank == 0 else None
        watch = _Watch(job, signals, report)

        def evaluate(step: int) -> None:
            due = len(held_out) and (step % options.eval_every == 0 or step == steps)
            if due and (loss := trainer.evaluate(held_out, watch.must_stop)) is not None:
                watch.write(Report.evaluation, step, loss)

        if not job.gather(report and report.evaluated)[0]:
            evaluate(done)
        step, stops = done, watch.must_stop()
        while step < steps and not stops:
            step += 1
            torch.manual_seed(hash((options.seed, step, job.rank)))  # for dropout, the same after a resume
            try:
                figures, load = trainer.step(step, data)
            except NotFiniteError as error:
                with job.together():
                    raise CommandError(str(error)) from error
            loads.append(load)
            watch.write(Report.step, step, figures)
            evaluate(step)
            stops = watch.must_stop()
            if stops or step % options.save_every == 0 or step == steps:
                with job.together(), naming_mistakes():
                    trainer.backend.save(options.output / CHECKPOINT, step)
                watch.write(Report.load, range(step + 1 - len(loads), step + 1), torch.stack(loads).sum(0))
                loads.clear()
                stops = watch.must_stop()
        with job.together(), naming_mistakes():
            stack.close()
            if watch.failure:
                raise CommandError(watch.failure)
    return step, watch.signal


class _Watch:
    """Stops all ranks at the same place, when one gets a signal or the first cannot write its logs."""

    def __init__(self, job: Job, signals: Signals, report: Report | None) -> None:
        self._job, self._signals, self._report = job, signals, report
        self.signal, self.failure = 0, ""

    def write(self, method: Callable[..., None], *args: object) -> None:
        if self._report is not None:
            try:
                method(self._report, *args)
            except OSError as error:
                self.failure = f"cannot write the logs in '{self._report.folder}': {describe(error)}"

    def must_stop(self) -> bool:
        signals, failures = zip(*self._job.gather((self._signals.received, self.failure)), strict=True)
        self.signal = max(signals)
        return bool(self.signal or any(failures))
