"""Loads a model for a command. It runs no code from the model's files and reads no pickles."""

from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.utils import validate_repo_id

from ep_moe.cli.errors import CommandError, describe, failing_as
from ep_moe.cli.job import Job
from ep_moe.engine import Engine
from ep_moe.hf.compat import model_class
from ep_moe.hf.configs import load_config
from ep_moe.hf.experts import is_experts
from ep_moe.hf.fusion.shared_expert import overlap_shared_experts
from ep_moe.hf.hub import pin_revision, weight_files
from ep_moe.hf.quantization import quantization_of, without_quantization
from ep_moe.models.decoder import Decoder
from ep_moe.models.families import build_model
from ep_moe.models.loading.checkpoint import read_settings, read_vocabulary
from ep_moe.models.loading.loader import open_checkpoint
from ep_moe.models.loading.vocabulary import Vocabulary, try_tokenizer
from ep_moe.models.settings import UnsupportedModelError
from ep_moe.parallel.collectives import world_group
from ep_moe.sharding.inference import InferenceDispatcher, keep_local_experts
from ep_moe.sharding.split import plan_splits
from ep_moe.training.pretrained import auto_class

_PASS_A_TOKENIZER = "give --tokenizer a folder or a Hub name that has a tokenizer.json"


class TextModel(NamedTuple):
    """All of a model but its weights."""

    config: Any
    vocabulary: Vocabulary
    why_no_engine: str | None  # if only transformers can run it


def pin(name: str, revision: str | None, job: Job) -> str | None:
    """The commit from which all ranks read a name on the Hub, or None for a path. Call it outside `job.together`."""
    with job.together():
        if not Path(name).exists():
            with failing_as(f"'{name}' is not a folder, nor a name on the Hugging Face Hub"):
                validate_repo_id(name)
    with job.together(), failing_as(f"cannot load '{name}'"):
        commit = pin_revision(name, revision, world_group())
    return commit


def read_config(name: str, *, is_file: bool = False, revision: str | None = None) -> Any:
    """The model's config, once it is known to describe a language model whose experts we can split."""
    with _finding(name, is_file):
        config = load_config(name, revision)
    if not _is_language_model(config):
        raise CommandError(f"the model '{name}' ({config.model_type}) is not a causal language model")
    with failing_as(f"the model '{name}' cannot be built"), torch.device("meta"):
        skeleton = auto_class(config).from_config(without_quantization(config), trust_remote_code=False)
    counts = [len(module.down_proj) for module in skeleton.modules() if is_experts(module)]
    if not counts:
        raise CommandError(
            f"the model '{name}' ({config.model_type}) has no experts that use transformers' experts interface"
        )
    top_k = getattr(config.get_text_config(), "num_experts_per_tok", None)
    if isinstance(top_k, int) and top_k < 1:
        raise CommandError(f"the model '{name}' has num_experts_per_tok {top_k}, expected at least 1")
    if isinstance(top_k, int) and top_k > min(counts):
        raise CommandError(f"the model '{name}' has num_experts_per_tok {top_k}, but only {min(counts)} experts")
    _check_heads(name, vars(config.get_text_config()))
    return config


def _check_heads(name: str, settings: dict[str, Any]) -> None:
    heads, key_heads = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    is_grouped = not settings.get("kv_lora_rank")  # MLA has a key for each query head, whatever the config says
    if is_grouped and isinstance(heads, int) and isinstance(key_heads, int) and key_heads and heads % key_heads:
        raise CommandError(
            f"the model '{name}' has num_key_value_heads {key_heads}, which does not divide num_attention_heads {heads}"
        )


def read_for_generation(name: str, revision: str | None, tokenizer: Any = None) -> TextModel:
    with _finding(name, is_file=Path(name).is_file() and name.lower().endswith(".gguf")):
        try:
            checkpoint = open_checkpoint(name, revision)
            build_model(checkpoint.config)
            model, reason = TextModel(checkpoint.config, checkpoint.vocabulary(tokenizer), None), None
        except UnsupportedModelError as error:
            reason = str(error)
    if reason is not None:
        settings = {} if Path(name).is_file() else read_settings(name, revision)
        if method := _quantisation(settings) if settings else "GGUF":
            family = f" ({settings['model_type']})" if "model_type" in settings else ""
            raise CommandError(f"the model '{name}'{family} is quantised by {method}, which needs the Engine: {reason}")
        config = read_config(name, revision=revision)
        if not issubclass(model_class(auto_class(config), config), transformers.GenerationMixin):
            raise CommandError(f"the model '{name}' ({config.model_type}) does not generate a token at a time")
        with _finding(name, is_file=False):
            model = TextModel(config, read_vocabulary(name, revision, config, tokenizer), reason)
    if model.vocabulary.tokenizer is None:
        raise CommandError(f"the model '{name}' {model.vocabulary.why_no_tokenizer}: {_PASS_A_TOKENIZER}")
    return model


def read_skeleton(name: str) -> tuple[Decoder, str | None]:
    """The Engine's model on the meta device, from the config alone, and the format of its checkpoint if quantised."""
    with _finding(name, is_file=False):
        config = open_checkpoint(name).config
        quantization = quantization_of(config)
        return build_model(config), quantization.format if quantization else None


def load_engine(name: str, dtype: str, job: Job, **options: Any) -> Engine:
    with failing_as(f"cannot load the weights of '{name}'"):
        chosen = None if dtype == "auto" else getattr(torch, dtype)
        return Engine.from_pretrained(name, dtype=chosen, device=job.device, **options)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    with failing_as(f"cannot load the tokenizer of '{name}'"):
        tokenizer, problem = try_tokenizer(name, revision)
    if tokenizer is None:
        raise CommandError(f"the model '{name}' {problem}: {_PASS_A_TOKENIZER}")
    return tokenizer


def load_model(name: str, config: Any, dtype: str, job: Job, revision: str | None, node_size: int | None = None) -> Any:
    """The model on this rank's device, with this rank's experts only."""
    model = load_whole_model(name, config, dtype, job, revision)
    with failing_as(f"cannot split the experts of '{name}'"):
        # No collective: another rank may have failed to load.
        splits = plan_splits(model, lambda experts: InferenceDispatcher(experts, node_size=node_size))
        keep_local_experts(splits)
        overlap_shared_experts(model)
    return model.to(job.device)


def load_whole_model(name: str, config: Any, dtype: str, job: Job, revision: str | None = None) -> Any:
    """On the host."""
    if job.rank > 0:
        transformers.logging.disable_progress_bar()
    with failing_as(f"cannot load the weights of '{name}'"):
        weight_files(name, revision)  # transformers would report a failed download as a missing file
        model, report = auto_class(config).from_pretrained(
            name,
            revision=revision,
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
    return model


def _is_language_model(config: Any) -> bool:
    try:
        return bool(model_class(auto_class(config), config))
    except KeyError:
        return False


def _quantisation(settings: dict[str, Any]) -> str | None:
    """The method that the contents of a config.json name. A multimodal one may do so for its text model alone."""
    found = settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")
    return str(found.get("quant_method") or "an unnamed method") if found else None


@contextmanager
def _finding(name: str, is_file: bool) -> Iterator[None]:
    """Around the reading of a config."""
    folder = Path(name)
    if is_file and not folder.is_file():
        raise CommandError(f"the config file '{name}' does not exist")
    if folder.is_file() and not is_file:
        raise CommandError(f"the model '{name}' is a file: give the folder that holds config.json and the weights")
    if folder.is_dir() and not (folder / "config.json").is_file():
        raise CommandError(f"the model folder '{name}' has no config.json")
    try:
        yield
    except Exception as error:
        missing = isinstance(error, OSError) and not folder.exists()
        what = "is not a folder, and cannot be fetched from the Hugging Face Hub" if missing else "cannot be loaded"
        # transformers says only that the file is not valid.
        why = f" ({error.__context__})" if isinstance(error.__context__, JSONDecodeError | UnicodeDecodeError) else ""
        raise CommandError(f"the model '{name}' {what}: {describe(error)}{why}") from error
