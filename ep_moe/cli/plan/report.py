"""The words in which `ep-moe plan` and `ep-moe train` give the estimate of a training job."""

from importlib.util import find_spec

from ep_moe.cost_model.training.job import Checkpointing, Layout
from ep_moe.cost_model.training.memory import GIB, host_memory
from ep_moe.cost_model.training.model import Model
from ep_moe.cost_model.training.padding import as_run
from ep_moe.cost_model.training.search import Estimate

_MEMORY = {"copies": "copies of weights"}
_TIME = {"matrices": "dense matrices", "weights": "waiting for weights", "host": "waiting for the host"}
_CHECKPOINTING = {Checkpointing.full: "--checkpoint-activations", Checkpointing.selective: "--selective-checkpointing"}


def memory_by_part(estimate: Estimate) -> str:
    parts = estimate.memory._asdict().items()
    return ", ".join(f"{_MEMORY.get(name, name)} {size / GIB:.1f}" for name, size in parts if size >= 0.05 * GIB)


def tokens_per_second(estimate: Estimate) -> float:
    """Of each GPU."""
    workload, cluster, _ = estimate.job
    return workload.batch_size * workload.seq_len / cluster.gpus / (estimate.time.total / 1e6)


def describe_estimate(model: Model, estimate: Estimate) -> list[str]:
    shares = {_TIME.get(name, name): us / estimate.time.total for name, us in estimate.time._asdict().items()}
    largest = sorted(shares.items(), key=lambda part: -part[1])
    lines = [
        f"Modelled peak of a rank: {estimate.memory.total / GIB:.1f} GiB, or {estimate.needed / GIB:.1f} with reserves",
        f"  {memory_by_part(estimate)}",
        f"Modelled step on H100s: {estimate.time.total / 1e6:.2f} s, {tokens_per_second(estimate):,.0f} tokens/s a GPU",
        "  " + ", ".join(f"{name} {share:.0%}" for name, share in largest if share >= 0.005),
    ]
    if estimate.job.layout.offload:
        lines.append(f"Host memory of a rank: {host_memory(model, estimate.job) / GIB:.1f} GiB")
    if (padding := 1 - as_run(model, estimate.job)[1]) >= 0.005:
        lines.append(f"{model.family} cannot pack its documents, so about {padding:.0%} of a step is padding.")
    if model.is_recurrent:
        lines.append("Recurrent layers count as transformers' own code. With their own kernels they take less.")
    return lines


def may_take_less(model: Model) -> bool:
    """Whether the job would run other kernels than those that were modelled."""
    return model.is_recurrent and any(map(find_spec, ("fla", "mamba_ssm")))


def layout_options(layout: Layout) -> list[str]:
    """As `ep-moe train` takes them."""
    options = [f"--ep-size {layout.ep_size}", *[f"--cp-size {layout.cp_size}"] * (layout.cp_size > 1)]
    options += [f"--spare-slots {layout.spare_slots}"] * (layout.spare_slots is not None)
    options += [f"--micro-batch-size {layout.micro_batch_size}", _CHECKPOINTING.get(layout.checkpointing, "")]
    return [*filter(None, options), *["--offload"] * layout.offload]
