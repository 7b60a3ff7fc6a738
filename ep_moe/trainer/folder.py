"""A run's output folder: the names in it, its lock, and `run.json`, which records what the run began with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from ep_moe._utils.files import check_format, locked_folder, read_json, write_json
from ep_moe.integrations.deepspeed.checkpoints import latest_tag
from ep_moe.parallel.digests import digest_of, file_digests
from ep_moe.training.checkpoint.folder import has_checkpoint, remove_orphans

CHECKPOINT, MODEL, ADAPTERS, PEFT = "checkpoint", "model", "adapters.safetensors", "peft"
METRICS, TENSORBOARD, LOAD_PLOT = "metrics.jsonl", "tensorboard", "expert_load.png"
TOKEN_CACHE, KEPT = "token-cache", "checkpoints"
_SCRATCH = (".tokens", ".eval-tokens")  # followed by a dash and the rank, from before there was a token cache
_RUN_FILE, _FORMAT, _VERSION = "run.json", "ep_moe run file", 3
_BY_CONTENT = {"model": "another model", "data": "other data, or other weights for it", "data_checksum": "other data"}


@dataclass(frozen=True)
class Run:
    started: datetime
    settings: dict[str, Any]  # what must be the same for the run to resume
    # What the unset options were derived from, so that a later release derives the same. None in format version 1.
    defaults: dict[str, Any] | None
    exported: dict[str, str] | None = None  # the digest of each exported file, and empty during the export
    exported_step: int | None = None  # less than the settings' steps once the run has been extended
    data_sets: dict[str, Any] = field(default_factory=dict)  # the commit and the files of each source on the Hub
    keeps_checkpoints: bool = False  # whether the `step-N` folders in KEPT are the run's

    @property
    def has_taken_all_steps(self) -> bool:
        return self.exported_step == self.settings["steps"]

    def write(self, folder: Path) -> None:
        content = {"format": _FORMAT, "version": _VERSION, **vars(self), "started": self.started.isoformat()}
        write_json(folder / _RUN_FILE, content | {"sha256": digest_of(content)})

    def check_unchanged(self, folder: Path, settings: dict[str, Any]) -> None:
        for name, value in self.settings.items():
            if name in settings and settings[name] != value:
                difference = _BY_CONTENT.get(name) or f"{name} {value}, not {settings[name]}"
                extending = ". Once it has finished, more steps extend it" * (name == "steps")
                raise ValueError(
                    f"the run in '{folder}' has {difference}: "
                    f"repeat its command to resume it, or choose another --output{extending}"
                )


@contextmanager
def claim(folder: Path) -> Iterator[Run | None]:
    """Lock the folder, and yield the run to resume, if it has one. Refuse it if starting would overwrite anything."""
    with locked_folder(folder):
        run = _read(folder / _RUN_FILE) if (folder / _RUN_FILE).exists() else None
        if run is None:
            _refuse_any(folder, MODEL, ADAPTERS, PEFT, CHECKPOINT, METRICS, TENSORBOARD, LOAD_PLOT)
        resumes = _has_checkpoint(folder)
        if run is not None and not resumes and (run.exported is not None or _present(folder, MODEL, ADAPTERS)):
            raise ValueError(f"'{folder}' holds a finished run without its checkpoint: choose another --output")
        if run is not None and run.defaults is not None:
            check_no_foreign_export(folder, run)
        remove_orphans(folder / CHECKPOINT)
        for path in folder.glob(".*"):  # left by a kill, perhaps of more ranks than there are now
            if (name := path.name.rpartition("-"))[0] in _SCRATCH and name[2].isdecimal():
                path.unlink()
        yield run if resumes else None


def stored_run(folder: Path) -> Run | None:
    """The run that would resume. It takes no lock and changes nothing."""
    return _read(folder / _RUN_FILE) if (folder / _RUN_FILE).exists() and _has_checkpoint(folder) else None


def check_no_foreign_checkpoints(folder: Path, run: Run) -> None:
    if not run.keeps_checkpoints:
        _refuse_any(folder, KEPT)


def check_no_foreign_export(folder: Path, run: Run) -> None:
    """Until a run has begun its export, a model in its folder is someone else's."""
    if run.exported is None:
        _refuse_any(folder, MODEL, ADAPTERS, PEFT)


def export_digests(folder: Path) -> dict[str, str]:
    paths = *sorted((folder / MODEL).glob("*")), *sorted((folder / PEFT).glob("*")), folder / ADAPTERS
    files = [path for path in paths if path.is_file()]
    return dict(zip((str(path.relative_to(folder)) for path in files), file_digests(files, None), strict=True))


def has_complete_export(folder: Path, run: Run) -> bool:
    """Raises if an exported file has been changed, since exporting again would overwrite that change."""
    if not run.exported:
        return False
    found = export_digests(folder)
    if changed := [name for name, digest in run.exported.items() if found.get(name, digest) != digest]:
        raise ValueError(f"'{folder / changed[0]}' has changed since this run wrote it: to export again, move it away")
    return run.has_taken_all_steps and run.exported.keys() <= found.keys()


def _read(path: Path) -> Run:
    content = read_json(path)
    version = check_format(path, content, _FORMAT, _VERSION)
    if version > 1 and content.pop("sha256", None) != digest_of(content):
        raise ValueError(f"'{path}' is damaged: it does not match its checksum")
    try:
        started, settings = datetime.fromisoformat(content["started"]), dict(content["settings"])
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"'{path}' is damaged: {error!r}") from error
    exported = content.get("exported")
    step = content.get("exported_step", None if exported is None else settings.get("steps"))
    since_3 = (step, content.get("data_sets", {}), content.get("keeps_checkpoints", False))
    return Run(started, settings, content.get("defaults"), exported, *since_3)


def _has_checkpoint(folder: Path) -> bool:
    return has_checkpoint(folder / CHECKPOINT) or latest_tag(folder / CHECKPOINT) is not None


def _present(folder: Path, *names: str) -> list[Path]:
    paths = [folder / name for name in names]
    return [path for path in paths if (any(path.iterdir()) if path.is_dir() else path.exists())]


def _refuse_any(folder: Path, *names: str) -> None:
    if taken := _present(folder, *names):
        raise ValueError(
            f"this run did not write '{taken[0]}', and would overwrite it: move it, or choose another --output"
        )
