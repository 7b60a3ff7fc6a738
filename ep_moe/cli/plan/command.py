"""`ep-moe plan`: the options of a plan for training, which `--seq-len` asks for, and of one for inference."""

import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from ep_moe._utils.checks import MAX_EXPERTS, MAX_PAIRS
from ep_moe.cli.bench.common import JsonOption
from ep_moe.cli.errors import CommandError
from ep_moe.cli.options import finite
from ep_moe.cli.terminal import shown
from ep_moe.cli.train.options import OptimizerName, Options, PackedFormat
from ep_moe.cli.train.options import lora_targets as parse_targets
from ep_moe.cost_model.layer import Link, Setup
from ep_moe.cost_model.training.job import Cluster, Workload
from ep_moe.moe.spare_slots import MAX_SLOTS

_MAX_GPUS, _MAX_LENGTH = 2**16, 2**22
_TRAINING = "batch_size document_length optimizer master_weights offload lora_rank lora_targets quantize"
_INFERENCE = "tokens weights dispatch_dtype"


class Weights(StrEnum):
    bf16 = "bf16"
    fp8 = "fp8"
    q4_k = "q4_k"


class Dispatch(StrEnum):
    bf16 = "bf16"
    fp8 = "fp8"


def _number(least: float, help: str) -> typer.models.OptionInfo:
    return typer.Option(min=least, callback=finite, help=help)


def _training(help: str, **limits: Any) -> typer.models.OptionInfo:
    return typer.Option(help=help, rich_help_panel="Training", **limits)


def _inference(help: str, **limits: Any) -> typer.models.OptionInfo:
    return typer.Option(help=help, rich_help_panel="Inference", **limits)


def plan(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub name or a folder, or for training a config file.")],
    gpus: Annotated[int, typer.Option(min=1, max=_MAX_GPUS, help="On all nodes together.")],
    tokens: Annotated[
        list[int] | None, _inference("On each rank in a step. Default: 64 and 8192.", min=1, max=MAX_PAIRS)
    ] = None,
    weights: Annotated[Weights | None, _inference("Default: the checkpoint's, or q4_k for 4 bits.")] = None,
    dispatch_dtype: Annotated[Dispatch, _inference("Of the tokens on their way out.")] = Dispatch.bf16,
    spare_slots: Annotated[int, typer.Option(min=0, max=MAX_EXPERTS, help="On each rank, for copies of experts.")] = 0,
    imbalance: Annotated[
        float, _number(1, "The busiest rank's load over the mean. For training, by default that of real routing.")
    ] = 1.0,
    gpus_per_node: Annotated[int, typer.Option(min=1, max=_MAX_GPUS, help="The GPUs that share fast links.")] = 8,
    gpu_gib: Annotated[float, _number(0, "A GPU's memory.")] = 79,
    node_bandwidth: Annotated[float, _number(0.001, "GB/s of a GPU inside its node, in each direction.")] = 360,
    node_latency: Annotated[float, _number(0, "µs of an exchange inside a node.")] = 10,
    network_bandwidth: Annotated[float, _number(0.001, "GB/s of a GPU between nodes, in each direction.")] = 40,
    network_latency: Annotated[float, _number(0, "µs of an exchange between nodes.")] = 30,
    json_path: JsonOption = None,
    seq_len: Annotated[int | None, _training("Plan training, on sequences this long.", min=2, max=_MAX_LENGTH)] = None,
    batch_size: Annotated[
        int | None,
        _training("Sequences in a step. Default: 16, rounded up to a multiple of the GPUs.", min=1, max=2**24),
    ] = None,
    document_length: Annotated[
        int | None, _training("Of the packed document that a typical token is in. Default: the whole sequence.", min=2)
    ] = None,
    optimizer: Annotated[OptimizerName, _training("As for train.")] = OptimizerName.adamw,
    master_weights: Annotated[bool, _training("As for train.")] = True,
    offload: Annotated[bool, _training("As for train.")] = False,
    lora_rank: Annotated[int | None, _training("As for train.", min=1, max=2**16)] = None,
    lora_targets: Annotated[str | None, _training("As for train.")] = None,
    quantize: Annotated[PackedFormat | None, _training("As for train.")] = None,
) -> None:
    """Model memory and time on H100s: of a training job with --seq-len, and otherwise of inference. It needs no GPU."""
    given = {name for name in context.params if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"}
    _check_combination(given, seq_len is not None, lora_rank is not None, master_weights)
    if seq_len is not None and spare_slots > MAX_SLOTS:
        raise typer.BadParameter(f"training takes at most {MAX_SLOTS}", param_hint="--spare-slots")
    links = Link(node_bandwidth, node_latency), Link(network_bandwidth, network_latency)
    try:
        if seq_len is None:
            from ep_moe.cli.plan.inference import plan_inference

            setup = Setup(gpus, gpus_per_node, *links, "bf16", dispatch_dtype, spare_slots, imbalance)
            plan_inference(model, setup, weights, tokens or [64, 8192], gpu_gib, json_path)
            return
        from ep_moe.cli.plan.training import Request, plan_training

        workload = Workload(
            seq_len,
            batch_size or -(-Options.batch_size // gpus) * gpus,
            document_length,
            lora_rank,
            parse_targets(lora_targets or "all"),
            quantize and quantize.value,
            optimizer == OptimizerName.muon,
            master_weights,
        )
        cluster = Cluster(gpus, gpus_per_node, gpu_gib, *links, imbalance if "imbalance" in given else None)
        slots = spare_slots if "spare_slots" in given else None
        plan_training(model, Request(workload, cluster, offload, slots, batch_size is not None), json_path)
    except CommandError as error:
        typer.echo(shown(f"error: {error}", sys.stderr), err=True)
        raise typer.Exit(1) from error


def _check_combination(given: set[str], trains: bool, adapts: bool, master_weights: bool) -> None:
    refusals = {
        "it is for inference: leave it or --seq-len out": _INFERENCE * trains,
        "it is for training, which needs --seq-len": _TRAINING * (not trains),
        "it needs --lora-rank": "lora_targets quantize" * (not adapts),
    }
    for message, names in refusals.items():
        if wrong := [name for name in names.split() if name in given]:
            raise typer.BadParameter(message, param_hint=f"--{wrong[0].replace('_', '-')}")
    if adapts and not master_weights:
        raise typer.BadParameter("LoRA keeps no fp32 copy of the weights in any case", param_hint="--no-master-weights")
