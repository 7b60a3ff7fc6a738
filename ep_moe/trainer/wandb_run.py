"""Logs a training run to Weights & Biases, which is imported only when a run asks for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ep_moe.parallel.digests import digest_of
from ep_moe.trainer.folder import Run


@contextmanager
def wandb_run(project: str, folder: Path, run: Run) -> Iterator[Any]:
    """For the first rank. Every start of one run logs to the same run there."""
    import wandb

    own_id = digest_of([run.started.isoformat(), run.settings["model"], run.settings["data"]])[:16]
    try:
        remote = wandb.init(
            project=project,
            id=os.environ.get("WANDB_RUN_ID") or own_id,
            name=os.environ.get("WANDB_NAME") or folder.resolve().name,
            dir=os.environ.get("WANDB_DIR") or folder,
            resume="allow",
            config=run.settings,
            allow_val_change=True,  # an extended run has other steps
            settings=wandb.Settings(console="off"),  # it would record every state of the progress bar
        )
        # Its own step may only rise, but a resumed run takes the steps after its checkpoint again.
        remote.define_metric("*", step_metric="step")
    except Exception as error:  # its settings and its client raise several kinds
        raise OSError(f"cannot start Weights & Biases: {error}") from error
    failed = True
    try:
        yield remote
        failed = False
    finally:
        with suppress(Exception):  # Ctrl-C may have ended its service, and all is in metrics.jsonl too
            remote.finish(exit_code=int(failed))
