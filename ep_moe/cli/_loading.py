"""Loads a transformers model for `generate`. It runs no code from the model's files and reads no pickles."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ep_moe.cli._job import CommandError, Job
from ep_moe.integrations.sharding import shard_experts
from ep_moe.integrations.transformers import is_experts


def read_config(name: str) -> Any:
    """The model's config, once it is known to describe a language model whose experts we can split."""
    folder = Path(name)
    if folder.is_file():
        raise CommandError(f"the model '{name}' is a file: give the folder that holds config.json and the weights")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise CommandError(f"the model folder '{name}' has no config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        missing = isinstance(error, OSError) and not folder.is_dir()
        what = "is not a folder, and cannot be fetched from the Hugging Face Hub" if missing else "cannot be loaded"
        raise CommandError(f"the model '{name}' {what}: {_first_line(error)}") from error

    if getattr(config, "quantization_config", None):
        raise CommandError(f"the model '{name}' is quantised: use a bfloat16, float16 or float32 checkpoint")
    with _failing_as(f"the model '{name}' is not a causal language model"), torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    if not any(is_experts(module) for module in skeleton.modules()):
        raise CommandError(
            f"the model '{name}' ({config.model_type}) has no experts that use transformers' experts interface"
        )
    return config


def load_tokenizer(name: str) -> Any:
    with _failing_as(f"cannot load the tokenizer of '{name}'"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Without tokenizer files, transformers builds one that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise CommandError(f"the model '{name}' has no tokenizer files")
    return tokenizer


def load_model(name: str, config: Any, dtype: str, job: Job) -> Any:
    """The model on this rank's device, with this rank's share of the experts."""
    if job.rank > 0:
        transformers.logging.disable_progress_bar()
    with _failing_as(f"cannot load the weights of '{name}'"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
    if mismatched := sorted(report["mismatched_keys"]):
        tensor, stored, expected = mismatched[0]
        raise CommandError(f"{tensor} in '{name}' has shape {tuple(stored)}, but config.json gives {tuple(expected)}")
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise CommandError(f"the checkpoint of '{name}' lacks {len(missing)} tensors, such as {missing[0]}")
    with _failing_as(f"cannot split the experts of '{name}'"):
        shard_experts(model)
    return model.to(job.device)


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise CommandError(f"{what}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
