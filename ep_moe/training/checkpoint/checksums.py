"""Writes and checks the SHA-256 of a checkpoint's files, with the reading split between the ranks."""

import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from ep_moe._utils.files import check_format, flush, read_json, write_json
from ep_moe.parallel.collectives import Group, all_gather_object, fail_together, is_first
from ep_moe.parallel.digests import file_digests

CHECKSUMS = "checksums.json"
_FORMAT, _VERSION = "ep_moe checksum file", 1


def write_checksums(folder: Path, written: Iterable[Path], group: Group) -> None:
    """Every rank passes the files that it wrote in `folder`. They are on the disk before the checksums are."""
    own = list(written)
    with fail_together(group):
        for path in own:
            flush(path)
    by_rank = all_gather_object(dict(zip((path.name for path in own), file_digests(own, group), strict=True)), group)
    digests = dict(sorted(item for theirs in by_rank for item in theirs.items()))
    with fail_together(group):
        if is_first(group):
            if unseen := [name for name in digests if not (folder / name).is_file()]:
                raise OSError(
                    f"the first rank cannot see {unseen[0]} in '{folder}': save to a file system that all ranks share"
                )
            write_json(folder / CHECKSUMS, {"format": _FORMAT, "version": _VERSION, "sha256": digests})


def check_checksums(folder: Path, group: Group) -> None:
    with fail_together(group):
        content = read_json(folder / CHECKSUMS)
        check_format(folder / CHECKSUMS, content, _FORMAT, _VERSION)
        if not isinstance(expected := content.get("sha256"), dict):
            raise ValueError(f"'{folder / CHECKSUMS}' is damaged: it has no checksums")
        paths = [listed_file(folder, name, CHECKSUMS) for name in expected]
    found = file_digests(paths, group)
    with fail_together(group):
        for path, digest in zip(paths, found, strict=True):
            if digest != expected[path.name]:
                raise ValueError(f"'{path}' is damaged: it does not match its checksum in {CHECKSUMS}")


def listed_file(folder: Path, name: str, listing: str) -> Path:
    if Path(name).name != name or not (folder / name).is_file():
        raise FileNotFoundError(f"the checkpoint is incomplete: '{folder / name}' is missing, which {listing} lists")
    return folder / name


def check_archive(path: Path, archive: Path | IO[bytes]) -> None:
    """For checkpoints without checksums: `torch.save` writes a CRC of each tensor, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(archive) as opened:
            if opened.testzip() is not None:
                raise ValueError("a tensor does not match its CRC")
    except (zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError) as error:
        raise ValueError(f"'{path}' is damaged: {error}") from error
