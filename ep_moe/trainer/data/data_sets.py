"""Finds the files of one split of a data set, in a folder or at one commit on the Hub, by the rules of `datasets`."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

from ep_moe._utils.lines import JSON_SUFFIXES, format_suffix
from ep_moe.hf.integrity import is_inside
from ep_moe.trainer.data.arrow import import_extra

_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".txt", ".parquet", ".arrow")
_CARDS = ("README.md", ".huggingface.yaml")  # they may list the files of each subset and split
_NOT_DATA = ("config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")
_DOWNLOADS = 8  # threads


def is_data_file(name: str) -> bool:
    return format_suffix(Path(name)) in _SUFFIXES and Path(name).name not in _NOT_DATA


def folder_files(folder: Path, subset: str | None, split: str | None) -> list[Path]:
    """For what `save_to_disk` wrote, a copy of a data set on the Hub, or any folder of data files."""
    datasets = import_extra("datasets", folder)
    if (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    ):
        with _failing_as(f"cannot read the saved data set {folder}"):
            saved = datasets.load_from_disk(str(folder), keep_in_memory=False)
        if subset or (split and not isinstance(saved, dict)):
            raise ValueError(f"the saved data set {folder} has no {'subsets' if subset else 'splits'}")
        saved = _split(str(folder), saved, split) if isinstance(saved, dict) else saved
        return [Path(file["filename"]) for file in saved.cache_files]
    names = [str(path.relative_to(folder)) for path in _visible_files(folder, frozenset())]
    splits = _files_by_split(str(folder), names, folder.joinpath, subset)
    used = {name for files in splits.values() for name in files}
    lists_files = any(b"configs:" in (folder / card).read_bytes() for card in _CARDS if card in names)
    if not lists_files and (left := [name for name in names if is_data_file(name) and name not in used]):
        raise ValueError(
            f"{folder / left[0]} would be left out, as its name or format fits no split of the folder: "
            "move it, or name the files themselves"
        )
    return [folder / name for name in _split(str(folder), splits, split)]


def pin_data_set(name: str, revision: str | None, subset: str | None, split: str | None) -> dict[str, Any]:
    """The commit, and the names of the split's files."""
    with _failing_as(f"'{name}' does not exist here, and cannot be fetched as a data set from the Hugging Face Hub"):
        commit = HfApi().dataset_info(name, revision=revision).sha
        names = sorted(HfApi().list_repo_files(name, repo_type="dataset", revision=commit))
    splits = _files_by_split(name, names, partial(_download, name, commit), subset)
    return {"commit": commit, "files": _split(name, splits, split)}


def download(name: str, pin: Mapping[str, Any]) -> list[Path]:
    """Files that the cache has need no connection."""
    with ThreadPoolExecutor(_DOWNLOADS) as pool:
        return list(pool.map(partial(_download, name, pin["commit"]), pin["files"]))


def _visible_files(folder: Path, parents: frozenset[Path]) -> Iterator[Path]:
    """Links are followed, but not in a circle. A broken one counts as a file, so that a lost shard is an error."""
    if (real := folder.resolve()) not in parents:
        for path in sorted(folder.iterdir()):
            if path.name in _CARDS or path.name[0] not in "._":
                yield from _visible_files(path, parents | {real}) if path.is_dir() else [path]


def _download(name: str, commit: str | None, filename: str) -> Path:
    with _failing_as(f"cannot download {filename} of the data set '{name}'"):
        return Path(hf_hub_download(name, filename, repo_type="dataset", revision=commit))


def _files_by_split(
    name: str, filenames: list[str], fetch: Callable[[str], Path], subset: str | None
) -> dict[str, list[str]]:
    """`datasets` is shown the cards, and empty files in place of the data. So it fetches nothing and sees no code."""
    datasets = import_extra("datasets", name)
    data = [filename for filename in filenames if is_data_file(filename) and is_inside(filename)]
    if not data:
        why = ", and its loading script is not run" * any(filename.endswith(".py") for filename in filenames)
        raise ValueError(f"the data set '{name}' has no file that ends in {', '.join(_SUFFIXES)}{why}")
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary, "data").resolve()
        for filename in data:
            (root / filename).parent.mkdir(parents=True, exist_ok=True)
            (root / filename).touch()
        for card in set(filenames) & set(_CARDS):
            shutil.copyfile(fetch(card), root / card)
        with _failing_as(f"cannot find the files of the data set '{name}'", root):
            builder = datasets.load_dataset_builder(str(root), subset, cache_dir=temporary)
            splits = {str(split): [Path(file) for file in files] for split, files in builder.config.data_files.items()}
    inside = {root / filename: filename for filename in data}
    if outside := [file for files in splits.values() for file in files if file not in inside]:
        raise ValueError(f"the card of the data set '{name}' names {outside[0]}, which is none of its data files")
    # `datasets` lists a file once for each pattern that it fits, such as train_2024_train.jsonl.
    return {split: [inside[file] for file in dict.fromkeys(files)] for split, files in splits.items()}


def _split(name: str, splits: Mapping[str, Any], split: str | None) -> Any:
    if (chosen := split or "train") not in splits:
        raise ValueError(
            f"the data set '{name}' has no split '{chosen}', only {', '.join(splits)}: name one as in DATA,split=NAME"
        )
    return splits[chosen]


@contextmanager
def _failing_as(what: str, temporary: Path | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # these libraries, and their HTTP client, raise many kinds
        cause = (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error  # it only wraps
        reason = " ".join(str(cause).partition("Example of usage")[0].split()) or type(cause).__name__
        if temporary:
            reason = reason.replace(f"{temporary}/", "").replace(str(temporary), "it")
            reason += " (name a config as in DATA,subset=NAME)" * ("config" in reason.lower())
        raise ValueError(f"{what}: {reason}") from error
