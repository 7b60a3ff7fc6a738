"""Reads what a run of `ep-moe train` starts from, and checks it against the model, the other ranks and a stored run."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

import ep_moe
from ep_moe.cli.errors import CommandError, describe, failing_as
from ep_moe.cli.job import Job
from ep_moe.cli.loading import load_tokenizer, read_config
from ep_moe.cli.train.options import BackendName, Options
from ep_moe.hf.hub import pin_revision
from ep_moe.hf.integrity import model_digest, tokenizer_digest
from ep_moe.hf.routers import selection_biases
from ep_moe.models.settings import longest_sequence
from ep_moe.parallel.collectives import check_same, world_group
from ep_moe.parallel.digests import digest_of, file_digests
from ep_moe.parallel.meshes import check_ep_size
from ep_moe.sharding.split import check_even, find_experts
from ep_moe.trainer.data.checksum_v1 import checksum_v1
from ep_moe.trainer.data.corpus import Corpus, open_corpus
from ep_moe.trainer.data.encoding import Encoder
from ep_moe.trainer.data.packing import Sequences, hold_out
from ep_moe.trainer.folder import EVAL_TOKENS, MODEL, TOKENS, Run
from ep_moe.trainer.loop import Hyperparameters
from ep_moe.training.pretrained import skeleton

_COMPARED_BY_CONTENT = ("model", "data", "tokenizer", "eval_data", "deepspeed_config")  # hosts may differ in paths


@dataclass(frozen=True)
class Inputs:
    revision: str | None
    config: Any
    skeleton: Any  # the model on the meta device
    tokenizer: Any
    dtype: str
    deepspeed_config: dict[str, Any]


@dataclass(frozen=True)
class Data:
    corpus: Corpus
    sequences: Sequences
    held_out: Sequences
    digest: str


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
        _check_same_content("MODEL", options.pretrains, job)
        revision = None if options.pretrains else pin_revision(options.model, None, world_group())
    with exit_on_error(job):
        config = read_config(options.model, is_file=options.pretrains, revision=revision)
        _check_options(options, model := skeleton(config), job)
        source = str(Path(options.model).parent) if options.pretrains else options.model
        tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else load_tokenizer(source, revision)
        with failing_as(f"cannot read the DeepSpeed config '{options.deepspeed_config}'"):
            deepspeed = dict(json.loads(options.deepspeed_config.read_bytes())) if options.deepspeed_config else {}
    with exit_on_error(job):
        _check_same_content("the config of MODEL", config.to_diff_dict(), job)
        _check_same_content("the tokenizer", tokenizer_digest(tokenizer), job)
        _check_same_content("--deepspeed-config", deepspeed, job)
        for name, paths in (("DATA", options.data), ("--eval-data", options.eval_data or [])):
            _check_same_content(name, file_digests(paths, world_group()), job)
    dtype = options.dtype.value if options.dtype else "bfloat16" if job.device.type == "cuda" else "float32"
    return Inputs(revision, config, model, tokenizer, dtype, deepspeed)


def read_data(options: Options, inputs: Inputs, started: datetime, stack: ExitStack) -> Data:
    """Tokenize and pack the data. The tokens stay in the output folder until `stack` closes."""
    encoder, vocab_size = Encoder(inputs.tokenizer, started), inputs.config.get_text_config().vocab_size

    def read(paths: list[Path], name: str) -> Corpus:
        scratch = options.output / name
        return stack.enter_context(open_corpus(paths, encoder, options.seq_len, vocab_size, scratch, world_group()))

    corpus = eval_corpus = read(options.data, TOKENS)
    kept, held = hold_out(len(corpus.chunks), 0 if options.eval_data else options.eval_fraction, options.seed)
    digest = digest_of([corpus.digest, len(held)])
    if options.eval_data:
        eval_corpus = read(options.eval_data, EVAL_TOKENS)
        held = np.arange(len(eval_corpus.chunks))
    packing = (options.seq_len, options.seed)
    return Data(corpus, Sequences(corpus, kept, *packing), Sequences(eval_corpus, held, *packing), digest)


def resolve_run(
    options: Options, inputs: Inputs, data: Data, stored: Run | None, started: datetime, job: Job
) -> tuple[Run, Hyperparameters]:
    """Fill in the unset options, and check that a `stored` run agrees. The weights are hashed last, as that is slow."""
    text_config, identity = inputs.config.get_text_config(), {"data": data.digest}
    if stored is None:
        # transformers' balancing loss is top_k where ours is 1, so the config's weight is top_k times as strong.
        weight = getattr(text_config, "router_aux_loss_coef", None)
        aux_loss = 0.01 if weight is None else weight * text_config.num_experts_per_tok
        defaults = {"sequences": len(data.sequences), "aux_loss": aux_loss}
    elif stored.defaults is None:
        defaults, identity = _as_version_1(options, inputs, started)
    else:
        defaults = stored.defaults
    hparams = _hyperparameters(options, inputs.skeleton, defaults)
    settings = asdict(hparams) | {"dtype": inputs.dtype, "backend": options.backend}
    if options.backend == BackendName.deepspeed:  # its checkpoints load only in the layout that saved them
        settings |= {
            "DeepSpeed ranks": job.world,
            "DeepSpeed ep_size": options.ep_size or job.world,
            "ZeRO stage": inputs.deepspeed_config.get("zero_optimization", {"stage": 2}).get("stage", 0),
        }
    if stored:
        stored.check_unchanged(options.output, identity)
        stored.check_unchanged(options.output, settings)
    model = model_digest(options.model, inputs.revision, world_group())
    _check_same_content("MODEL", model, job)
    if stored and stored.defaults is not None:
        stored.check_unchanged(options.output, {"model": model})
    settings |= {"data": data.digest, "model": model}
    return Run(started, settings, defaults, stored.exported if stored else None), hparams


def _hyperparameters(options: Options, skeleton: Any, defaults: dict[str, Any]) -> Hyperparameters:
    """`defaults` has the number of sequences and the family's balancing weight. LoRA does no balancing by default."""
    lora, has_biases = options.lora_rank is not None, bool(selection_biases(skeleton))
    unset: Any = {
        "steps": math.ceil(options.epochs * defaults["sequences"] / options.batch_size),
        "lr": 3e-4 if lora or options.pretrains else 2e-5,
        "aux_loss": 0.0 if lora or has_biases else defaults["aux_loss"],
        "bias_rate": 1e-3 if has_biases and not lora else 0.0,
    }
    given = {field.name: getattr(options, field.name) for field in fields(Hyperparameters)}
    return Hyperparameters(**{name: unset.get(name) if value is None else value for name, value in given.items()})


def _as_version_1(options: Options, inputs: Inputs, started: datetime) -> tuple[dict[str, Any], dict[str, Any]]:
    """The defaults that a run file of version 1 was made with, and how it identifies the data and the model."""
    fraction = 0 if options.eval_data else options.eval_fraction
    checksum, sequences = checksum_v1(options.data, inputs.tokenizer, started, options.seq_len, fraction, options.seed)
    weight = getattr(inputs.config.get_text_config(), "router_aux_loss_coef", 0.01)
    name = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    return {"sequences": sequences, "aux_loss": weight}, {"data_checksum": checksum, "model": name}


def _check_options(options: Options, skeleton: Any, job: Job) -> None:
    config, multiple = skeleton.config.get_text_config(), options.micro_batch_size * job.world
    if options.batch_size % multiple:
        raise ValueError(
            f"--batch-size is {options.batch_size}, expected a multiple of {multiple}, "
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


def _check_same_content(name: str, content: object, job: Job) -> None:
    """Unlike `check_same`, it does not print the values, which are digests or whole configs."""
    first, *others = job.gather(content)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise ValueError(f"{name} differs between rank 0 and rank {rank}: all ranks need the same")
