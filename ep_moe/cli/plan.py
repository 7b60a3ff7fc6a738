"""`ep-moe plan`: what each `ep_size` would cost a model, by a model of the kernels and the links."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ep_moe._utils.checks import MAX_EXPERTS, MAX_PAIRS
from ep_moe._utils.files import check_replaceable
from ep_moe.cli.bench.common import JsonOption
from ep_moe.cli.errors import CommandError, failing_as
from ep_moe.cli.options import finite
from ep_moe.cli.terminal import shown
from ep_moe.cost_model.kernel_times import PACK_GB_PER_S
from ep_moe.cost_model.layer import MAX_EP_SIZE, Estimate, Link, Setup, Sizes, ep_sizes, estimate, sizes_of

_MAX_GPUS = 2**16
_HEADS = (
    ("", "", "weights", "buffers", "in node", "between", "experts", "exchange", "layer"),
    ("ep_size", "slots", "GiB", "MiB", "MB", "nodes MB", "µs", "µs", "µs"),
)


class Weights(StrEnum):
    bf16 = "bf16"
    fp8 = "fp8"
    q4_k = "q4_k"


class Dispatch(StrEnum):
    bf16 = "bf16"
    fp8 = "fp8"


def _number(least: float, help: str) -> typer.models.OptionInfo:
    return typer.Option(min=least, callback=finite, help=help)


def plan(
    model: Annotated[str, typer.Argument(help="A Hub name, or a folder. Only its config.json is read.")],
    gpus: Annotated[int, typer.Option(min=1, max=_MAX_GPUS, help="On all nodes together.")],
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=MAX_PAIRS, help="On each rank in a step. Default: 64 and 8192.")
    ] = None,
    weights: Annotated[Weights | None, typer.Option(help="Default: the checkpoint's, or q4_k for 4 bits.")] = None,
    dispatch_dtype: Annotated[Dispatch, typer.Option(help="Of the tokens on their way out.")] = Dispatch.bf16,
    spare_slots: Annotated[int, typer.Option(min=0, max=MAX_EXPERTS, help="On each rank, for copies of experts.")] = 0,
    imbalance: Annotated[float, _number(1, "The busiest rank's load over the mean.")] = 1.0,
    gpus_per_node: Annotated[int, typer.Option(min=1, max=_MAX_GPUS, help="The GPUs that share fast links.")] = 8,
    gpu_gib: Annotated[float, _number(0, "A GPU's memory.")] = 79,
    node_bandwidth: Annotated[float, _number(0.001, "GB/s of a GPU inside its node, in each direction.")] = 360,
    node_latency: Annotated[float, _number(0, "µs of an exchange inside a node.")] = 10,
    network_bandwidth: Annotated[float, _number(0.001, "GB/s of a GPU between nodes, in each direction.")] = 40,
    network_latency: Annotated[float, _number(0, "µs of an exchange between nodes.")] = 30,
    json_path: JsonOption = None,
) -> None:
    """Model each ep_size's memory, traffic and MoE layer time for inference on H100s. It needs no GPU."""
    from ep_moe.cli.loading import read_skeleton

    try:
        skeleton, format = read_skeleton(model)
        sizes, stored = sizes_of(skeleton), {None: "bf16", "FP8": "fp8"}.get(format, "q4_k")
        links = Link(node_bandwidth, node_latency), Link(network_bandwidth, network_latency)
        setup = Setup(gpus, gpus_per_node, *links, weights or stored, dispatch_dtype, spare_slots, imbalance)
        tables = [
            [estimate(sizes, setup, size, count) for size in ep_sizes(sizes, gpus)] for count in tokens or [64, 8192]
        ]
        _print_assumptions(shown(model, sys.stdout), sizes, setup)
        for rows in tables:
            _print_table(rows, gpu_gib)
        if json_path:
            _write_json(json_path, model, sizes, setup, gpu_gib, [row for rows in tables for row in rows])
    except CommandError as error:
        typer.echo(shown(f"error: {error}", sys.stderr), err=True)
        raise typer.Exit(1) from error


def _fits(row: Estimate, gpu_gib: float) -> bool:
    return row.weight_bytes + row.buffer_bytes <= gpu_gib * 2**30


def _print_assumptions(model: str, sizes: Sizes, setup: Setup) -> None:
    inside, between = (
        f"{link.gb_per_s:g} GB/s and {link.latency_us:g} µs" for link in (setup.inside_node, setup.between_nodes)
    )
    print(
        f"{model}: {sizes.routed_layers} routed layers, {sizes.experts} experts of {sizes.hidden} by {sizes.width}, "
        f"top {sizes.top_k}\n"
        f"{setup.gpus} GPUs, {setup.gpus_per_node} to a node; {setup.weights} weights, {setup.dispatch} dispatch, "
        f"{setup.spare_slots} spare slots, imbalance {setup.imbalance:g}\n"
        f"Assumed links: {inside} in a node, {between} between nodes\n"
        "Modelled, not measured: from those links, uniform routing, and kernel times on one H100.\n"
        f"Each ep_size divides the GPUs, and is at most the number of experts and {MAX_EP_SIZE}.\n"
        "Figures are the busiest rank's. Weights are the whole model's, and the rest is one MoE layer's."
    )


def _print_table(rows: list[Estimate], gpu_gib: float) -> None:
    print(f"\n{rows[0].tokens} tokens a rank, modelled")
    for head in _HEADS:
        print(*(f"{cell:>8}" for cell in head))
    for row in rows:
        memory = f"{row.weight_bytes / 2**30:.1f}", f"{row.buffer_bytes / 2**20:.1f}"
        traffic = (f"{size / 1e6:.2f}" for size in (row.inside_node_bytes, row.between_nodes_bytes))
        times = (f"{us:.0f}" for us in (row.experts_us, row.exchange_us, row.layer_us))
        note = [] if _fits(row, gpu_gib) else [f" over {gpu_gib:g} GiB"]
        print(*(f"{cell:>8}" for cell in (row.ep_size, row.slots, *memory, *traffic, *times)), *note)


def _fields(record: Any) -> dict[str, Any]:
    return {name: _fields(value) if isinstance(value, tuple) else value for name, value in record._asdict().items()}


def _write_json(path: Path, model: str, sizes: Sizes, setup: Setup, gpu_gib: float, rows: list[Estimate]) -> None:
    report = {
        "modelled": True,
        "model": {"name": model, **_fields(sizes)},
        "assumptions": _fields(setup) | {"gpu_gib": gpu_gib, "pack_gb_per_s": PACK_GB_PER_S},
        "results": [row._asdict() | {"fits": _fits(row, gpu_gib)} for row in rows],
    }
    with failing_as(f"cannot write '{path}'"):
        check_replaceable(path, "plan", "modelled", "results")
        path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
