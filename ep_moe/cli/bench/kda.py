"""`ep-moe bench kda`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from ep_moe.cli.bench.common import JsonOption, PeersOption, find_peers, parse_sizes, start_table

_PREFILLS = ["32,8192"]
_DECODES = ["32,64", "32,1"]


def kda(
    prefills: Annotated[
        list[str] | None, typer.Option("--prefill", help=f"HEADS,TOKENS. Default: {' '.join(_PREFILLS)}.")
    ] = None,
    decodes: Annotated[
        list[str] | None, typer.Option("--decode", help=f"HEADS,BATCH. Default: {' '.join(_DECODES)}.")
    ] = None,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time KDA prefill and decode beside the memory floor. With a case given, the defaults do not run."""
    from ep_moe.bench.kda import run_decode, run_prefill

    if not (prefills or decodes):
        prefills, decodes = _PREFILLS, _DECODES
    cases: list[tuple[str, Any, list[int]]] = [
        *(("prefill", run_prefill, parse_sizes(text, "--prefill", "HEADS,TOKENS")) for text in prefills or ()),
        *(("decode", run_decode, parse_sizes(text, "--decode", "HEADS,BATCH")) for text in decodes or ()),
    ]
    peers = find_peers("kda", peer_names)
    device, record = start_table(json_path, "workload", ["case", "scope", "ep_moe µs", "floor µs", "error"], peers)
    for workload, run, sizes in cases:
        case = ",".join(map(str, sizes))
        for result in run(*sizes, device, [*peers]):
            cells = [case, result.scope, f"{result.us:.0f}", f"{result.floor_us:.0f}", f"{result.error:.1e}"]
            record(workload, cells, {"workload": workload, "case": case, **asdict(result)})
