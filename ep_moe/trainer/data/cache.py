"""Keeps tokens in a run's folder, under a key of all that decides them.

An entry is the files `KEY.PART`, and `KEY.json` with their checksums. That file is written last, so an entry without
it is unfinished. An entry that is damaged counts as absent, since it can be made again.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ep_moe._utils.files import flush, read_json, write_json
from ep_moe.parallel.collectives import Group, all_gather_object, fail_together, is_first
from ep_moe.parallel.digests import digest_of, file_digests

_HEADER = {"format": "ep_moe token cache", "version": 1}
_OWN_FILE = re.compile(r"\.?([0-9a-f]{64})\.(json|json\.partial|chunks|tokens-\d+)")


class TokenCache:
    """Every rank of `group` calls each method, and the first one holds the lock on the run's folder."""

    def __init__(self, folder: Path, group: Group) -> None:
        self.folder, self.group = folder, group
        self._used: set[str] = set()

    def path(self, key: str, part: str) -> Path:
        return self.folder / f"{key}.{part}"

    def read(self, key: str) -> dict[str, Any] | None:
        """The entry's summary, if all its files are as they were written."""
        self._used.add(key)
        manifest: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            manifest = read_json(self.path(key, "json"))
        is_whole = manifest.pop("sha256", None) == digest_of(manifest) and manifest.items() >= _HEADER.items()
        paths = [self.path(key, part) for part in manifest["parts"]] if is_whole else []
        if not all(all_gather_object(is_whole and all(path.is_file() for path in paths), self.group)):
            return None
        matches = file_digests(paths, self.group) == list(manifest["parts"].values())
        return manifest["summary"] if all(all_gather_object(matches, self.group)) else None

    @contextmanager
    def writing(self, key: str) -> Iterator[None]:
        """Around the writing of the parts and `finish`. What a failure or an earlier kill left is removed."""
        with fail_together(self.group):
            self._remove_all_but(self._finished() - {key})
            if is_first(self.group):
                self.folder.mkdir(exist_ok=True)
        try:
            yield
        except Exception:
            self._remove_all_but(self._finished() - {key})
            raise

    def finish(self, key: str, own_parts: list[str], summary: dict[str, Any]) -> None:
        """Each rank passes the parts that it wrote."""
        paths = [self.path(key, part) for part in own_parts]
        with fail_together(self.group):
            for path in paths:
                flush(path)
        own = dict(zip(own_parts, file_digests(paths, self.group), strict=True))
        parts = {part: digest for theirs in all_gather_object(own, self.group) for part, digest in theirs.items()}
        with fail_together(self.group):
            if is_first(self.group):
                manifest = _HEADER | {"parts": parts, "summary": summary}
                write_json(self.path(key, "json"), manifest | {"sha256": digest_of(manifest)})

    @contextmanager
    def replacing(self, undo_on_error: bool) -> Iterator[None]:
        """Only the entries that the block reads or writes remain after it. An error removes none of the others."""
        before = self._finished()
        try:
            yield
        except Exception:
            if undo_on_error:
                self._remove_all_but(before)
            raise
        with suppress(OSError):  # the next start tries again
            self._remove_all_but(self._used)

    def _finished(self) -> set[str]:
        """Only the first rank looks, since it may be removing the folder while another lists it."""
        return {path.stem for path in self.folder.glob("*.json")} if is_first(self.group) else set()

    def _remove_all_but(self, keys: set[str]) -> None:
        if not is_first(self.group) or not self.folder.is_dir():
            return
        own = [
            path for path in self.folder.iterdir() if (name := _OWN_FILE.fullmatch(path.name)) and name[1] not in keys
        ]
        for path in sorted(own, key=lambda path: path.suffix != ".json"):
            path.unlink(missing_ok=True)
        if own and not any(self.folder.iterdir()):
            self.folder.rmdir()
