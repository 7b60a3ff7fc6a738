"""The course of `ep-moe train`: check the cheap things, read the data, build the model, train and export."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe.cli.errors import naming_mistakes
from ep_moe.cli.job import Job, start_job
from ep_moe.cli.loading import load_tokenizer, load_whole_model, read_config
from ep_moe.cli.terminal import shown
from ep_moe.cli.train.options import BackendName, Options
from ep_moe.cli.train.settings import (
    check_fit,
    check_same_content,
    check_same_options,
    family_aux_weight,
    read_deepspeed_config,
    recipe_of,
    settings_of,
)
from ep_moe.cli.train.steps import take_steps
from ep_moe.hf.compat import model_from_config
from ep_moe.hf.documents import keeps_documents_apart
from ep_moe.hf.fingerprint import model_digest, tokenizer_digest
from ep_moe.hf.hub import pin_revision
from ep_moe.parallel.collectives import world_group
from ep_moe.parallel.digests import digest_of, file_digests
from ep_moe.trainer import folder
from ep_moe.trainer.backends import Backend, DeepSpeed, Fsdp
from ep_moe.trainer.data.checksum_v1 import checksum_v1
from ep_moe.trainer.data.corpus import Corpus, open_corpus
from ep_moe.trainer.data.encoding import Encoder
from ep_moe.trainer.data.packing import Sequences, hold_out
from ep_moe.trainer.folder import Run
from ep_moe.trainer.loop import Trainer
from ep_moe.trainer.recipe import Recipe
from ep_moe.training.pretrained import skeleton


@dataclass(frozen=True)
class _Inputs:
    revision: str | None
    config: Any
    skeleton: Any
    tokenizer: Any
    dtype: str
    deepspeed_config: dict[str, Any]


@dataclass(frozen=True)
class _Data:
    corpus: Corpus
    sequences: Sequences
    held_out: Sequences
    digest: str


def run(options: Options) -> None:
    with start_job(options.device, options.timeout) as job, ExitStack() as stack:
        signal = _run(options, job, stack)
        stack.close()
        job.gather(None)  # torchrun stops every rank as soon as one exits with a signal's status
    if signal:
        raise typer.Exit(128 + signal)


def _run(options: Options, job: Job, stack: ExitStack) -> int:
    """Return the signal that stopped the run, or 0."""
    inputs = _read_inputs(options, job)
    with _together(job):
        stored = stack.enter_context(folder.claim(options.output)) if job.rank == 0 else None
    stored, started = job.gather((stored, stored.started if stored else datetime.now()))[0]
    with _together(job):
        data = _read_data(options, inputs, started, stack)
    with _together(job):
        run, recipe = _settle(options, inputs, data, stored, started, job)
    with _together(job):
        finished = job.rank == 0 and folder.has_whole_export(options.output, run)
    if job.gather(finished)[0]:
        _say(job, f"this run has finished: the model is in {options.output / folder.MODEL}")
        return 0

    with _together(job):
        if stored is None and job.rank == 0:
            run.write(options.output)
    backend = _build(options, inputs, recipe, job)
    with _together(job):
        done = backend.load(options.output / folder.CHECKPOINT) if stored else 0
    if stored and stored.defaults is None:
        run = replace(run, exported={} if done == recipe.steps else None)
        with _together(job):
            if job.rank == 0:
                if run.exported is None:
                    folder.check_no_export(options.output)
                run.write(options.output)
        if "model" not in stored.settings:
            _say(job, "this run did not record its model: the weights come from its checkpoint, whatever MODEL holds")

    resumed = f", resuming after step {done}" if done else ""
    _say(job, f"{recipe.steps} steps on {len(data.sequences)} sequences, with {len(data.held_out)} held out{resumed}")
    if data.corpus.cut or data.corpus.skipped:
        _say(
            job, f"chats past --seq-len: {data.corpus.cut} cut at the end, {data.corpus.skipped} skipped for no target"
        )
    for what, count in data.corpus.left_out.items():
        _say(job, f"the chat template leaves out {what} in {count} chats")
    unpacks = recipe.isolate_documents and not keeps_documents_apart(backend.model, options.micro_batch_size)
    trainer = Trainer(backend, recipe, options.micro_batch_size, job.device, unpacks)
    done, signal = take_steps(trainer, options, data.sequences, data.held_out, done, job)
    if signal:
        _say(job, f"stopped after step {done}, and nothing is lost: repeat the command to go on")
    else:
        _export(options, inputs, data, backend, run, job)
        _say(job, f"the model is in {options.output / folder.MODEL}")
    return signal


def _read_inputs(options: Options, job: Job) -> _Inputs:
    """All that is quick to read, once it is known to be the same on every rank."""
    with _together(job):
        check_same_options(options)
        check_same_content("MODEL", options.pretrains, job)
        revision = None if options.pretrains else pin_revision(options.model, None, world_group())
    with _together(job):
        config = read_config(options.model, is_file=options.pretrains, revision=revision)
        check_fit(options, model := skeleton(config), job)
        home = str(Path(options.model).parent) if options.pretrains else options.model
        tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else load_tokenizer(home, revision)
        deepspeed_config = read_deepspeed_config(options.deepspeed_config)
    with _together(job):
        check_same_content("the config of MODEL", config.to_diff_dict(), job)
        check_same_content("the tokenizer", tokenizer_digest(tokenizer), job)
        check_same_content("--deepspeed-config", deepspeed_config, job)
        for name, paths in (("DATA", options.data), ("--eval-data", options.eval_data or [])):
            check_same_content(name, file_digests(paths, world_group()), job)
    dtype = options.dtype.value if options.dtype else "bfloat16" if job.device.type == "cuda" else "float32"
    return _Inputs(revision, config, model, tokenizer, dtype, deepspeed_config)


def _read_data(options: Options, inputs: _Inputs, started: datetime, stack: ExitStack) -> _Data:
    encode, vocab_size = Encoder(inputs.tokenizer, started), inputs.config.get_text_config().vocab_size

    def read(paths: list[Path], name: str) -> Corpus:
        scratch = options.output / name
        return stack.enter_context(open_corpus(paths, encode, options.seq_len, vocab_size, scratch, world_group()))

    corpus = other = read(options.data, folder.TOKENS)
    kept, held = hold_out(corpus, 0 if options.eval_data else options.eval_fraction, options.seed)
    digest = digest_of([corpus.digest, len(held)])
    if options.eval_data:
        other = read(options.eval_data, folder.EVAL_TOKENS)
        held = np.arange(len(other.pieces))
    packing = (options.seq_len, options.seed)
    return _Data(corpus, Sequences(corpus, kept, *packing), Sequences(other, held, *packing), digest)


def _settle(
    options: Options, inputs: _Inputs, data: _Data, stored: Run | None, started: datetime, job: Job
) -> tuple[Run, Recipe]:
    """The run's record, once a stored one is known to agree with it. The weights come last, as they take longest."""
    identity = {"data": data.digest}
    if stored is None:
        defaults = {"sequences": len(data.sequences), "aux_loss": family_aux_weight(inputs.config)}
    elif stored.defaults is None:
        defaults, identity = _as_version_1(options, inputs, started)
    else:
        defaults = stored.defaults
    recipe = recipe_of(options, inputs.skeleton, defaults)
    settings = settings_of(options, recipe, inputs.dtype, inputs.deepspeed_config, job)
    if stored:
        stored.check_unchanged(options.output, identity)
        stored.check_unchanged(options.output, settings)
    model = model_digest(options.model, inputs.revision, world_group())
    check_same_content("MODEL", model, job)
    if stored and stored.defaults is not None:
        stored.check_unchanged(options.output, {"model": model})
    settings |= {"data": data.digest, "model": model}
    return Run(started, settings, defaults, stored.exported if stored else None), recipe


def _as_version_1(options: Options, inputs: _Inputs, started: datetime) -> tuple[dict[str, Any], dict[str, Any]]:
    """The defaults that a run file of version 1 came from, and what it knows of the data and the model."""
    fraction = 0 if options.eval_data else options.eval_fraction
    checksum, sequences = checksum_v1(options.data, inputs.tokenizer, started, options.seq_len, fraction, options.seed)
    weight = getattr(inputs.config.get_text_config(), "router_aux_loss_coef", 0.01)
    name = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    return {"sequences": sequences, "aux_loss": weight}, {"data_checksum": checksum, "model": name}


def _build(options: Options, inputs: _Inputs, recipe: Recipe, job: Job) -> Backend:
    config, dtype = inputs.config, inputs.dtype
    ep_size = options.ep_size or job.world
    torch.manual_seed(options.seed)
    with _together(job):
        if options.backend == BackendName.fsdp:
            # Trained weights stay fp32: 16 bits would round small updates away.
            stored, policy = torch.float32, MixedPrecisionPolicy(getattr(torch, dtype), torch.float32)
            layout: Any = (
                {"dtype": getattr(torch, dtype)} if recipe.lora_rank else {"dtype": stored, "mp_policy": policy}
            )
            if options.pretrains:
                model = ep_moe.from_config(config, ep_size=ep_size, **layout)
            else:
                model = ep_moe.from_pretrained(options.model, ep_size=ep_size, revision=inputs.revision, **layout)
        elif options.pretrains:
            model = model_from_config(type(inputs.skeleton), config, dtype=getattr(torch, dtype))
        else:
            model = load_whole_model(options.model, config, dtype, job, inputs.revision).train()
    with _together(job):
        if recipe.lora_rank:
            ep_moe.add_lora(model, recipe.lora_rank, alpha=recipe.lora_alpha)
        ep_moe.set_capacity(model, recipe.capacity_factor)
        if options.checkpoint_activations:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if options.backend == BackendName.fsdp:
            return Fsdp(model, recipe)
        return DeepSpeed(model, recipe, inputs.deepspeed_config, ep_size, options.micro_batch_size, dtype == "bfloat16")


def _export(options: Options, inputs: _Inputs, data: _Data, backend: Backend, run: Run, job: Job) -> None:
    with _together(job):
        if job.rank == 0:
            if run.exported is None:
                folder.check_no_export(options.output)
            replace(run, exported={}).write(options.output)
    with _together(job):
        if options.lora_rank:
            ep_moe.save_adapters(options.output / folder.ADAPTERS, backend.model)
        ep_moe.export_pretrained(
            backend.model,
            options.output / folder.MODEL,
            dtype=getattr(torch, inputs.dtype),
            tokenizer=inputs.tokenizer,
            stop_token_ids=data.corpus.stop_token_ids,
        )
        if job.rank == 0:
            replace(run, exported=folder.export_digests(options.output)).write(options.output)


@contextmanager
def _together(job: Job) -> Iterator[None]:
    """For library calls that name a mistake in the user's input, and raise on every rank if they have collectives."""
    with job.together(), naming_mistakes():
        yield


def _say(job: Job, text: str) -> None:
    if job.rank == 0:
        with suppress(BrokenPipeError):
            print(shown(text, sys.stdout), flush=True)
