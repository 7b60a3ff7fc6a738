"""Atomically replaces the model or the adapters in a folder, and deletes only what an export wrote.

A model is many files, and the folder itself may be a mount point that cannot be renamed. So each name first becomes a
symbolic link through `current`, which points at the old files. One rename points `current` at the new files, which then
replace the links. Wherever a kill stops this, all names lead to the same model, and the next export cleans up.
"""

import errno
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from ep_moe._utils.files import flush, locked_folder, read_json, write_json
from ep_moe.hf import peft_format
from ep_moe.hf.files import checksum
from ep_moe.hf.hub import INDEX, SINGLE_FILE, TOKENIZER_FILES
from ep_moe.hf.integrity import FORMAT, MANIFEST, VERSION, file_checksum, is_inside, read_manifest

_WORK = ".export.partial"
_CONFIG = "config.json"


class StagedExport:
    """An export that is not visible yet. Write its files to `path`, add its shards, and then publish it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.path = folder, folder / _WORK / "new"
        self._shards: list[tuple[list[str], int]] = []  # keys and checksum
        self._size = 0

    @property
    def keys(self) -> set[str]:
        return {key for keys, _ in self._shards for key in keys}

    def add_shard(self, tensors: dict[str, Tensor]) -> None:
        if repeated := self.keys & tensors.keys():
            raise ValueError(f"two tensors would be stored as {min(repeated)}")
        file, expected = self.path / f"{len(self._shards)}.safetensors", checksum(tensors)
        save_file(tensors, file, {"format": "pt"})
        flush(file)
        self._shards.append((list(tensors), expected))
        self._size += sum(tensor.nbytes for tensor in tensors.values())

    def publish(self, keep_others: bool) -> None:
        """`keep_others` keeps what the previous export wrote beside its weights, unless this one replaces it."""
        checksums: dict[str, int] = {}
        weight_map: dict[str, str] = {}
        for number, (keys, known) in enumerate(self._shards):
            name = f"model-{number + 1:05}-of-{len(self._shards):05}.safetensors"
            (self.path / f"{number}.safetensors").replace(self.path / name)
            if file_checksum(self.path / name) != known:
                raise OSError(f"'{self.path / name}' does not read back as it was written")
            checksums[name] = known
            weight_map |= dict.fromkeys(keys, name)
        write_json(self.path / INDEX, {"metadata": {"total_size": self._size}, "weight_map": weight_map})
        checksums |= {name: file_checksum(self.path / name) for name in _files(self.path) if name not in checksums}
        write_json(self.path / MANIFEST, {"format": FORMAT, "version": VERSION, "checksums": checksums})
        new = _files(self.path)
        for name in new:
            shutil.copymode(self.path / INDEX, self.path / name)  # safetensors lets only their owner read its files
        written = _written_by_export(self._folder)
        # transformers would mix the files of an old tokenizer into the new one.
        old_tokenizer = TOKENIZER_FILES if "tokenizer_config.json" in new else ()
        names = {SINGLE_FILE, *_shards(self._folder), *old_tokenizer, *new, *(() if keep_others else written)}
        replaced = {name for name in names if (self._folder / name).is_file()}
        _set_aside(self._folder, self.path, replaced - written, checksums)
        _swap_in(self._folder, replaced, _CONFIG)


def check_no_adapters(folder: Path) -> None:
    if (folder / peft_format.CONFIG).exists():
        raise ValueError(f"'{folder}' holds PEFT adapters, which transformers would add to the export: choose another")


def check_no_model(folder: Path) -> None:
    if (folder / INDEX).exists() or (folder / SINGLE_FILE).exists():
        raise ValueError(f"'{folder}' holds a model, to which transformers would add the adapters: choose another")


@contextmanager
def stage_export(folder: Path) -> Iterator[StagedExport]:
    with _stage(folder, _CONFIG):
        check_no_adapters(folder)
        read_manifest(folder)  # refuses the export of a newer release
        yield StagedExport(folder)


@contextmanager
def stage_adapters(folder: Path) -> Iterator[Path]:
    """Yield the place for `publish_adapters`."""
    with _stage(folder, peft_format.CONFIG) as staged:
        check_no_model(folder)
        peft_format.is_exported(folder / peft_format.WEIGHTS)  # refuses the export of a newer release
        yield staged


def publish_adapters(folder: Path, staged: Path, tensors: dict[str, Tensor], config: dict[str, Any], base: str) -> None:
    weights, names = staged / peft_format.WEIGHTS, (peft_format.CONFIG, peft_format.WEIGHTS)
    save_file(tensors, weights, peft_format.header_for(tensors, base))
    flush(weights)
    peft_format.read_weights(weights)  # raises unless it reads back as it was written
    write_json(staged / peft_format.CONFIG, config)
    shutil.copymode(staged / peft_format.CONFIG, weights)
    replaced = {name for name in names if (folder / name).is_file()}
    if not peft_format.is_exported(folder / peft_format.WEIGHTS):
        _set_aside(folder, staged, replaced, {})
    _swap_in(folder, replaced, peft_format.CONFIG)


@contextmanager
def _stage(folder: Path, config: str) -> Iterator[Path]:
    """Lock `folder`, and clean up after an export that was killed in it. Nothing loads without the file `config`."""
    with locked_folder(folder):
        _resolve_links(folder)
        try:
            (folder / _WORK / "new").mkdir(parents=True)
            if (folder / config).exists():
                _check_links(folder)
            yield folder / _WORK / "new"
        finally:
            _resolve_links(folder)


def _set_aside(folder: Path, staged: Path, names: set[str], checksums: dict[str, int]) -> None:
    """Keep the user's own files that are in the way in `replaced-N`, unless the export has an identical file."""
    candidates = (folder / f"replaced-{number}" for number in itertools.count(1))
    aside = next(path.name for path in candidates if not path.is_file() and not any(path.glob("*")))
    is_model = any(name.endswith(".safetensors") for name in names)
    for name in names:
        file, kept = folder / name, staged / aside / name
        if name.endswith(".safetensors"):
            _keep_as(file, kept)
        elif is_model or file_checksum(file) != checksums.get(name):
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, kept)


def _check_links(folder: Path) -> None:
    """Create `current`, and fail before any weights are written if the file system has no links."""
    work = folder / _WORK
    try:
        (work / "current").symlink_to("old")
        (work / "probe").touch()
        os.link(work / "probe", work / "link")
        (work / "link").unlink()
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        raise OSError(
            f"the file system of '{folder}' lacks the links that replace a model safely: choose an empty folder"
        ) from error


def _written_by_export(folder: Path) -> set[str]:
    """The files that an export may delete. One that was edited since counts as the user's, except for the configs."""
    known, index = read_manifest(folder), folder / INDEX
    names = {MANIFEST}
    # Some exports have no manifest. They all indent their index by one space, and transformers does by two.
    if index.read_bytes().startswith(b'{\n "metadata"') if index.is_file() else known:
        names |= {INDEX, _CONFIG, "generation_config.json", *_shards(folder)}
        names |= {name for name in known if name.endswith(".safetensors")}
    small = [name for name in known if not name.endswith(".safetensors") and (folder / name).is_file()]
    return names | {name for name in small if file_checksum(folder / name) == known[name]}


def _shards(folder: Path) -> set[str]:
    try:
        listed = read_json(folder / INDEX).get("weight_map", {}).values() if (folder / INDEX).is_file() else ()
    except ValueError:
        listed = ()
    return {name for name in listed if name.endswith(".safetensors") and is_inside(name)}


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def _swap_in(folder: Path, replaced: set[str], config: str) -> None:
    work = folder / _WORK
    new = _files(work / "new")
    for name in new:
        flush(work / "new" / name)
    for name in {*replaced, *new}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    if not (folder / config).exists():  # there is no model to protect, and none loads until the config is there
        first = [name for name in new if name.startswith("replaced-")]
        for name in first:
            (work / "new" / name).replace(folder / name)
        for name in replaced:
            (folder / name).unlink()
        for name in sorted({*new} - {*first, config}, key=lambda name: name != MANIFEST):
            (work / "new" / name).replace(folder / name)
        flush(folder)
        (work / "new" / config).replace(folder / config)
        flush(folder)
        return

    names = sorted({*replaced, *new})
    (work / "old").mkdir(exist_ok=True)
    for name in replaced:
        _keep_as(folder / name, work / "old" / name)
    for directory in (work / "old", work / "new", work):
        flush(directory)
    for name in names:
        _link(work, folder / name, _through_current(name))
    flush(folder)
    _link(work, work / "current", "new")
    flush(work)


def _keep_as(file: Path, kept: Path) -> None:
    """Link `kept` to the content of `file`."""
    kept.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():
        kept.symlink_to(file.resolve())
    else:
        os.link(file, kept)


def _through_current(name: str) -> str:
    return "../" * name.count("/") + f"{_WORK}/current/{name}"


def _link(work: Path, path: Path, target: str) -> None:
    (work / "link").symlink_to(target)
    (work / "link").replace(path)


def _resolve_links(folder: Path) -> None:
    """Turn the links back into files, whichever model they point at, and remove the other model."""
    work = folder / _WORK
    if not work.exists():
        return
    for name in sorted({*_files(work / "old"), *_files(work / "new")}):
        path = folder / name
        if path.is_symlink() and os.readlink(path) == _through_current(name):
            if os.path.lexists(work / "current" / name):
                (work / "current" / name).replace(path)
            else:
                path.unlink()
    flush(folder)
    # On NFS, a file that a program still has open cannot be removed yet.
    shutil.rmtree(work, ignore_errors=True)
