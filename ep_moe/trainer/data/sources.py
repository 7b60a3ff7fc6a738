"""A source of data as the user names it, `NAME,key=value,...`, and the files that it stands for."""

import glob
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ep_moe._utils.files import check_is_file
from ep_moe._utils.lines import format_suffix
from ep_moe.parallel.collectives import Group, all_gather_object, check_same, fail_together, is_first
from ep_moe.parallel.digests import file_digests
from ep_moe.trainer.data.data_sets import download, folder_files, is_data_file, pin_data_set
from ep_moe.trainer.data.records import FIELDS, forms_with

SETTINGS = ("weight", "split", "subset", "revision", *FIELDS)
_HUB = "hf://datasets/"


@dataclass(frozen=True)
class Source:
    name: str
    weight: float | None = None
    split: str | None = None
    subset: str | None = None
    revision: str | None = None
    columns: dict[str, str] = field(default_factory=dict)  # the column that holds each of these fields
    # Set by `locate`:
    files: tuple[Path, ...] = ()
    content: tuple[Any, ...] = ()  # the columns, and each file's digest: all that decides the records
    pin: dict[str, Any] | None = None  # on the Hub, the commit and the names of the files

    @property
    def hub_key(self) -> str:
        return "|".join([self.name.removeprefix(_HUB), self.subset or "", self.split or "", self.revision or ""])


def parse_source(text: str) -> Source:
    """A path that exists is taken whole, even if it looks as if it had settings."""
    parts = re.split(r",(?= *[\w-]+=)", text)
    size = next((size for size in range(len(parts), 1, -1) if os.path.exists(",".join(parts[:size]))), 1)
    name, given = ",".join(parts[:size]), {}
    for key, _, value in (part.lstrip().partition("=") for part in parts[size:]):
        if key not in SETTINGS:
            raise ValueError(f"{name} has the setting '{key}', expected one of {', '.join(SETTINGS)}")
        if key in given or not value:
            raise ValueError(f"{name} needs one value for '{key}'")
        given[key] = value
    if not name:
        raise ValueError(f"'{text}' names no file or data set")
    if not forms_with(named := [key for key in given if key in FIELDS]):
        raise ValueError(f"{name} has columns for {', '.join(named)}, but no form of record reads them together")
    weight = _weight(name, given.pop("weight")) if "weight" in given else None
    return Source(name, weight, given.pop("split", None), given.pop("subset", None), given.pop("revision", None), given)


def locate(sources: list[Source], pins: Mapping[str, Any], group: Group) -> list[Source]:
    """Find, download and hash the files. Every rank calls it. `pins` has those of an earlier start, by `hub_key`."""
    check_same("the number of sources", len(sources), group)
    located = []
    for source in sources:
        on_hub = _is_on_hub(source.name)
        check_same("the data set on the Hub", source.hub_key if on_hub else None, group)
        name, pin = source.name.removeprefix(_HUB), pins.get(source.hub_key) if on_hub else None
        with fail_together(group):
            if on_hub and pin is None and is_first(group):
                pin = pin_data_set(name, source.revision, source.subset, source.split)
        pin = all_gather_object(pin, group)[0]
        with fail_together(group):
            files = download(name, pin) if pin else _local_files(source)
        formats = zip(file_digests(files, group), map(format_suffix, files), strict=True)
        located.append(replace(source, files=tuple(files), content=(source.columns, *formats), pin=pin))
    return located


def _weight(name: str, text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not 0 < weight < math.inf:
        raise ValueError(f"{name} has the weight '{text}', expected a number above 0")
    return weight


def _is_on_hub(name: str) -> bool:
    """What looks like a mistyped path is not sent to the Hub."""
    owner = re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*", name)
    return name.startswith(_HUB) or bool(
        owner and not os.path.exists(owner[1]) and not is_data_file(name) and not name.endswith(".json")
    )


def _local_files(source: Source) -> list[Path]:
    path = Path(source.name)
    for key in ("revision",) if path.is_dir() else ("revision", "split", "subset"):
        if getattr(source, key):
            why = "is a local folder" if path.is_dir() else "is no folder and no name on the Hub"
            raise ValueError(f"{path} {why}, so it has no {key}")
    if path.is_dir():
        return folder_files(path, source.subset, source.split)
    matches = [] if path.exists() else sorted(glob.glob(source.name, recursive=True))
    files = [Path(match) for match in matches if not os.path.isdir(match)] or [path]
    check_is_file(files[0])
    return files
