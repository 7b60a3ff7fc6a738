"""`ep-moe plan --seq-len`: recommends how to lay a training job out, or says what would make it fit."""

import functools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ep_moe._utils.tensors import cdiv
from ep_moe.cli.errors import CommandError, failing_as
from ep_moe.cli.loading import read_config
from ep_moe.cli.plan.files import fields_of, write_plan
from ep_moe.cli.plan.report import describe_estimate, layout_options, tokens_per_second
from ep_moe.cli.terminal import shown
from ep_moe.cli.train.inputs import check_length
from ep_moe.cli.train.options import is_config_file
from ep_moe.cost_model.training.job import Cluster, Workload
from ep_moe.cost_model.training.memory import GIB, host_memory
from ep_moe.cost_model.training.model import Model, describe
from ep_moe.cost_model.training.routing import load_of
from ep_moe.cost_model.training.search import Estimate, ranked
from ep_moe.training.pretrained import checked_quantization

_LORA_RANKS, _MOST_GPUS, _LEAST_LENGTH = (16, 8, 4), 4096, 1024  # that it suggests
_NEEDS_CHECKPOINT = "MODEL is then the checkpoint, since train takes a config file only to pre-train plain weights."
_MORE_CONTEXT = 4  # times the recommended cp_size: the most that gets a row
_COLUMNS = ("ep_size", "cp_size", "checkpointing", "micro-batch", "spare slots", "peak GiB", "step s", "tokens/s")


class Request(NamedTuple):
    workload: Workload
    cluster: Cluster
    offload: bool
    spare_slots: int | None  # None leaves them to the search
    names_batch_size: bool  # the default one grows with the GPUs

    def estimates(self, model: Model) -> list[Estimate]:
        return ranked(model, self.workload, self.cluster, self.offload, self.spare_slots)

    def with_workload(self, **changes: Any) -> "Request":
        return self._replace(workload=self.workload._replace(**changes))


def plan_training(name: str, request: Request, json_path: Path | None) -> None:
    config = read_config(name, is_file=is_config_file(name))
    workload, cluster = request.workload, request.cluster
    with failing_as(f"cannot plan for '{name}'"):
        check_length(workload.seq_len, config)
        stored = checked_quantization(config, workload.packed, dequantize=False)
        request = request.with_workload(pretrains=is_config_file(name) and not (stored or workload.lora_rank))
        if stored and workload.lora_rank:
            request = request.with_workload(packed=stored.format.lower())
        model = describe(config, request.workload)
    if not (estimates := request.estimates(model)):
        raise CommandError(
            f"--batch-size is {workload.batch_size}, expected a multiple of the {cluster.gpus} GPUs, "
            f"or of those over a cp_size that {model.family} can have"
        )
    best, format = estimates[0], stored and stored.format.lower()
    lines = [*_assumptions(name, model, best), "", *_table(model, estimates), ""]
    if best.fits:
        lines += [f"Recommended: ep-moe train MODEL DATA --output RUN {_options(best, format)}"]
        if is_config_file(name) and not request.workload.pretrains:
            lines.append(f"  {_NEEDS_CHECKPOINT}")
    else:
        nearest = " ".join(layout_options(best.job.layout))
        lines.append(f"Nothing fits in {cluster.gpu_gib:g} GiB. It takes about the least with {nearest}")
    print(shown("\n".join([*lines, *describe_estimate(model, best)]), sys.stdout), flush=True)
    if not best.fits:
        found = [f"  {change}: {each}" for change, each in _remedies(config, model, request, format)]
        print("", "What would fit:" if found else "Nor would less precision, LoRA or more GPUs.", *found, sep="\n")
        if is_config_file(name) and any("--lora-rank" in line for line in found):
            print(f"With --lora-rank, {_NEEDS_CHECKPOINT}")
    if json_path:
        assumptions = fields_of(request.workload) | fields_of(cluster)
        sizes = {
            "name": name,
            "parameters": model.parameters,
            "layers": len(model.layers),
            "experts": model.experts.number,
        }
        write_plan(json_path, sizes, assumptions, [_result(model, each, format) for each in estimates])


def _assumptions(name: str, model: Model, best: Estimate) -> list[str]:
    (workload, cluster, _), experts = best.job, model.experts
    what = f"LoRA of rank {workload.lora_rank}" if workload.lora_rank else "All weights train"
    what += f" on {workload.packed} experts" if workload.packed else "" if workload.master_weights else " in bf16"
    documents = f"documents of {workload.packed_length}" if workload.packed_length else "one document in each"
    lines = [
        f"{name}: {model.parameters / 1e9:.1f} billion parameters, {len(model.layers)} layers, "
        f"{experts.number} experts of {experts.hidden} by {experts.width}, top {model.top_k}",
        f"{what}, with {'Muon' if workload.muon else 'AdamW'}. A step has {workload.batch_size} sequences of "
        f"{workload.seq_len} tokens, {documents}.",
        "Modelled, not measured: from the model's own code, and kernel times on one H100.",
    ]
    if cluster.gpus > 1:
        lines.append(
            f"{cluster.gpus} GPUs, {cluster.gpus_per_node} to a node. Assumed links: "
            f"{cluster.inside_node.gb_per_s:g} GB/s in a node, {cluster.between_nodes.gb_per_s:g} between nodes. "
            "No step was timed on several GPUs."
        )
    return lines


def _table(model: Model, estimates: list[Estimate]) -> list[str]:
    """The best layout for each value of each setting. They come in order, so that is the first with it."""
    firsts: dict[tuple, Estimate] = {}
    most = _MORE_CONTEXT * estimates[0].job.layout.cp_size
    for each in estimates:
        for name in ("ep_size", "checkpointing", *["cp_size"] * (each.job.layout.cp_size <= most)):
            firsts.setdefault((name, getattr(each.job.layout, name)), each)
    lines = ["The best layout for each ep_size, cp_size and checkpointing:", "  ".join(_COLUMNS)]
    for each in (each for each in estimates if each in firsts.values()):
        figures = f"{each.memory.total / GIB:.1f}", f"{each.time.total / 1e6:.2f}", f"{tokens_per_second(each):.0f}"
        cells = zip((*each.job.layout[:4], load_of(model, each.job).spare_slots, *figures), _COLUMNS, strict=True)
        lines.append("  ".join(f"{cell:>{len(head)}}" for cell, head in cells) + "  does not fit" * (not each.fits))
    return lines


def _options(estimate: Estimate, stored: str | None) -> str:
    """`stored` is the format of a quantised checkpoint."""
    workload, targets = estimate.job.workload, estimate.job.workload.lora_targets
    options = [f"--seq-len {workload.seq_len} --batch-size {workload.batch_size}"]
    options += ["--optimizer muon"] * workload.muon + ["--no-master-weights"] * (not workload.master_weights)
    if workload.lora_rank:
        names = targets if isinstance(targets, str) else ",".join(targets)
        options += [f"--lora-rank {workload.lora_rank}", *[f"--lora-targets {shlex.quote(names)}"] * (names != "all")]
        options += [f"--quantize {workload.packed}"] * bool(workload.packed and not stored)
    elif stored:
        options.append("--dequantize")
    return " ".join([*options, *layout_options(estimate.job.layout)])


def _remedies(config: Any, model: Model, request: Request, stored: str | None) -> Iterator[tuple[str, str]]:
    """The model stays as it was described, unless its adapters change: a shorter row costs a token no more."""
    with_adapters = functools.cache(lambda rank: describe(config, request.workload._replace(lora_rank=rank)))
    for changes in _changes(request, stored):
        for change, other in changes:
            rank = other.workload.lora_rank
            own = with_adapters(rank) if rank != request.workload.lora_rank else model
            if (estimates := other.estimates(own)) and (best := estimates[0]).fits:
                host = f", {host_memory(own, best.job) / GIB:.0f} GiB of host memory a rank" * other.offload
                yield change, f"{best.memory.total / GIB:.1f} GiB, {tokens_per_second(best):,.0f} tokens/s a GPU{host}"
                break


def _changes(request: Request, stored: str | None) -> Iterator[list[tuple[str, Request]]]:
    """Lists of changes of one kind, with the mildest first."""
    workload, cluster = request.workload, request.cluster
    more = []
    for gpus in (cluster.gpus << power for power in range(1, 13) if cluster.gpus << power <= _MOST_GPUS):
        wider = request._replace(cluster=cluster._replace(gpus=gpus))
        batch_size = cdiv(workload.batch_size, gpus) * gpus
        if batch_size == workload.batch_size or request.names_batch_size:  # with cp_size, GPUs can share a sequence
            more.append((f"--gpus {gpus}", wider))
        if batch_size != workload.batch_size:
            more.append((f"--gpus {gpus} --batch-size {batch_size}", wider.with_workload(batch_size=batch_size)))
    yield more
    if workload.has_master_weights:
        yield [("--no-master-weights", request.with_workload(master_weights=False))]
    if not (workload.muon or workload.lora_rank):
        smallest = request.with_workload(muon=True, master_weights=False)
        yield [
            ("--optimizer muon", request.with_workload(muon=True)),
            ("--optimizer muon --no-master-weights", smallest),
        ]
    if not request.offload:
        yield [("--offload", request._replace(offload=True))]
    rank = workload.lora_rank or _LORA_RANKS[0]
    lora = request.with_workload(lora_rank=rank, master_weights=True, pretrains=False, packed=stored or workload.packed)
    ranks = [each for each in _LORA_RANKS if not workload.lora_rank or each < rank]
    yield [(f"--lora-rank {each}", lora.with_workload(lora_rank=each)) for each in ranks]
    if not lora.workload.packed:
        yield [(f"--lora-rank {rank} --quantize {form}", lora.with_workload(packed=form)) for form in ("fp8", "nf4")]
    lengths = (workload.seq_len >> power for power in range(1, 13) if workload.seq_len >> power >= _LEAST_LENGTH)
    yield [(f"--seq-len {length}", request.with_workload(seq_len=length)) for length in lengths]


def _result(model: Model, estimate: Estimate, stored: str | None) -> dict[str, Any]:
    return estimate.job.layout._asdict() | {
        "fits": estimate.fits,
        "peak_bytes": round(estimate.memory.total),
        "needed_bytes": round(estimate.needed),
        "host_bytes": round(host_memory(model, estimate.job)),
        "memory_bytes": {part: round(size) for part, size in estimate.memory._asdict().items()},
        "step_us": estimate.time.total,
        "time_us": estimate.time._asdict(),
        "imbalance": load_of(model, estimate.job).imbalance,
        "options": _options(estimate, stored),
    }
