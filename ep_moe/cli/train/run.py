"""`ep-moe train` from start to end: read the inputs, build the model, resume, train and export."""

import sys
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any

import torch
import typer
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe.cli.job import Job, start_job
from ep_moe.cli.loading import load_whole_model
from ep_moe.cli.terminal import deferred_signals, shown
from ep_moe.cli.train.inputs import Data, Inputs, exit_on_error, read_data, read_inputs, resolve_run
from ep_moe.cli.train.options import BackendName, Options
from ep_moe.hf.compat import enable_activation_checkpointing, model_from_config
from ep_moe.trainer import folder
from ep_moe.trainer.backends import DeepSpeed, Fsdp
from ep_moe.trainer.loop import Backend, Hyperparameters, NotFiniteError, Trainer
from ep_moe.trainer.metrics import MetricsLogger


def run(options: Options) -> None:
    with start_job(options.device, options.timeout) as job, ExitStack() as stack:
        signal = _run(options, job, stack)
        stack.close()
        job.gather(None)  # torchrun stops every rank as soon as one exits with a signal's status
    if signal:
        raise typer.Exit(128 + signal)


def _run(options: Options, job: Job, stack: ExitStack) -> int:
    """Return the signal that stopped the run, or 0."""
    inputs = read_inputs(options, job)
    with exit_on_error(job):
        stored = stack.enter_context(folder.claim(options.output)) if job.rank == 0 else None
    stored, started = job.gather((stored, stored.started if stored else datetime.now()))[0]
    with exit_on_error(job):
        data = read_data(options, inputs, started, stack)
    with exit_on_error(job):
        run, hparams = resolve_run(options, inputs, data, stored, started, job)
    with exit_on_error(job):
        finished = job.rank == 0 and folder.has_complete_export(options.output, run)
    if job.gather(finished)[0]:
        _say(job, f"this run has finished: the model is in {options.output / folder.MODEL}")
        return 0

    with exit_on_error(job):
        if stored is None and job.rank == 0:
            run.write(options.output)
    backend = _build_backend(options, inputs, hparams, job)
    with exit_on_error(job):
        done = backend.load(options.output / folder.CHECKPOINT) if stored else 0
    if stored and stored.defaults is None:  # upgrade a run file of version 1, which does not record the export
        run = replace(run, exported={} if done == hparams.steps else None)
        with exit_on_error(job):
            if job.rank == 0:
                folder.check_no_foreign_export(options.output, run)
                run.write(options.output)
        if "model" not in stored.settings:
            _say(job, "this run did not record its model: the weights come from its checkpoint, whatever MODEL holds")

    resumed = f", resuming after step {done}" if done else ""
    _say(job, f"{hparams.steps} steps on {len(data.sequences)} sequences, with {len(data.held_out)} held out{resumed}")
    corpus = data.corpus
    if corpus.cut or corpus.skipped:
        _say(job, f"chats past --seq-len: {corpus.cut} cut at the end, {corpus.skipped} skipped for no target")
    for what, count in corpus.left_out.items():
        _say(job, f"the chat template leaves out {what} in {count} chats")
    if parts := ep_moe.fused_parts(backend.model):
        _say(job, f"fused: {', '.join(f'{part} ({count})' for part, count in parts.items())}")
    trainer = Trainer(backend, hparams, options.micro_batch_size, job.device, inputs.dtype == "bfloat16")
    done, signal = _train(trainer, options, data, done, job)
    if signal:
        _say(job, f"stopped after step {done}, and nothing is lost: repeat the command to go on")
    else:
        _export(options, inputs, data, backend, run, job)
        _say(job, f"the model is in {options.output / folder.MODEL}")
    return signal


def _build_backend(options: Options, inputs: Inputs, hparams: Hyperparameters, job: Job) -> Backend:
    dtype, ep_size = getattr(torch, inputs.dtype), options.ep_size or job.world
    torch.manual_seed(options.seed)
    with exit_on_error(job):
        if options.backend == BackendName.fsdp:
            # Weights that are trained have an fp32 master copy: 16 bits would round small updates away.
            mixed: Any = {"dtype": torch.float32, "mp_policy": MixedPrecisionPolicy(dtype, torch.float32)}
            precision = {"dtype": dtype} if hparams.lora_rank else mixed
            if options.pretrains:
                model = ep_moe.from_config(inputs.config, ep_size=ep_size, **precision)
            else:
                model = ep_moe.from_pretrained(options.model, ep_size=ep_size, revision=inputs.revision, **precision)
        elif options.pretrains:
            model = model_from_config(type(inputs.skeleton), inputs.config, dtype=dtype)
        else:
            model = load_whole_model(options.model, inputs.config, inputs.dtype, job, inputs.revision).train()
    with exit_on_error(job):
        if hparams.lora_rank:
            ep_moe.add_lora(model, hparams.lora_rank, alpha=hparams.lora_alpha)
        ep_moe.set_capacity(model, hparams.capacity_factor)
        if options.selective_checkpointing:
            enable_activation_checkpointing(model, use_reentrant=False, context_fn=ep_moe.selective_checkpoint_contexts)
        elif options.checkpoint_activations:
            enable_activation_checkpointing(model, use_reentrant=False)
        if options.backend == BackendName.fsdp:
            return Fsdp(model, hparams)
        bf16 = dtype == torch.bfloat16
        return DeepSpeed(model, hparams, inputs.deepspeed_config, ep_size, options.micro_batch_size, bf16)


def _train(trainer: Trainer, options: Options, data: Data, done: int, job: Job) -> tuple[int, int]:
    """The training loop. Return the step that the checkpoint has reached, and the signal that stopped it, or 0."""
    steps, loads, signal, logger = trainer.hparams.steps, [], 0, None
    with deferred_signals() as signals, ExitStack() as stack:
        with exit_on_error(job):
            if job.rank == 0:
                logger = stack.enter_context(closing(MetricsLogger(options.output, done, steps)))

        def must_stop() -> bool:
            """True on all ranks once any has received a signal, or the first cannot write its logs."""
            nonlocal signal
            received, failures = zip(*job.gather((signals.received, logger and logger.failure)), strict=True)
            signal = max(received)
            return bool(signal or any(failures))

        def evaluate(step: int) -> None:
            due = len(data.held_out) and (step % options.eval_every == 0 or step == steps)
            if due and (loss := trainer.evaluate(data.held_out, must_stop)) is not None and logger:
                logger.log_evaluation(step, loss)

        if not job.gather(logger and logger.has_first_evaluation)[0]:
            evaluate(done)
        step, stops = done, must_stop()
        while step < steps and not stops:
            step += 1
            try:
                metrics, load = trainer.step(step, data.sequences)
            except NotFiniteError:
                with exit_on_error(job):
                    raise
            loads.append(load)
            if logger:
                logger.log_step(step, metrics)
            evaluate(step)
            stops = must_stop()
            if stops or step % options.save_every == 0 or step == steps:
                with exit_on_error(job):
                    trainer.backend.save(options.output / folder.CHECKPOINT, step)
                if logger:
                    logger.plot_load(range(step + 1 - len(loads), step + 1), torch.stack(loads).sum(0))
                loads.clear()
                stops = must_stop()
        with exit_on_error(job):
            stack.close()
            if logger and logger.failure:
                raise OSError(logger.failure)
    return step, signal


def _export(options: Options, inputs: Inputs, data: Data, backend: Backend, run: folder.Run, job: Job) -> None:
    with exit_on_error(job):
        if job.rank == 0:
            folder.check_no_foreign_export(options.output, run)
            replace(run, exported={}).write(options.output)
    with exit_on_error(job):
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


def _say(job: Job, text: str) -> None:
    if job.rank == 0:
        with suppress(BrokenPipeError):
            print(shown(text, sys.stdout), flush=True)
