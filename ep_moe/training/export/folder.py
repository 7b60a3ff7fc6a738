"""Replaces the model in a folder in one step, and deletes only what an export wrote.

A model is many files, and the folder itself may be a mount point that cannot be renamed. So each name first becomes a
symbolic link through `current`, which leads to the old files. One rename points `current` at the new ones, and those
then take the links' places. Wherever a kill stops this, all names lead to one model, and the next export finishes.
"""

import errno
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from ep_moe._utils.files import flush, locked_folder, read_json, write_json
from ep_moe.hf.files import checksum
from ep_moe.hf.hub import INDEX, SINGLE_FILE
from ep_moe.hf.manifest import FORMAT, MANIFEST, VERSION, file_checksum, is_inside, read_manifest

_WORK = ".export.partial"
_CONFIG = "config.json"
# transformers reads each of these if it is there, also beside the files of another tokenizer.
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


class Draft:
    """The files of the next export. They are written to `path`, and the shards through `add_shard`."""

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
        """`keep_others` keeps what the older export wrote beside its weights, unless this one has it too."""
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
        older = {SINGLE_FILE, *_shards(self._folder), *(_TOKENIZER_FILES if "tokenizer_config.json" in new else ())}
        older = {name for name in {*older, *new, *(() if keep_others else written)} if (self._folder / name).is_file()}
        self._set_aside(older - written, checksums)
        for name in _files(self.path):
            flush(self.path / name)
        _replace(self._folder, older)

    def _set_aside(self, names: set[str], checksums: dict[str, int]) -> None:
        """The user's own files that are in the way go to a subfolder, unless the export has the very same."""
        folders = (self._folder / f"replaced-{number}" for number in itertools.count(1))
        aside = next(folder.name for folder in folders if not folder.is_file() and not any(folder.glob("*")))
        is_model = any(name.endswith(".safetensors") for name in names)
        for name in names:
            file, kept = self._folder / name, self.path / aside / name
            if name.endswith(".safetensors"):
                _keep(file, kept)
            elif is_model or file_checksum(file) != checksums.get(name):
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, kept)


@contextmanager
def drafting(folder: Path) -> Iterator[Draft]:
    """Lock `folder`, and clear what a killed export left in it."""
    with locked_folder(folder):
        _settle(folder)
        _check_replaceable(folder)
        try:
            draft = Draft(folder)
            draft.path.mkdir(parents=True)
            if (folder / _CONFIG).exists():
                _check_links(folder)
            yield draft
        finally:
            _settle(folder)


def _check_replaceable(folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise ValueError(f"'{folder}' holds PEFT adapters, which transformers would add to the export: choose another")
    read_manifest(folder)


def _check_links(folder: Path) -> None:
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
    """A file that was edited since is the user's, but for the configs."""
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


def _replace(folder: Path, older: set[str]) -> None:
    work = folder / _WORK
    new = _files(work / "new")
    for name in {*older, *new}:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    if not (folder / _CONFIG).exists():  # no model to keep, and none loads until the config is there
        first = [name for name in new if name.startswith("replaced-")]
        for name in first:
            (work / "new" / name).replace(folder / name)
        for name in older:
            (folder / name).unlink()
        for name in sorted({*new} - {*first, _CONFIG}, key=lambda name: name != MANIFEST):
            (work / "new" / name).replace(folder / name)
        flush(folder)
        (work / "new" / _CONFIG).replace(folder / _CONFIG)
        flush(folder)
        return

    names = sorted({*older, *new})
    (work / "old").mkdir(exist_ok=True)
    for name in older:
        _keep(folder / name, work / "old" / name)
    for directory in (work / "old", work / "new", work):
        flush(directory)
    for name in names:
        _link(work, folder / name, _through_current(name))
    flush(folder)
    _link(work, work / "current", "new")
    flush(work)


def _keep(file: Path, kept: Path) -> None:
    """Give `file` a second name."""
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


def _settle(folder: Path) -> None:
    """Turn the links back into files, whichever model they lead to, and remove the other model."""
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
    # On NFS, an old file that a program still has open cannot go yet.
    shutil.rmtree(work, ignore_errors=True)
