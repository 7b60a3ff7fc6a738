"""Reads the model's config and tokenizer for `ep-moe train`, and checks the options against them and all ranks."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import ep_moe
from ep_moe.cli.errors import CommandError, describe, failing_as
from ep_moe.cli.job import Job
from ep_moe.cli.loading import load_tokenizer, read_config
from ep_moe.cli.train.options import BackendName, Options, lora_targets
from ep_moe.hf.context.support import check_splittable
from ep_moe.hf.hub import pin_revision
from ep_moe.hf.integrity import tokenizer_digest
from ep_moe.hf.routers import selection_biases
from ep_moe.models.settings import longest_sequence
from ep_moe.parallel.collectives import check_same, world_group
from ep_moe.parallel.meshes import check_cp_size, check_ep_size
from ep_moe.parallel.nodes import check_node_size
from ep_moe.sharding.split import check_even, find_experts
from ep_moe.trainer.folder import MODEL
from ep_moe.training.adapters.targets import Modules
from ep_moe.training.pretrained import checked_quantization, skeleton

# Hosts may differ in these paths.
_COMPARED_BY_CONTENT = ("model", "data", "tokenizer", "eval_data", "deepspeed_config", "config")


@dataclass(frozen=True)
class Inputs:
    revision: str | None
    config: Any
    skeleton: Any  # the model on the meta device
    tokenizer: Any
    dtype: str
    deepspeed_config: dict[str, Any]
    packed: str | None  # the format in which the experts stay


@contextmanager
def exit_on_error(job: Job) -> Iterator[None]:
    """Like `job.together`, and also for the errors with which the library reports a mistake in the user's input."""
    with job.together():
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            raise CommandError(describe(error)) from error


def read_inputs(options: Options, job: Job) -> Inputs:
    """Everything that is quick to read. It must be the same on all ranks."""
    with exit_on_error(job):
        for name, value in vars(options).items():
            if name not in _COMPARED_BY_CONTENT:
                check_same(f"--{name.replace('_', '-')}", value, world_group())
        check_same_content("MODEL", options.pretrains, job)
        revision = None if options.pretrains else pin_revision(options.model, None, world_group())
    with exit_on_error(job):
        config = read_config(options.model, is_file=options.pretrains, revision=revision)
        packed = _packed_format(options, config)
        _check_options(options, model := skeleton(config), job)
        source = str(Path(options.model).parent) if options.pretrains else options.model
        tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else load_tokenizer(source, revision)
        with failing_as(f"cannot read the DeepSpeed config '{options.deepspeed_config}'"):
            deepspeed = dict(json.loads(options.deepspeed_config.read_bytes())) if options.deepspeed_config else {}
    with exit_on_error(job):
        check_same_content("the config of MODEL", config.to_diff_dict(), job)
        check_same_content("the tokenizer", tokenizer_digest(tokenizer), job)
        check_same_content("--deepspeed-config", deepspeed, job)
    with exit_on_error(job):
        return Inputs(revision, config, model, tokenizer, _dtype_of(options, job.device), deepspeed, packed)


def _dtype_of(options: Options, device: torch.device) -> str:
    if options.dtype is None:
        return "bfloat16" if device.type == "cuda" or not options.master_weights else "float32"
    if options.dtype.value == "float32" and not options.master_weights:
        raise ValueError("--no-master-weights needs --dtype bfloat16")
    return options.dtype.value


def _packed_format(options: Options, config: Any) -> str | None:
    chosen = options.quantize and options.quantize.value
    stored = checked_quantization(config, chosen, options.dequantize)
    if stored and options.pretrains:
        raise ValueError("the config has a quantization_config: remove it to pre-train")
    if (stored or chosen) and options.backend == BackendName.deepspeed:
        raise ValueError("--backend deepspeed takes no quantised checkpoint and no --quantize: use --backend fsdp")
    if stored is None or options.dequantize:
        return chosen
    if options.lora_rank is None and not options.dry_run:
        raise ValueError(
            f"MODEL is in {stored.format}, and stays frozen: add --lora-rank, or --dequantize to train all weights"
        )
    return stored.format.lower()


def _check_options(options: Options, skeleton: Any, job: Job) -> None:
    tries_data = options.dry_run and job.world == 1  # one process may try the data of a larger job
    if not tries_data:
        check_cp_size(options.cp_size, job.world)
    if options.cp_size > 1:
        check_splittable(skeleton, options.cp_size)
    multiple = options.micro_batch_size * (options.least_ranks if tries_data else job.world) // options.cp_size
    if options.batch_size % multiple:
        raise ValueError(
            f"--batch-size is {options.batch_size}, expected a multiple of {multiple}, "
            f"which is the number of ranks times --micro-batch-size{', over --cp-size' * (options.cp_size > 1)}"
        )
    check_length(options.seq_len, skeleton.config)
    if options.output and Path(options.model).resolve() == (options.output / MODEL).resolve():
        raise ValueError("the export would overwrite MODEL: choose another --output")
    if not tries_data:
        check_ep_size(options.ep_size or job.world, job.world)
        check_node_size(options.node_size, None)
    for experts in find_experts(ep_moe.track_routing(skeleton)).values():
        check_even(len(experts.down_proj), options.ep_size or job.world)
    if options.spare_slots and options.backend == BackendName.deepspeed:
        raise ValueError("--backend deepspeed takes no --spare-slots: use --backend fsdp")
    if options.lora_targets is not None:
        Modules(skeleton).select(lora_targets(options.lora_targets))
    if options.wandb_project is not None and job.rank == 0 and not find_spec("wandb"):
        raise ValueError("--wandb-project needs wandb: install ep-moe with its `wandb` extra")
    if options.bias_rate and not selection_biases(skeleton):
        raise ValueError(f"--bias-rate needs routers with a selection bias, which {skeleton.config.model_type} lacks")


def check_length(seq_len: int, config: Any) -> None:
    text = config.get_text_config()
    if getattr(text, "max_position_embeddings", None) and seq_len > (limit := longest_sequence(text)):
        raise ValueError(
            f"--seq-len is {seq_len}, past the {limit} positions that the model's max_position_embeddings "
            "and RoPE scaling give"
        )


def check_same_content(name: str, content: object, job: Job) -> None:
    """Unlike `check_same`, it does not print the values, which are digests or whole configs."""
    first, *others = job.gather(content)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise ValueError(f"{name} differs between rank 0 and rank {rank}: all ranks need the same")
