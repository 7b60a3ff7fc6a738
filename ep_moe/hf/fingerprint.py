"""Identifies models and tokenizers by their content, to compare them between ranks and between runs."""

import json
from pathlib import Path
from typing import Any

from ep_moe.hf.hub import model_file, weight_files
from ep_moe.parallel.collectives import Group, all_gather_object, fail_together
from ep_moe.parallel.digests import digest_of, file_digests, file_identity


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


def _model_files(name: str, revision: str | None) -> list[Path]:
    if Path(name).is_file():
        return [Path(name)]
    return [model_file(name, "config.json", revision) or Path(name, "config.json"), *weight_files(name, revision)]
