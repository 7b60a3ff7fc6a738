"""Measures whole steps of `ep-moe train`'s own trainer, on random weights and tokens."""

import functools
import math
import random
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers

import ep_moe
from benchmarks.training_jobs import TrainingJob
from ep_moe.bench import measure
from ep_moe.cli.job import Job
from ep_moe.cli.train.options import Options
from ep_moe.cli.train.run import _build_backend
from ep_moe.cli.train.settings import _hyperparameters
from ep_moe.parallel.dtensor import local_tensor
from ep_moe.trainer.data.packing import Batch
from ep_moe.trainer.loop import Trainer
from ep_moe.training.pretrained import skeleton

_WARM_STEPS = 4  # by then small layers run as CUDA graphs
_SECONDS = 1.0  # the card's clock swings with a period of one second
# The first pattern that matches a kernel's name gives its part.
_PARTS = {
    "update": r"multi_tensor|lpnorm|adam",
    "attention": r"cudnn|flash|fmha",
    "matrices": r"nvjet|gemm|cutlass|cublas",
    "loss": r"_loss_kernel",
    "other": r"at::|Memcpy|Memset|_norm|_rope|_scale|_gated|_dot_rows|_choose|_load_kernel|cub::",
    "experts": r"",
}


class Rows:
    """The same random rows in every step, so that the loss must fall."""

    def __init__(self, job: TrainingJob, vocabulary: int) -> None:
        rows, length, draw = job.options["batch_size"], job.options["seq_len"], random.Random(0)
        ids = torch.randint(vocabulary, (rows, length + 1), generator=torch.Generator().manual_seed(0))
        positions: list[list[int]] = [[] for _ in range(rows)]
        for row in positions:
            while len(row) < length:
                row += range(min(draw.randint(*job.documents or (length, length)), length - len(row)))
        self.all = Batch(ids[:, :-1], ids[:, 1:], torch.tensor(positions), torch.ones(rows, length, dtype=torch.long))

    def shuffled(self, index: int) -> int:
        return index % len(self.all.ids)

    def batch(self, rows: Iterable[int]) -> Batch:
        chosen = list(rows)
        return Batch(*(field[chosen] for field in self.all))


def config_of(job: TrainingJob) -> Any:
    return transformers.AutoConfig.for_model(**job.config)


def options_of(job: TrainingJob) -> Options:
    lr = 1e-4 if "lora_rank" in job.options else 1e-5
    return Options("config.json", [], steps=1000, warmup=0, lr=lr, **job.options)


def build_trainer(job: TrainingJob, ranks: Job) -> Trainer:
    config, options = config_of(job), options_of(job)
    hparams = _hyperparameters(options, skeleton(config), {"sequences": 1, "aux_loss": 0.01, "lora_targets": "all"})
    inputs: Any = SimpleNamespace(config=config, dtype="bfloat16")
    with mock.patch.object(ep_moe, "from_config", functools.partial(ep_moe.from_config, quantize=job.packed)):
        backend: Any = _build_backend(options, inputs, mock.Mock(), hparams, ranks)
    if not config.tie_word_embeddings:  # or attention's output would drown the tokens, and all would choose alike
        local_tensor(backend.model.get_input_embeddings().weight).detach().mul_(50)
    return Trainer(backend, hparams, options.micro_batch_size, ranks.device, in_bf16=True)


def measure_job(job: TrainingJob, ranks: Job, profile: bool) -> dict[str, Any]:
    """The mean time of a step by the host's clock, and the most memory that its tensors and CUDA graphs take."""
    trainer, vocabulary = build_trainer(job, ranks), config_of(job).vocab_size
    rows: Any = Rows(job, vocabulary)
    metrics: list[dict[str, float]] = []

    def step() -> float:
        began = time.perf_counter()
        metrics.append(trainer.step(len(metrics) + 1, rows)[0])
        torch.cuda.synchronize()
        return time.perf_counter() - began

    seconds = [step() for _ in range(_WARM_STEPS)][-1]
    result = {"peak_gib": measure.peak_gib(step), "reserved_gib": torch.cuda.max_memory_reserved() / 2**30}
    result["ms"] = 1e3 * statistics.mean(step() for _ in range(max(ranks.gather(math.ceil(_SECONDS / seconds)))))
    first, last = metrics[0]["loss"], metrics[-1]["loss"]
    if not (first > 0.9 * math.log(vocabulary) and last < first):
        raise measure.WrongResultError(f"the loss went from {first} to {last}, expected it to fall from that of chance")
    result |= {"losses": [first, last], "imbalance": metrics[-1]["imbalance"], "unpacks": trainer.unpacks}
    return result | (_phases(trainer, step) | _kernels(step) if profile else {})


def _phases(trainer: Trainer, step: Callable[[], float]) -> dict[str, Any]:
    """Of each phase's last run in a step: its GiB at the start and at the peak, and the host's time to launch it."""
    found: dict[str, Any] = {}

    def watch(owner: Any, method: str, phase: str) -> Any:
        real = getattr(owner, method)

        def run(*arguments: Any) -> Any:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            start, began = torch.cuda.memory_allocated(), time.perf_counter()
            result = real(*arguments)
            launched = time.perf_counter()
            torch.cuda.synchronize()
            times = {"host_ms": 1e3 * (launched - began), "ms": 1e3 * (time.perf_counter() - began)}
            found[phase] = {"start_gib": start / 2**30, "peak_gib": torch.cuda.max_memory_allocated() / 2**30, **times}
            return result

        return mock.patch.object(owner, method, run)

    backend = trainer.backend
    with (
        watch(trainer, "_summed_loss", "forward"),
        watch(backend, "backward", "backward"),
        watch(backend, "update", "update"),
    ):
        step()
    return {"phases": found}


def _kernels(step: Callable[[], float]) -> dict[str, Any]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    by_part, by_name, count = Counter[str](), Counter[str](), 0
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            by_name[event.name()] += event.duration_ns() / 1e6
            count += 1
    for name, ms in by_name.items():
        by_part[next(part for part, pattern in _PARTS.items() if re.search(pattern, name, re.IGNORECASE))] += ms
    return {"kernel_ms": dict(by_part), "kernels": count}
