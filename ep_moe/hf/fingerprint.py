"""Knows files, models and tokenizers by their content, whatever their names."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ep_moe.hf.hub import model_file, weight_files
from ep_moe.parallel.collectives import Group, all_gather_object, fail_together

_READERS = 8  # threads on each rank: one hashes more slowly than a disk reads


def file_digests(paths: Sequence[Path], group: Group) -> list[str]:
    """The SHA-256 of each of this rank's files. Every rank calls it, and a file that several see is read by one."""
    with fail_together(group):
        identities = [_identity(path) for path in paths]
    seen_by = defaultdict(list)
    for rank, theirs in enumerate(all_gather_object(identities, group)):
        for identity in dict.fromkeys(theirs):
            seen_by[identity].append(rank)
    readers = {identity: ranks[turn % len(ranks)] for turn, (identity, ranks) in enumerate(seen_by.items())}
    me = 0 if group is None else group.rank()
    own = {identity: path for identity, path in zip(identities, paths, strict=True) if readers[identity] == me}
    with fail_together(group), ThreadPoolExecutor(_READERS) as pool:
        found = dict(zip(own, pool.map(_sha256, own.values()), strict=True))
    known = {identity: digest for share in all_gather_object(found, group) for identity, digest in share.items()}
    return [known[identity] for identity in identities]


def model_digest(name: str, revision: str | None, group: Group) -> str:
    """Of the config and the weights of a folder or Hub model, which is downloaded, or of a GGUF or config file."""
    with fail_together(group):
        paths = _model_files(name, revision)
    return digest_of(file_digests(paths, group))


def check_same_model(name: str, revision: str | None, group: Group) -> None:
    """Refuse ranks whose models differ. No weights are read if all have one Hub commit, or see the very same files."""
    if all(commit is not None and commit == revision for commit in all_gather_object(revision, group)):
        return
    with fail_together(group):
        identities = [_identity(path) for path in _model_files(name, revision)]
    if all(theirs == identities for theirs in all_gather_object(identities, group)):
        return
    models = all_gather_object((name, model_digest(name, revision, group)), group)
    for rank, (other, digest) in enumerate(models):
        if digest != models[0][1]:
            raise ValueError(f"the model '{other}' on rank {rank} differs from '{models[0][0]}' on rank 0")


def tokenizer_digest(tokenizer: Any) -> str:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = tokenizer.get_vocab() if backend is None else json.loads(backend.to_str())
    return digest_of([rules, tokenizer.chat_template, tokenizer.special_tokens_map])


def digest_of(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _model_files(name: str, revision: str | None) -> list[Path]:
    if Path(name).is_file():
        return [Path(name)]
    return [model_file(name, "config.json", revision) or Path(name, "config.json"), *weight_files(name, revision)]


def _identity(path: Path) -> tuple[str | int, ...]:
    """Equal on the machines that share a file system, which the device's number is not."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    status = path.stat()
    return path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
