"""`ep-moe bench mla`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from ep_moe.cli.bench.common import JsonOption, PeersOption, find_peers, parse_sizes, start_table

_DECODES = ["16,64,4096", "128,64,4096", "16,1,32768", "128,1,32768"]
_PREFILLS = ["128,4096"]


def mla(
    decodes: Annotated[
        list[str] | None, typer.Option("--decode", help=f"HEADS,BATCH,LENGTH. Default: {' '.join(_DECODES)}.")
    ] = None,
    prefills: Annotated[
        list[str] | None, typer.Option("--prefill", help=f"HEADS,TOKENS. Default: {' '.join(_PREFILLS)}.")
    ] = None,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time MLA decode and prefill beside plain PyTorch and the floor. With a case given, the defaults do not run."""
    from ep_moe.bench.mla import run_decode, run_prefill

    if not (decodes or prefills):
        decodes, prefills = _DECODES, _PREFILLS
    cases: list[tuple[str, Any, list[int]]] = [
        *(("decode", run_decode, parse_sizes(text, "--decode", "HEADS,BATCH,LENGTH")) for text in decodes or ()),
        *(("prefill", run_prefill, parse_sizes(text, "--prefill", "HEADS,TOKENS")) for text in prefills or ()),
    ]
    peers = find_peers("mla", peer_names)
    device, record = start_table(json_path, "workload", ["case", "ep_moe µs", "PyTorch µs", "floor µs", "error"], peers)
    for workload, run, sizes in cases:
        result, case = run(*sizes, device, [*peers]), ",".join(map(str, sizes))
        times = [f"{us:.0f}" for us in (result.us, result.torch_us, result.floor_us)]
        record(workload, [case, *times, f"{result.error:.1e}"], {"workload": workload, "case": case, **asdict(result)})
