"""`ep-moe bench mla`, `sparse` and `kda`. Each has an option for each workload, whose values are a case's sizes."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from ep_moe.cli.bench.common import JsonOption, PeersOption, find_peers, parse_sizes, start_table

# For each workload, the form of a case and the default cases.
_Workloads = dict[str, tuple[str, list[str]]]
_MLA: _Workloads = {
    "decode": ("HEADS,BATCH,LENGTH", ["16,64,4096", "128,64,4096", "16,1,32768", "128,1,32768"]),
    "prefill": ("HEADS,TOKENS", ["128,4096"]),
}
_SPARSE: _Workloads = {
    "prefill": ("HEADS,TOKENS,LENGTH", ["128,4096,8192"]),
    "decode": ("HEADS,BATCH,LENGTH", ["128,64,8192", "128,1,8192"]),
    "index-prefill": ("TOKENS,LENGTH", ["4096,8192", "4096,131072"]),
    "index-decode": ("BATCH,LENGTH", ["64,8192", "64,131072", "1,131072"]),
}
_KDA: _Workloads = {"prefill": ("HEADS,TOKENS", ["32,8192"]), "decode": ("HEADS,BATCH", ["32,64", "32,1"])}
_COLUMNS = ["case", "ep_moe µs", "PyTorch µs", "floor µs", "error"]


def _option(workloads: _Workloads, name: str) -> Any:
    form, defaults = workloads[name]
    return typer.Option(f"--{name}", help=f"{form}. Default: {' '.join(defaults)}.")


def mla(
    decodes: Annotated[list[str] | None, _option(_MLA, "decode")] = None,
    prefills: Annotated[list[str] | None, _option(_MLA, "prefill")] = None,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time MLA decode and prefill beside plain PyTorch and the floor. With a case given, the defaults do not run."""
    from ep_moe.bench.mla import run_decode, run_prefill

    cases, peers = _cases(_MLA, decodes, prefills), find_peers("mla", peer_names)
    device, record = start_table(json_path, "workload", _COLUMNS, peers)
    for workload, case, sizes in cases:
        run: Any = run_decode if workload == "decode" else run_prefill
        result = run(*sizes, device, [*peers])
        record(workload, [case, *_cells(result)], {"workload": workload, "case": case, **asdict(result)})


def sparse(
    prefills: Annotated[list[str] | None, _option(_SPARSE, "prefill")] = None,
    decodes: Annotated[list[str] | None, _option(_SPARSE, "decode")] = None,
    index_prefills: Annotated[list[str] | None, _option(_SPARSE, "index-prefill")] = None,
    index_decodes: Annotated[list[str] | None, _option(_SPARSE, "index-decode")] = None,
    top_k: Annotated[int, typer.Option(min=4, max=32768, help="The tokens that each query attends to.")] = 2048,
    rope: Annotated[bool, typer.Option(help="Keys have a RoPE part of 64, as in DeepSeek-V3.2.")] = True,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time sparse MLA and the indexer beside plain PyTorch and the floor. Given a case, the defaults do not run."""
    from ep_moe.bench.sparse import run_attention, run_indexer

    cases = _cases(_SPARSE, prefills, decodes, index_prefills, index_decodes)
    for workload, _, (*_, tokens, length) in cases:
        if workload.startswith("index") and length < (least := max(4, tokens if workload == "index-prefill" else 0)):
            raise typer.BadParameter(f"LENGTH is {length}, expected at least {least}", param_hint=f"--{workload}")
    peers = find_peers("sparse", peer_names)
    device, record = start_table(json_path, "workload", _COLUMNS, peers)
    for workload, case, sizes in cases:
        arguments = sizes[-2], sizes[-1], top_k, workload.endswith("decode"), device
        is_index = workload.startswith("index")
        result = run_indexer(*arguments) if is_index else run_attention(sizes[0], 64 * rope, *arguments, [*peers])
        entry = {"workload": workload, "case": case, "top_k": top_k, "rope": rope and not is_index, **asdict(result)}
        record(workload, [case, *_cells(result)], entry)


def kda(
    prefills: Annotated[list[str] | None, _option(_KDA, "prefill")] = None,
    decodes: Annotated[list[str] | None, _option(_KDA, "decode")] = None,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time KDA prefill and decode beside the memory floor. With a case given, the defaults do not run."""
    from ep_moe.bench.kda import run_case

    cases, peers = _cases(_KDA, prefills, decodes), find_peers("kda", peer_names)
    device, record = start_table(json_path, "workload", ["case", "scope", "ep_moe µs", "floor µs", "error"], peers)
    for workload, case, (heads, count) in cases:
        batch, length = (count, 1) if workload == "decode" else (1, count)
        for result in run_case(heads, batch, length, device, [*peers]):
            cells = [case, result.scope, f"{result.us:.0f}", f"{result.floor_us:.0f}", f"{result.error:.1e}"]
            record(workload, cells, {"workload": workload, "case": case, **asdict(result)})


def _cases(workloads: _Workloads, *given: list[str] | None) -> list[tuple[str, str, list[int]]]:
    """Each case's workload, name and sizes. `given` are the options' values, in the order of `workloads`."""
    cases = []
    for (workload, (form, defaults)), texts in zip(workloads.items(), given, strict=True):
        for text in (texts or []) if any(given) else defaults:
            sizes = parse_sizes(text, f"--{workload}", form)
            cases.append((workload, ",".join(map(str, sizes)), sizes))
    return cases


def _cells(result: Any) -> list[str]:
    return [*(f"{us:.0f}" for us in (result.us, result.torch_us, result.floor_us)), f"{result.error:.1e}"]
