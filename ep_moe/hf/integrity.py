"""Checks a model's files by their content: that all ranks have the same, and that an export matches its manifest."""

import json
import zlib
from pathlib import Path
from typing import Any

from ep_moe._utils.files import check_format, read_json
from ep_moe.hf.files import checksum, open_tensors
from ep_moe.hf.hub import INDEX, model_file, weight_files
from ep_moe.parallel.collectives import Group, all_gather_object, fail_together
from ep_moe.parallel.digests import digest_of, file_digests, file_identity

MANIFEST = "ep_moe_export.json"  # the checksums of an export's files
FORMAT, VERSION = "ep_moe export", 1


def model_digest(name: str, revision: str | None, group: Group) -> str:
    """Covers a model's config and weights, which are downloaded if need be, or else one GGUF or config file."""
    with fail_together(group):
        paths = _model_files(name, revision)
    return digest_of(file_digests(paths, group))


def check_same_model(name: str, revision: str | None, group: Group) -> None:
    """Refuse ranks whose models differ. No weights are read if all have one Hub commit, or see the very same files."""
    if all(commit is not None and commit == revision for commit in all_gather_object(revision, group)):
        return
    with fail_together(group):
        identities = [file_identity(path) for path in _model_files(name, revision)]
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


def file_checksum(path: Path) -> int:
    if path.suffix != ".safetensors":
        return zlib.crc32(path.read_bytes())
    with open_tensors(path) as file:
        return checksum({key: file.get_tensor(key) for key in file.keys()})  # noqa: SIM118 (it is no dict)


def check_export(folder: Path, group: Group) -> None:
    """If `folder` holds an export, compare its weights with their checksums. The ranks share the reading."""
    with fail_together(group):
        known = read_manifest(folder)
        if not (folder / INDEX).is_file() or file_checksum(folder / INDEX) != known.get(INDEX):
            known = {}  # something else has since saved a model here
    shards = [name for name in known if name.endswith(".safetensors")]
    readers = [rank for rank, theirs in enumerate(all_gather_object(shards, group)) if theirs == shards]
    with fail_together(group):
        for name in shards[readers.index(0 if group is None else group.rank()) :: len(readers)]:
            if file_checksum(folder / name) != known[name]:
                raise ValueError(
                    f"'{folder / name}' has changed since its export: if that was meant, delete {MANIFEST} beside it"
                )


def read_manifest(folder: Path) -> dict[str, int]:
    """The checksums by file name. Empty if there is no usable manifest, and raises for one of a newer version."""
    try:
        content = read_json(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}
    except ValueError:
        return {}  # a damaged manifest must not stop the export that repairs the folder
    if content.get("format") != FORMAT:
        return {}
    check_format(folder / MANIFEST, content, FORMAT, VERSION)
    return {name: known for name, known in content.get("checksums", {}).items() if is_inside(name)}


def is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _model_files(name: str, revision: str | None) -> list[Path]:
    if Path(name).is_file():
        return [Path(name)]
    return [model_file(name, "config.json", revision) or Path(name, "config.json"), *weight_files(name, revision)]
