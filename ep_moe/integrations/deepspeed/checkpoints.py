"""Gives a DeepSpeed engine's own checkpoints checksums, atomic saves, and loads that unpickle no code.

The layout stays DeepSpeed's: a folder for each tag, and `latest`. A save goes to a draft inside the tag's folder, and
is moved up once its checksums are written. If a kill cuts the moving short, the next save or load finishes it.
"""

import functools
import io
import os
import pickle
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch

from ep_moe._utils.files import atomic_write, explain_write_errors, flush
from ep_moe.parallel.collectives import check_same, fail_together, is_first, world_group
from ep_moe.training.checkpoint.folder import CHECKSUMS, check_archive, check_checksums, write_checksums

_DRAFT, _LATEST = ".partial", "latest"


def guard_checkpoints(engine: Any) -> None:
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    if type(engine.checkpoint_engine) is not TorchCheckpointEngine:
        raise ValueError("the DeepSpeed config chooses another checkpoint writer, whose files would go unchecked")
    if engine.load_universal_checkpoint() or engine.use_node_local_storage():
        raise ValueError("load_universal and use_node_local_storage are not supported with split experts")
    engine.checkpoint_engine.load = _read
    engine._copy_recovery_script = lambda folder: None  # that script would rebuild a model with one rank's experts
    engine.save_checkpoint = functools.partial(_save, engine, engine.save_checkpoint)
    engine.load_checkpoint = functools.partial(_load, engine.load_checkpoint)
    engine.load_module_state_dict = functools.partial(_load_without_frozen_copies, engine.load_module_state_dict)
    engine.save_16bit_model = _refuse_to_save


def latest_tag(path: Path) -> str | None:
    return (path / _LATEST).read_text(errors="replace").strip() if (path / _LATEST).is_file() else None


def remove_latest(path: Path) -> None:
    """Remove the checkpoint that `latest` names, and the files that DeepSpeed put beside it."""
    if (tag := latest_tag(path)) is not None:
        for folder in path.iterdir():
            if folder.name == tag:
                shutil.rmtree(folder)
        for name in ("zero_to_fp32.py", "zero_to_torch.py", _LATEST):
            (path / name).unlink(missing_ok=True)


def _save(
    engine: Any,
    save: Any,
    save_dir: str | os.PathLike,
    tag: object = None,
    client_state: dict[str, Any] | None = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
) -> bool:
    group, tag = world_group(), f"global_step{engine.global_steps}" if tag is None else str(tag)
    folder = Path(save_dir, tag)
    check_same("the checkpoint's path", str(folder), group)
    with fail_together(group):
        _check_loadable(client_state)
        if is_first(group):
            _publish(folder)
            shutil.rmtree(folder / _DRAFT, ignore_errors=True)
            (folder / _DRAFT).mkdir(parents=True)
    engine.checkpoint_engine.save = writer = _Writer()
    try:
        save(str(folder), _DRAFT, client_state or {}, False, exclude_frozen_parameters)
        with fail_together(group):
            if writer.failure is not None:
                raise OSError(f"cannot save the checkpoint '{save_dir}': {writer.failure}")
        write_checksums(folder / _DRAFT, writer.written, group)
    except OSError:
        if is_first(group):
            shutil.rmtree(folder / _DRAFT, ignore_errors=True)
        raise
    finally:
        del engine.checkpoint_engine.save
    with fail_together(group):
        if is_first(group):
            _publish(folder)
            if save_latest:
                with atomic_write(Path(save_dir, _LATEST)) as temporary:
                    temporary.write_text(tag)
    return True


class _Writer:
    """Keeps a failure for later, since the other ranks are on their way to DeepSpeed's barrier."""

    def __init__(self) -> None:
        self.written: list[Path] = []
        self.failure: OSError | None = None

    def __call__(self, state_dict: dict[str, Any], path: str) -> None:
        try:
            with explain_write_errors(Path(path)), open(path, "wb") as file:
                torch.save(state_dict, file)
            self.written.append(Path(path))
        except OSError as error:
            self.failure = error


def _publish(folder: Path) -> None:
    """The checksums go last, so a draft that still has them is complete, if its moved files are counted."""
    if (folder / _DRAFT / CHECKSUMS).exists():
        for file in sorted((folder / _DRAFT).iterdir(), key=lambda file: file.name == CHECKSUMS):
            file.replace(folder / file.name)
        flush(folder)
        (folder / _DRAFT).rmdir()


def _load(load: Any, load_dir: str | os.PathLike, tag: object = None, *args: Any, **kwargs: Any) -> Any:
    group = world_group()
    with fail_together(group):
        tag = latest_tag(Path(load_dir)) if tag is None else str(tag)
        if tag is not None and is_first(group):
            _publish(Path(load_dir, tag))
    check_same("the checkpoint's tag", tag, group)
    if tag is not None:  # with none, DeepSpeed's answer tells the caller to start afresh
        _check(Path(load_dir, tag))
    return load(str(load_dir), tag, *args, **kwargs)


def _load_without_frozen_copies(load: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    """ZeRO-2 saves rank 0's frozen parameters a second time, and would put its experts on every rank."""
    load(checkpoint | {"frozen_param_fragments": None}, *args, **kwargs)


def _refuse_to_save(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        "save_16bit_model would hold only rank 0's experts: call ep_moe.export_pretrained(engine, folder) on every rank"
    )


def _check(folder: Path) -> None:
    """Before DeepSpeed changes anything, and on all ranks together."""
    group = world_group()
    has_checksums = check_checksums(folder, group)
    with fail_together(group):
        if not (files := sorted(folder.glob("*_states.pt"))):
            raise FileNotFoundError(f"the checkpoint '{folder}' is missing")
        for file in files[torch.distributed.get_rank() :: torch.distributed.get_world_size()]:
            if not has_checksums and zipfile.is_zipfile(file):
                check_archive(file, file)
            _read(file, "meta")


def _check_loadable(client_state: object) -> None:
    torch.save(client_state, buffer := io.BytesIO())
    buffer.seek(0)
    try:
        _read(buffer, "meta")
    except ValueError as error:
        raise TypeError(
            "client_state may hold only plain values, tensors and classes given to torch.serialization.add_safe_globals"
        ) from error


def _read(path: Any, map_location: Any = None) -> Any:
    from deepspeed.runtime.fp16 import loss_scaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    scalers = [loss_scaler.LossScaler, loss_scaler.DynamicLossScaler, loss_scaler.LossScaleProfile]
    try:
        with torch.serialization.safe_globals([*scalers, ZeroStageEnum, fragment_address]):
            return torch.load(path, map_location=map_location, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
        raise ValueError(
            f"'{path}' is damaged, or holds more than plain values and tensors. "
            "A class of your own loads after torch.serialization.add_safe_globals"
        ) from error
