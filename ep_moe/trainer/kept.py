"""Keeps a run's last few checkpoints, each as a folder `step-N` that loads on its own."""

import os
import re
import shutil
from pathlib import Path

from ep_moe.training.checkpoint.folder import current_state, has_checkpoint, link_checkpoint

_KEPT, _UNFINISHED = re.compile(r"step-(\d+)"), re.compile(r"\.step-\d+\.partial")


def keep_checkpoint(latest: Path, folder: Path, step: int, count: int) -> None:
    """Add the checkpoint `latest` to `folder`, and remove all but the last `count`. No kill leaves half of one."""
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        if _UNFINISHED.fullmatch(path.name):
            shutil.rmtree(path)
    target = folder / f"step-{step}"
    if has_checkpoint(latest) and not (target / current_state(latest).name).is_dir():
        if target.exists():  # from before the run was put back to an earlier checkpoint
            _remove(target)
        link_checkpoint(latest, _unfinished(target))
        os.rename(_unfinished(target), target)
    steps = sorted((int(name[1]), path) for path in folder.iterdir() if (name := _KEPT.fullmatch(path.name)))
    for path in [path for at, path in steps if at <= step and has_checkpoint(path) and not path.is_symlink()][:-count]:
        _remove(path)


def _remove(path: Path) -> None:
    shutil.rmtree(path.rename(_unfinished(path)))


def _unfinished(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
