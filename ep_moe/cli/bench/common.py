"""What the `ep-moe bench` commands share: their options, and the table that they print and store."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ep_moe._utils.checks import MAX_EXPERTS
from ep_moe._utils.files import check_replaceable
from ep_moe.bench import measure
from ep_moe.bench.cases import NAMED_SHAPES, Shape
from ep_moe.bench.peers import peers_of, version_of

ShapesOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        help="qwen3, olmoe, mixtral, dsv3, gpt-oss, glm5, or HIDDEN,WIDTH,EXPERTS,TOP_K. Default: the first four.",
    ),
]
JsonOption = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the results to this file.")]
PeersOption = Annotated[
    list[str] | None, typer.Option("--peer", help="Also time this library, or with 'all' each one that is installed.")
]


def find_peers(benchmark: str, names: list[str] | None) -> dict[str, str]:
    """The versions of the peers to time. Those that are absent are named, which is an error unless `all` was asked."""
    known, names = peers_of(benchmark), names or []
    for name in names:
        if name not in [*known, "all"]:
            raise typer.BadParameter(f"'{name}', expected {', '.join(known)} or all", param_hint="--peer")
        if name != "all" and version_of(name) is None:
            raise typer.BadParameter(f"{name} is not installed", param_hint="--peer")
    versions = {name: version_of(name) for name in (known if "all" in names else names)}
    if absent := [name for name, version in versions.items() if version is None]:
        print(f"Peers that are not installed: {', '.join(absent)}")
    return {name: version for name, version in versions.items() if version is not None}


def start_table(
    json_path: Path | None,
    label: str,
    columns: list[str],
    peers: dict[str, str] | None = None,
    peers_in_rows: bool = False,
) -> tuple[torch.device, Callable[..., None]]:
    """Print the table's head. Return the device, and a function that prints a row and stores its entry."""
    check_json_path(json_path)
    device, peers = gpu(), peers or {}
    report: dict[str, Any] = {"machine": measure.machine() | peers, "results": []}
    print(", ".join(f"{name} {value}" for name, value in report["machine"].items()))
    peers = {} if peers_in_rows else peers
    _print_row(label, [*columns, *peers])

    def record(label: str, cells: list[str], entry: dict[str, Any]) -> None:
        outcomes = entry.get("peers", {})
        failed = {name: reason for name, reason in outcomes.items() if isinstance(reason, str)}
        shown = {name: "failed" if name in failed else f"{us:.1f}" for name, us in outcomes.items()}
        _print_row(label, [*cells, *(shown.get(name, "-") for name in peers)])
        for name, reason in failed.items():
            typer.echo(f"{name} was not timed: {reason}", err=True)
        report["results"].append(entry)
        if json_path:  # after each case, so that an interruption loses nothing
            json_path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")

    return device, record


def _print_row(label: str, cells: Iterable[str]) -> None:
    print(f"{label:<19}", *(f"{cell:>12}" for cell in cells), flush=True)


def check_json_path(path: Path | None) -> None:
    if path is None:
        return
    try:
        check_replaceable(path, "benchmark report", "machine", "results")
        existed = path.exists()
        path.open("a").close()
    except OSError as error:
        raise typer.BadParameter(
            f"cannot write '{path}': {error.strerror}" if error.strerror else str(error), param_hint="--json"
        ) from None
    if not existed:
        path.resolve().unlink()  # of a link, the file that was just made


def gpu() -> torch.device:
    if not torch.cuda.is_available():
        typer.echo("error: the benchmarks need a GPU, and torch finds none", err=True)
        raise typer.Exit(1)
    return torch.device("cuda")


def parse_shape(text: str) -> Shape:
    if text in NAMED_SHAPES:
        return NAMED_SHAPES[text]
    sizes = [int(size) if size.strip().isdecimal() else 0 for size in text.split(",")]
    if len(sizes) != 4 or min(sizes) < 1 or sizes[3] > sizes[2]:
        expected = f"{', '.join(NAMED_SHAPES)}, or HIDDEN,WIDTH,EXPERTS,TOP_K with TOP_K at most EXPERTS"
        raise typer.BadParameter(f"'{text}', expected {expected}", param_hint="--shape")
    if sizes[0] % 8 or sizes[1] % 8 or sizes[2] > MAX_EXPERTS:  # torch's `grouped_mm` takes no other widths
        expected = f"HIDDEN and WIDTH in multiples of 8, and at most {MAX_EXPERTS} EXPERTS"
        raise typer.BadParameter(f"'{text}', expected {expected}", param_hint="--shape")
    return Shape(*sizes)


def parse_sizes(text: str, option: str, form: str) -> list[int]:
    sizes = text.split(",")
    if len(sizes) != len(form.split(",")) or not all(size.strip().isdecimal() and int(size) for size in sizes):
        raise typer.BadParameter(f"'{text}', expected {form}, all positive", param_hint=option)
    return [int(size) for size in sizes]
