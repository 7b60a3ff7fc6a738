"""The course of `ep-moe train`: check the cheap things, read the data, build the model, train and export."""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe.cli._errors import CommandError, describe, failing_as
from ep_moe.cli._job import Job, start_job
from ep_moe.cli._loading import load_tokenizer, load_whole_model, read_config
from ep_moe.cli._report import open_report
from ep_moe.cli._train_options import BackendName, Options
from ep_moe.integrations.experts import check_even, find_experts
from ep_moe.integrations.routers import selection_biases
from ep_moe.parallel.agreement import everyone
from ep_moe.parallel.meshes import check_ep_size
from ep_moe.training._run.backends import Backend, DeepSpeed, Fsdp, can_resume
from ep_moe.training._run.corpus import open_corpus
from ep_moe.training._run.encoding import Encoder
from ep_moe.training._run.loop import NotFiniteError, Trainer
from ep_moe.training._run.packing import Sequences, hold_out
from ep_moe.training._run.recipe import Recipe, check_unchanged, read_run_file, write_run_file


def run(options: Options) -> None:
    checkpoint, run_file = options.output / "checkpoint", options.output / "run.json"
    with start_job(options.device) as job, ExitStack() as corpora:
        with _together(job):
            config = read_config(options.model, is_file=options.pretrains)
            has_biases = _check_fit(options, config, job)
            home = str(Path(options.model).parent) if options.pretrains else options.model
            tokenizer = load_tokenizer(options.tokenizer or home)
            deepspeed_config = _read_deepspeed_config(options.deepspeed_config)
            options.output.mkdir(parents=True, exist_ok=True)
            started, stored = read_run_file(run_file) if can_resume(checkpoint) else (datetime.now(), {})
        started, stored = job.gather((started, stored))[0]
        with _together(job):
            data, held_out, checksum = _read_data(options, Encoder(tokenizer, started), config, corpora)
            recipe = _recipe(options, config, has_biases, len(data))
            settings = asdict(recipe) | {"data_checksum": checksum} | _bound_settings(options, deepspeed_config, job)
            check_unchanged(options.output, stored, settings)
        with _together(job):
            if job.rank == 0:
                write_run_file(run_file, started, settings)
        dtype = options.dtype.value if options.dtype else "bfloat16" if job.device.type == "cuda" else "float32"
        backend = _build(options, config, recipe, dtype, deepspeed_config, job)
        with _together(job):
            done = backend.load(checkpoint) if stored else 0

        resumed = f", resuming after step {done}" if done else ""
        _say(job, f"{recipe.steps} steps on {len(data)} sequences, with {len(held_out)} held out{resumed}")
        trainer = Trainer(backend, recipe, options.micro_batch_size, job.device)
        if recipe.isolate_documents and not trainer.isolates_documents():
            _say(job, f"warning: {config.model_type} lets a packed document see those before it in its sequence")
        _train(trainer, options, data, held_out, done, job)
        with _together(job):
            ep_moe.export_pretrained(backend.model, options.output / "model", dtype=getattr(torch, dtype))
            if recipe.lora_rank:
                ep_moe.save_adapters(options.output / "adapters.safetensors", backend.model)
            if job.rank == 0:
                tokenizer.save_pretrained(options.output / "model")
        _say(job, f"the model is in {options.output / 'model'}")


def _train(trainer: Trainer, options: Options, data: Sequences, held_out: Sequences, done: int, job: Job) -> None:
    steps = trainer.recipe.steps
    with open_report(options.output, done, steps) if job.rank == 0 else nullcontext() as report:

        def evaluate(step: int) -> None:
            if len(held_out):
                loss = trainer.evaluate(held_out)
                if report:
                    report.evaluation(step, loss)

        if not done:
            evaluate(0)
        loads = []
        for step in range(done + 1, steps + 1):
            torch.manual_seed(hash((options.seed, step, job.rank)))  # for dropout, the same after a resume
            try:
                figures, load = trainer.step(step, data)
            except NotFiniteError as error:
                with job.together():
                    raise CommandError(str(error)) from error
            loads.append(load)
            if report:
                report.step(step, figures)
            if step % options.eval_every == 0 or step == steps:
                evaluate(step)
            if step % options.save_every == 0 or step == steps:
                if report:
                    report.load(range(step + 1 - len(loads), step + 1), torch.stack(loads).sum(0))
                loads.clear()
                with _together(job):
                    trainer.backend.save(options.output / "checkpoint", step)


@contextmanager
def _together(job: Job) -> Iterator[None]:
    """For library calls that name a mistake in the user's input, and raise on every rank if they have collectives."""
    with job.together():
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            raise CommandError(describe(error)) from error


def _say(job: Job, text: str) -> None:
    if job.rank == 0:
        print(text, flush=True)


def _check_fit(options: Options, config: Any, job: Job) -> bool:
    """Return whether the model's routers have selection biases."""
    together = options.micro_batch_size * job.world
    if options.batch_size % together:
        raise ValueError(
            f"--batch-size is {options.batch_size}, expected a multiple of {together}, "
            "which is the number of ranks times --micro-batch-size"
        )
    if options.seq_len > (limit := getattr(config.get_text_config(), "max_position_embeddings", None) or math.inf):
        raise ValueError(f"--seq-len is {options.seq_len}, past the model's max_position_embeddings of {limit}")
    if Path(options.model).resolve() == (options.output / "model").resolve():
        raise ValueError("the export would overwrite MODEL: choose another --output")
    check_ep_size(options.ep_size or job.world, job.world)
    with torch.device("meta"):
        skeleton = ep_moe.track_routing(transformers.AutoModelForCausalLM.from_config(config))
    for experts in find_experts(skeleton).values():
        check_even(len(experts.down_proj), options.ep_size or job.world)
    has_biases = bool(selection_biases(skeleton))
    if options.bias_rate and not has_biases:
        raise ValueError(f"--bias-rate needs routers with a selection bias, which {config.model_type} lacks")
    return has_biases


def _read_deepspeed_config(path: Path | None) -> dict[str, Any]:
    with failing_as(f"cannot read the DeepSpeed config '{path}'"):
        return {} if path is None else dict(json.loads(path.read_bytes()))


def _read_data(options: Options, encode: Encoder, config: Any, stack: ExitStack) -> tuple[Sequences, Sequences, int]:
    def read(paths: list[Path], name: str) -> Any:
        sizes = (options.seq_len, config.get_text_config().vocab_size)
        return stack.enter_context(open_corpus(paths, encode, *sizes, options.output / name, everyone()))

    corpus = other = read(options.data, ".tokens")
    kept, held = hold_out(corpus, 0 if options.eval_data else options.eval_fraction, options.seed)
    checksum = corpus.checksum + len(held)
    if options.eval_data:
        other = read(options.eval_data, ".eval-tokens")
        held = np.arange(len(other.pieces))
    packing = (options.seq_len, options.seed)
    return Sequences(corpus, kept, *packing), Sequences(other, held, *packing), checksum


def _recipe(options: Options, config: Any, has_biases: bool, sequences: int) -> Recipe:
    """LoRA freezes the routers, so by default it leaves their balance alone."""
    lora, family_weight = options.lora_rank is not None, getattr(config.get_text_config(), "router_aux_loss_coef", 0.01)
    defaults: Any = {
        "steps": math.ceil(options.epochs * sequences / options.batch_size),
        "lr": 3e-4 if lora or options.pretrains else 2e-5,
        "aux_loss": 0.0 if lora or has_biases else family_weight,
        "bias_rate": 1e-3 if has_biases and not lora else 0.0,
    }
    given = {field.name: getattr(options, field.name) for field in fields(Recipe)}
    return Recipe(**{name: defaults.get(name) if value is None else value for name, value in given.items()})


def _bound_settings(options: Options, deepspeed_config: dict[str, Any], job: Job) -> dict[str, Any]:
    """What the checkpoint depends on, beside the recipe."""
    settings: dict[str, Any] = {"backend": options.backend}
    if options.lora_rank:  # the frozen weights are not in it
        settings["model"] = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
    if options.backend == BackendName.deepspeed:
        stage = deepspeed_config.get("zero_optimization", {"stage": 2}).get("stage", 0)
        settings |= {
            "DeepSpeed ranks": job.world,
            "DeepSpeed ep_size": options.ep_size or job.world,
            "ZeRO stage": stage,
        }
    return settings


def _build(
    options: Options, config: Any, recipe: Recipe, dtype: str, deepspeed_config: dict[str, Any], job: Job
) -> Backend:
    ep_size = options.ep_size or job.world
    torch.manual_seed(options.seed)
    with _together(job):
        if options.backend == BackendName.fsdp:
            # Trained weights stay fp32: 16 bits would round small updates away.
            stored, policy = torch.float32, MixedPrecisionPolicy(getattr(torch, dtype), torch.float32)
            layout: Any = (
                {"dtype": getattr(torch, dtype)} if recipe.lora_rank else {"dtype": stored, "mp_policy": policy}
            )
            load: Any = ep_moe.from_config if options.pretrains else ep_moe.from_pretrained
            model = load(config if options.pretrains else options.model, ep_size=ep_size, **layout)
        elif options.pretrains:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        else:
            model = load_whole_model(options.model, config, dtype, job).train()
    with _together(job):
        if recipe.lora_rank:
            ep_moe.add_lora(model, recipe.lora_rank, alpha=recipe.lora_alpha)
        ep_moe.set_capacity(model, recipe.capacity_factor)
        if options.checkpoint_activations:
            model.gradient_checkpointing_enable({"use_reentrant": False})
        if options.backend == BackendName.fsdp:
            return Fsdp(model, recipe)
        return DeepSpeed(model, recipe, deepspeed_config, ep_size, options.micro_batch_size, dtype == "bfloat16")
