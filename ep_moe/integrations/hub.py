"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import json
from pathlib import Path
from typing import Any

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"


def weight_files(name_or_path: str, **hub_options: Any) -> list[Path]:
    """The safetensors files of a folder, or of a model on the Hub, which are downloaded if need be."""
    from transformers.utils import cached_file

    def fetch(filename: str) -> Path | None:
        found = cached_file(name_or_path, filename, _raise_exceptions_for_missing_entries=False, **hub_options)
        return None if found is None else Path(found)

    if single := fetch(SINGLE_FILE):
        return [single]
    if not (index := fetch(INDEX)):
        raise FileNotFoundError(f"'{name_or_path}' has neither {SINGLE_FILE} nor {INDEX}: pickled weights are not read")
    try:
        filenames = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise ValueError(f"'{index}' is truncated or damaged: {error!r}") from error
    files = {filename: fetch(filename) for filename in filenames}
    if missing := [filename for filename, path in files.items() if path is None]:
        raise FileNotFoundError(f"'{name_or_path}' lacks {missing[0]}, which its {INDEX} lists")
    return [path for path in files.values() if path is not None]
