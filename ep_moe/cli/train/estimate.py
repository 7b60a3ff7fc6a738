"""The cost model's estimate for a run of `ep-moe train`: shown by a dry run, and a warning if it will not fit."""

import torch

from ep_moe.cli.errors import describe as describe_error
from ep_moe.cli.job import Job
from ep_moe.cli.plan.report import describe_estimate, may_take_less, memory_by_part
from ep_moe.cli.terminal import notify
from ep_moe.cli.train.data import Data
from ep_moe.cli.train.inputs import Inputs
from ep_moe.cli.train.options import BackendName, OptimizerName, Options, Precision, lora_targets
from ep_moe.cost_model.training import job as modelled
from ep_moe.cost_model.training.memory import GIB, Memory
from ep_moe.cost_model.training.model import Model, describe
from ep_moe.cost_model.training.padding import quantiles_of
from ep_moe.cost_model.training.search import Estimate, estimate

_NODE_SIZE = 8
_ERROR = 0.1  # a job gets a warning only if it would not fit with this much less


def modelled_job(options: Options, packed: str | None, document_length: int | None, gpus: int) -> modelled.Job:
    workload = modelled.Workload(
        options.seq_len,
        options.batch_size,
        document_length if options.isolate_documents else None,
        options.lora_rank,
        lora_targets(options.lora_targets or "all"),
        packed,
        options.optimizer == OptimizerName.muon,
        options.master_weights,
        options.pretrains,
    )
    mode = "selective" if options.selective_checkpointing else "full" if options.checkpoint_activations else "none"
    layout = modelled.Layout(
        options.ep_size or gpus,
        options.cp_size,
        modelled.Checkpointing(mode),
        options.micro_batch_size,
        options.spare_slots,
        options.offload,
    )
    return modelled.Job(workload, modelled.Cluster(gpus, options.node_size or _NODE_SIZE), layout)


def estimate_lines(options: Options, inputs: Inputs, data: Data, job: Job) -> list[str]:
    """For a dry run. One process may stand for a larger job."""
    if reason := _obstacle(options):
        return [f"No estimate of memory and time: {reason}"]
    gpus = max(job.world, options.least_ranks)
    try:
        model, found = _estimate(options, inputs, data, gpus, job.device, None)
    except Exception as error:
        return [f"No estimate of memory and time: {describe_error(error)}"]
    return [
        f"On {gpus} GPU{'s' * (gpus > 1)}, in bf16:",
        *describe_estimate(model, found),
        *_warning(model, found, job.device),
        *["For another number of GPUs, see `ep-moe plan`."] * (job.world == 1),
    ]


def warn_if_too_large(options: Options, inputs: Inputs, data: Data, job: Job) -> None:
    """It assumes even routing, which takes the least. Whatever goes wrong here, the job goes on."""
    if job.rank or _card_bytes(job.device) is None or _obstacle(options):
        return
    try:
        lines = _warning(*_estimate(options, inputs, data, job.world, job.device, imbalance=1), job.device)
    except Exception:
        return
    for line in lines:
        notify(line)


def _obstacle(options: Options) -> str | None:
    if options.backend != BackendName.fsdp:
        return "--backend deepspeed is not modelled"
    return "--dtype float32 is not modelled" if options.dtype == Precision.float32 else None


def _card_bytes(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _estimate(
    options: Options, inputs: Inputs, data: Data, gpus: int, device: torch.device, imbalance: float | None
) -> tuple[Model, Estimate]:
    lengths = data.corpus.chunks[:, 2].astype(float)
    job = modelled_job(options, inputs.packed, max(round(lengths @ lengths / lengths.sum()), 2), gpus)
    job = job._replace(workload=job.workload._replace(document_quantiles=quantiles_of(lengths)))
    gib = (_card_bytes(device) or job.cluster.gpu_gib * GIB) / GIB
    model = describe(inputs.config, job.workload)
    return model, estimate(model, job._replace(cluster=job.cluster._replace(gpu_gib=gib, imbalance=imbalance)))


def _warning(model: Model, found: Estimate, device: torch.device) -> list[str]:
    if may_take_less(model):
        found = found._replace(memory=Memory(*found.memory[:3]))  # only what is certain
    if (card := _card_bytes(device)) is None or found.memory.total * (1 - _ERROR) <= card:
        return []
    workload, cluster, _ = found.job
    return [
        f"warning: this job is not expected to fit. A rank needs {found.memory.total / GIB:.1f} GiB by the cost model "
        f"({memory_by_part(found)}), and its GPU has {card / GIB:.1f}. For layouts that fit, see "
        f"`ep-moe plan MODEL --gpus {cluster.gpus} --seq-len {workload.seq_len} --gpu-gib {card / GIB:.0f}`."
    ]
