"""`ep-moe bench`: times the kernels on this machine's GPU."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

app = typer.Typer(help="Time the kernels on one GPU, and check what they compute.", no_args_is_help=True)

_Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="qwen3, olmoe, mixtral, dsv3, or HIDDEN,WIDTH,EXPERTS,TOP_K. Default: those four."),
]
_Json = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the results to this file.")]


@app.command()
def experts(
    shapes: _Shapes = None,
    workloads: Annotated[
        list[str] | None,
        typer.Option("--workload", help="train-TOKENS or forward-TOKENS. Default: train-16384, forward-8192/256/32/1."),
    ] = None,
    json_path: _Json = None,
) -> None:
    """Time fused_experts beside transformers' grouped_mm and the cuBLAS or memory floor."""
    from ep_moe.benchmarks.cases import WORKLOADS
    from ep_moe.benchmarks.experts import run_case

    def cells(result: Any) -> list[str]:
        saved = [result.saved_mib, result.transformers_saved_mib]
        numbers = [result.us, result.eager_us, result.transformers_us, result.floor_us, *saved]
        return ["-" if number is None else f"{number:.0f}" for number in numbers] + [f"{result.error:.1e}"]

    columns = ["ep_moe µs", "eager µs", "transformers", "floor µs", "saved MiB", "transformers", "error"]
    _run(run_case, shapes, {name: _workload(name) for name in workloads or WORKLOADS}, columns, cells, json_path)


@app.command()
def permute(
    shapes: _Shapes = None, tokens: Annotated[int, typer.Option(min=1)] = 8192, json_path: _Json = None
) -> None:
    """Time moe_permute and moe_unpermute against the card's copy bandwidth."""
    from ep_moe.benchmarks.permute import run_case

    def cells(result: Any) -> list[str]:
        times = (result.permute_us, result.unpermute_us)
        return [cell for us in times for cell in (f"{us:.0f}", f"{result.copy_us / us:.0%}")]

    columns = ["permute µs", "of copy", "unpermute µs", "of copy"]
    _run(run_case, shapes, {f"permute-{tokens}": tokens}, columns, cells, json_path)


@app.command()
def train(
    layers: Annotated[int | None, typer.Option(min=1, help="Default: as many as stock transformers fits.")] = None,
    shape: Annotated[str, typer.Option(help="The experts, as for the other benchmarks.")] = "qwen3",
    vocab_size: Annotated[int, typer.Option(min=1)] = 151936,
    batch_size: Annotated[int, typer.Option(min=1)] = 4,
    seq_len: Annotated[int, typer.Option(min=2)] = 4096,
    compile_too: Annotated[bool, typer.Option("--compile/--no-compile", help="Also time both compiled.")] = True,
    json_path: _Json = None,
) -> None:
    """Time forward and backward of a model with Qwen3-30B-A3B's widths, beside stock transformers."""
    import torch.distributed as dist

    from ep_moe.benchmarks.cases import SHAPES
    from ep_moe.benchmarks.train import Case, layers_that_fit, run_case

    case = Case(SHAPES.get(shape) or _shape(shape), vocab_size, batch_size, seq_len)
    device, record = _start(json_path, "model", ["compiled", "layers", "ms", "tokens/s", "peak GiB", "loss"])
    try:
        for result in run_case(case, layers or layers_that_fit(case, device), compile_too, device):
            cells = [
                f"{result.ms:.1f}",
                f"{result.tokens_per_second:.0f}",
                f"{result.peak_gib:.1f}",
                f"{result.loss:.4f}",
            ]
            record(result.who, ["yes" if result.compiled else "no", str(result.layers), *cells], asdict(result))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _run(
    run_case: Callable[..., Any],
    shape_names: list[str] | None,
    workloads: dict[str, Any],
    columns: list[str],
    cells: Callable[[Any], list[str]],
    json_path: Path | None,
) -> None:
    from ep_moe.benchmarks.cases import SHAPES

    shapes = {name: SHAPES.get(name) or _shape(name) for name in shape_names or SHAPES}
    device, record = _start(json_path, "workload", ["shape", *columns])
    for workload_name, workload in workloads.items():
        for shape_name, shape in shapes.items():
            result = run_case(shape, workload, device)
            entry = {"workload": workload_name, "shape": shape_name, **asdict(result)}
            record(workload_name, [shape_name, *cells(result)], entry)


def _start(json_path: Path | None, label: str, columns: list[str]) -> tuple[Any, Callable[..., None]]:
    """Print the table's head. Return the device, and a function that prints a row and stores its entry."""
    from ep_moe.benchmarks import measure

    if json_path and not json_path.parent.is_dir():
        raise typer.BadParameter(f"the folder '{json_path.parent}' does not exist", param_hint="--json")
    device = _gpu()
    report: dict[str, Any] = {"machine": measure.machine(), "results": []}
    print(", ".join(f"{name} {value}" for name, value in report["machine"].items()))
    _print_row(label, columns)

    def record(label: str, cells: list[str], entry: dict[str, Any]) -> None:
        _print_row(label, cells)
        report["results"].append(entry)
        if json_path:  # after each case, so that an interruption loses nothing
            json_path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")

    return device, record


def _print_row(label: str, cells: Iterable[str]) -> None:
    print(f"{label:<13}", *(f"{cell:>12}" for cell in cells), flush=True)


def _gpu() -> Any:
    import torch

    if not torch.cuda.is_available():
        typer.echo("error: the benchmarks need a GPU, and torch finds none", err=True)
        raise typer.Exit(1)
    return torch.device("cuda")


def _shape(text: str) -> Any:
    from ep_moe.benchmarks.cases import SHAPES, Shape

    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 4 or min(sizes) < 1 or sizes[3] > sizes[2]:
        expected = f"{', '.join(SHAPES)}, or HIDDEN,WIDTH,EXPERTS,TOP_K with TOP_K at most EXPERTS"
        raise typer.BadParameter(f"'{text}', expected {expected}", param_hint="--shape")
    return Shape(*sizes)


def _workload(text: str) -> Any:
    from ep_moe.benchmarks.cases import Workload

    kind, _, tokens = text.partition("-")
    if kind not in ("train", "forward") or not tokens.isdecimal() or int(tokens) < 1:
        raise typer.BadParameter(f"'{text}', expected train-TOKENS or forward-TOKENS", param_hint="--workload")
    return Workload(int(tokens), kind == "train")
