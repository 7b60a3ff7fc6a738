"""Finds a model's files, in a folder or at one commit on the Hugging Face Hub."""

import json
import os
import re
import socket
from pathlib import Path
from typing import Any

from ep_moe.parallel.collectives import Group, all_gather_object, check_same, fail_together

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
HUB_OPTIONS = ("token", "cache_dir", "local_files_only")  # the `options` below, which go to huggingface_hub

# transformers reads each of these if it is there.
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
)
PROCESSOR_FILES = (
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)


class _UnreachableError(OSError):
    """The Hub gave no answer, so it is unknown whether it has the file."""


def pin_revision(name: str | os.PathLike, revision: str | None, group: Group, **options: Any) -> str | None:
    """The commit from which all ranks read a model on the Hub, or None for a local path. Every rank calls it.

    Without a connection it is the commit in rank 0's cache. A failure raises on all ranks.
    """
    name, host = os.fspath(name), socket.gethostname()
    hosts, are_local = zip(*all_gather_object((host, os.path.exists(name)), group), strict=True)
    if any(are_local):
        with fail_together(group):
            if not os.path.exists(name):
                raise FileNotFoundError(f"'{name}' is not a folder, though rank {are_local.index(True)} reads one")
        return None
    check_same("the model", f"'{name}' at '{revision or 'main'}'", group)
    # One rank asks for each host, so that each host's cache can resolve the name offline.
    asks = hosts.index(host) == (0 if group is None else group.rank())
    with fail_together(group):
        commit = _resolve(name, revision, **options) if asks else ""
    commit = all_gather_object(commit, group)[0]
    with fail_together(group):
        if asks:
            _download_optional_files(name, commit, **options)
    return commit


def model_file(name: str, filename: str, revision: str | None = None, **options: Any) -> Path | None:
    """A file of a folder or of a model on the Hub, or None if it has no such file. A failed download raises."""
    from huggingface_hub import is_offline_mode

    try:
        return _find(name, filename, revision, **options)
    except _UnreachableError:
        if not (is_offline_mode() or options.get("local_files_only")):
            raise
        return None


def weight_files(name: str, revision: str | None = None, **options: Any) -> list[Path]:
    """The safetensors files of a folder, or of one commit of a model on the Hub, which are downloaded if need be."""
    if not os.path.isdir(name):
        revision = _resolve(name, revision, **options)
    try:
        if single := _find(name, SINGLE_FILE, revision, **options):
            return [single]
    except _UnreachableError:
        if not _is_cached(name, INDEX, revision, **options):
            raise
    if not (index := _find(name, INDEX, revision, **options)):
        raise FileNotFoundError(f"'{name}' has neither {SINGLE_FILE} nor {INDEX}: pickled weights are not read")
    try:
        filenames = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise ValueError(f"'{index}' is truncated or damaged: {error!r}") from error
    files = []
    for filename in filenames:
        if not (path := _find(name, filename, revision, **options)):
            raise FileNotFoundError(f"'{name}' lacks {filename}, which its {INDEX} lists")
        files.append(path)
    return files


def _resolve(name: str, revision: str | None, **options: Any) -> str:
    if _is_commit(revision):
        return str(revision)
    for filename in ("config.json", "tokenizer_config.json", "tokenizer.json"):  # it may be a tokenizer alone
        if path := _find(name, filename, revision, **options):
            return path.parent.name  # the cache keeps it as snapshots/COMMIT/FILENAME
    raise FileNotFoundError(f"'{name}' on the Hub has no config.json")


def _download_optional_files(name: str, commit: str, **options: Any) -> None:
    """If one failed to download, transformers would go on silently, with other stop tokens or no chat template."""
    try:
        for filename in dict.fromkeys(("generation_config.json", *TOKENIZER_FILES, *PROCESSOR_FILES)):
            model_file(name, filename, commit, **options)
    except _UnreachableError:
        # `hf download` fills the cache without a record of the files that a model lacks.
        if not any(_is_cached(name, filename, commit, **options) for filename in (SINGLE_FILE, INDEX)):
            raise


def _find(name: str, filename: str, revision: str | None, **options: Any) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if os.path.isdir(name):
        return path if (path := Path(name, filename)).is_file() else None
    try:
        # A commit never changes, so the cache also knows which files it lacks.
        known = _is_commit(revision) and try_to_load_from_cache(name, filename, options.get("cache_dir"), revision)
        if known:
            return Path(known) if isinstance(known, str) else None
        return Path(hf_hub_download(name, filename, revision=revision, **options))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.HFValidationError as error:
        raise FileNotFoundError(f"'{name}' is neither a folder nor the name of a model on the Hub") from error
    except Exception as error:  # its HTTP client's errors come through too
        # Where the cache cannot help, the client puts a general error around the real one.
        is_wrapped = isinstance(error, errors.LocalEntryNotFoundError)
        cause = (error.__cause__ or error) if is_wrapped else error
        if type(cause) is errors.HfHubHTTPError and cause.response.status_code == 404 and _is_commit(revision):
            return None  # a mirror's answer, without the Hub's header that says what is missing
        kind = _UnreachableError if is_wrapped and not isinstance(cause, errors.HfHubHTTPError) else OSError
        reason = " ".join(str(cause).split()) or type(cause).__name__
        raise kind(f"'{name}' is not a folder, and its {filename} could not be downloaded: {reason}") from error


def _is_cached(name: str, filename: str, revision: str | None, **options: Any) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, filename, options.get("cache_dir"), revision), str)


def _is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None
