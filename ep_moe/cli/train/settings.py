"""From the options of `ep-moe train` to the settings of a run, which must fit the model and agree on all ranks."""

import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import ep_moe
from ep_moe.cli.errors import failing_as
from ep_moe.cli.job import Job
from ep_moe.cli.train.options import BackendName, Options
from ep_moe.hf.routers import selection_biases
from ep_moe.models.settings import longest_sequence
from ep_moe.parallel.collectives import check_same, world_group
from ep_moe.parallel.meshes import check_ep_size
from ep_moe.sharding.find import find_experts
from ep_moe.sharding.split import check_even
from ep_moe.trainer.folder import MODEL
from ep_moe.trainer.recipe import Recipe

_COMPARED_BY_CONTENT = ("model", "data", "tokenizer", "eval_data", "deepspeed_config")


def check_same_options(options: Options) -> None:
    for name, value in vars(options).items():
        if name not in _COMPARED_BY_CONTENT:
            check_same(f"--{name.replace('_', '-')}", value, world_group())


def check_same_content(name: str, digest: object, job: Job) -> None:
    first, *others = job.gather(digest)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise ValueError(f"{name} differs between rank 0 and rank {rank}: all ranks need the same")


def check_fit(options: Options, skeleton: Any, job: Job) -> None:
    config, together = skeleton.config.get_text_config(), options.micro_batch_size * job.world
    if options.batch_size % together:
        raise ValueError(
            f"--batch-size is {options.batch_size}, expected a multiple of {together}, "
            "which is the number of ranks times --micro-batch-size"
        )
    if getattr(config, "max_position_embeddings", None) and options.seq_len > (limit := longest_sequence(config)):
        raise ValueError(
            f"--seq-len is {options.seq_len}, past the {limit} positions that the model's max_position_embeddings "
            "and RoPE scaling give"
        )
    if Path(options.model).resolve() == (options.output / MODEL).resolve():
        raise ValueError("the export would overwrite MODEL: choose another --output")
    check_ep_size(options.ep_size or job.world, job.world)
    for experts in find_experts(ep_moe.track_routing(skeleton)).values():
        check_even(len(experts.down_proj), options.ep_size or job.world)
    if options.bias_rate and not selection_biases(skeleton):
        raise ValueError(f"--bias-rate needs routers with a selection bias, which {skeleton.config.model_type} lacks")


def read_deepspeed_config(path: Path | None) -> dict[str, Any]:
    with failing_as(f"cannot read the DeepSpeed config '{path}'"):
        return {} if path is None else dict(json.loads(path.read_bytes()))


def family_aux_weight(config: Any) -> float:
    """transformers' balancing loss is K where ours is 1, so the config's weight is K times as strong."""
    text = config.get_text_config()
    weight = getattr(text, "router_aux_loss_coef", None)
    return 0.01 if weight is None else weight * text.num_experts_per_tok


def recipe_of(options: Options, skeleton: Any, defaults: dict[str, Any]) -> Recipe:
    """`defaults` has the number of sequences and the family's balancing weight. LoRA leaves the balance alone."""
    lora, has_biases = options.lora_rank is not None, bool(selection_biases(skeleton))
    unset: Any = {
        "steps": math.ceil(options.epochs * defaults["sequences"] / options.batch_size),
        "lr": 3e-4 if lora or options.pretrains else 2e-5,
        "aux_loss": 0.0 if lora or has_biases else defaults["aux_loss"],
        "bias_rate": 1e-3 if has_biases and not lora else 0.0,
    }
    given = {field.name: getattr(options, field.name) for field in fields(Recipe)}
    return Recipe(**{name: unset.get(name) if value is None else value for name, value in given.items()})


def settings_of(
    options: Options, recipe: Recipe, dtype: str, deepspeed_config: dict[str, Any], job: Job
) -> dict[str, Any]:
    """What the checkpoint depends on, beside the model and the data."""
    settings = asdict(recipe) | {"dtype": dtype, "backend": options.backend}
    if options.backend == BackendName.deepspeed:
        settings |= {
            "DeepSpeed ranks": job.world,
            "DeepSpeed ep_size": options.ep_size or job.world,
            "ZeRO stage": deepspeed_config.get("zero_optimization", {"stage": 2}).get("stage", 0),
        }
    return settings
