"""`ep-moe bench experts`, `permute` and `quantized`: the commands that take a layer's `--shape`."""

import re
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ep_moe.cli.bench.common import JsonOption, PeersOption, ShapesOption, find_peers, parse_shape, start_table


def experts(
    shapes: ShapesOption = None,
    workloads: Annotated[
        list[str] | None,
        typer.Option(
            "--workload",
            help="train-TOKENS or forward-TOKENS, then -zipf or -granite for skewed routing. "
            "Default: train-16384, forward-8192/256/32/1.",
        ),
    ] = None,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time fused_experts beside transformers' grouped_mm and the cuBLAS or memory floor."""
    from ep_moe.bench.cases import WORKLOADS
    from ep_moe.bench.experts import run_case

    def cells(result: Any) -> list[str]:
        saved = [result.saved_mib, result.transformers_saved_mib]
        numbers = [result.us, result.eager_us, result.transformers_us, result.floor_us, *saved]
        return ["-" if number is None else f"{number:.0f}" for number in numbers] + [f"{result.error:.1e}"]

    columns = ["ep_moe µs", "eager µs", "transformers", "floor µs", "saved MiB", "transformers", "error"]
    cases, peers = {name: _workload(name) for name in workloads or WORKLOADS}, find_peers("experts", peer_names)
    _run(partial(run_case, peers=[*peers]), shapes, cases, columns, cells, json_path, peers)


def permute(
    shapes: ShapesOption = None, tokens: Annotated[int, typer.Option(min=1)] = 8192, json_path: JsonOption = None
) -> None:
    """Time moe_permute and moe_unpermute against the card's copy bandwidth."""
    from ep_moe.bench.permute import run_case

    def cells(result: Any) -> list[str]:
        times = (result.permute_us, result.unpermute_us)
        return [cell for us in times for cell in (f"{us:.0f}", f"{result.copy_us / us:.0%}")]

    columns = ["permute µs", "of copy", "unpermute µs", "of copy"]
    _run(run_case, shapes, {f"permute-{tokens}": tokens}, columns, cells, json_path)


def quantized(
    shapes: ShapesOption = None,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help="Default: 8192, 256, 32 and 1.")] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option("--format", help="FP8, Q8_0, Q4_K, Q6_K, MXFP4, NVFP4, INT4 or NF4. Default: all."),
    ] = None,
    json_path: JsonOption = None,
) -> None:
    """Time experts with quantised weights beside fused_experts in bf16."""
    from ep_moe.bench.cases import SHAPES
    from ep_moe.bench.quantized import ROW_MULTIPLES, run_shape

    cases = {name: parse_shape(name) for name in shapes or SHAPES}
    formats = formats or list(ROW_MULTIPLES)
    for format in formats:
        if format not in ROW_MULTIPLES:
            raise typer.BadParameter(f"'{format}', expected one of {', '.join(ROW_MULTIPLES)}", param_hint="--format")
        block = ROW_MULTIPLES[format]
        for name, shape in cases.items():
            if shape.hidden % block or shape.width % block:
                problem = f"'{name}', expected HIDDEN and WIDTH to be multiples of {block} for {format}"
                raise typer.BadParameter(problem, param_hint="--shape")
    columns = ["tokens", "format", "activations", "µs", "bf16 µs", "speed-up", "error"]
    device, record = start_table(json_path, "shape", columns)
    for name, shape in cases.items():
        for count, result in run_shape(shape, tokens or [8192, 256, 32, 1], formats, device):
            case = [str(count), result.format, "FP8" if result.fp8_activations else "bf16"]
            times = [f"{result.us:.0f}", f"{result.bf16_us:.0f}", f"{result.bf16_us / result.us:.2f}"]
            record(name, [*case, *times, f"{result.error:.1e}"], {"shape": name, "tokens": count, **asdict(result)})


def _run(
    run_case: Callable[..., Any],
    shape_names: list[str] | None,
    workloads: dict[str, Any],
    columns: list[str],
    cells: Callable[[Any], list[str]],
    json_path: Path | None,
    peers: dict[str, str] | None = None,
) -> None:
    from ep_moe.bench.cases import SHAPES

    shapes = {name: parse_shape(name) for name in shape_names or SHAPES}
    device, record = start_table(json_path, "workload", ["shape", *columns], peers)
    for workload_name, workload in workloads.items():
        for shape_name, shape in shapes.items():
            result = run_case(shape, workload, device)
            entry = {"workload": workload_name, "shape": shape_name, **asdict(result)}
            record(workload_name, [shape_name, *cells(result)], entry)


def _workload(text: str) -> Any:
    from ep_moe.bench.cases import SKEWS, Workload

    parts = re.fullmatch(rf"(train|forward)-([1-9]\d*)(?:-({'|'.join(SKEWS)}))?", text)
    if not parts:
        expected = f"train-TOKENS or forward-TOKENS, which -{' or -'.join(SKEWS)} may follow"
        raise typer.BadParameter(f"'{text}', expected {expected}", param_hint="--workload")
    return Workload(int(parts[2]), parts[1] == "train", parts[3])
