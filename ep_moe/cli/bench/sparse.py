"""`ep-moe bench sparse`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from ep_moe.cli.bench.common import JsonOption, PeersOption, find_peers, parse_sizes, start_table

_DEFAULTS = {
    "prefill": ["128,4096,8192"],
    "decode": ["128,64,8192", "128,1,8192"],
    "index-prefill": ["4096,8192", "4096,131072"],
    "index-decode": ["64,8192", "64,131072", "1,131072"],
}
_FORMS = {
    "prefill": "HEADS,TOKENS,LENGTH",
    "decode": "HEADS,BATCH,LENGTH",
    "index-prefill": "TOKENS,LENGTH",
    "index-decode": "BATCH,LENGTH",
}


def _option(workload: str) -> Any:
    return typer.Option(f"--{workload}", help=f"{_FORMS[workload]}. Default: {' '.join(_DEFAULTS[workload])}.")


def sparse(
    prefills: Annotated[list[str] | None, _option("prefill")] = None,
    decodes: Annotated[list[str] | None, _option("decode")] = None,
    index_prefills: Annotated[list[str] | None, _option("index-prefill")] = None,
    index_decodes: Annotated[list[str] | None, _option("index-decode")] = None,
    top_k: Annotated[int, typer.Option(min=4, max=32768, help="The tokens that each query attends to.")] = 2048,
    rope: Annotated[bool, typer.Option(help="Keys have a RoPE part of 64, as in DeepSeek-V3.2.")] = True,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time sparse MLA and the indexer beside plain PyTorch and the floor. Given a case, the defaults do not run."""
    from ep_moe.bench.sparse import run_attention, run_indexer

    given = dict(zip(_FORMS, (prefills, decodes, index_prefills, index_decodes), strict=True))
    cases = [
        (workload, parse_sizes(text, f"--{workload}", _FORMS[workload]))
        for workload, texts in (given if any(given.values()) else _DEFAULTS).items()
        for text in texts or ()
    ]
    for workload, (*_, tokens, length) in cases:
        if workload.startswith("index") and length < (least := max(4, tokens if workload == "index-prefill" else 0)):
            raise typer.BadParameter(f"LENGTH is {length}, expected at least {least}", param_hint=f"--{workload}")
    peers = find_peers("sparse", peer_names)
    device, record = start_table(json_path, "workload", ["case", "ep_moe µs", "PyTorch µs", "floor µs", "error"], peers)
    for workload, sizes in cases:
        arguments = sizes[-2], sizes[-1], top_k, workload.endswith("decode"), device
        is_index = workload.startswith("index")
        result = run_indexer(*arguments) if is_index else run_attention(sizes[0], 64 * rope, *arguments, [*peers])
        case, times = ",".join(map(str, sizes)), [f"{us:.0f}" for us in (result.us, result.torch_us, result.floor_us)]
        entry = {"workload": workload, "case": case, "top_k": top_k, "rope": rope and not is_index, **asdict(result)}
        record(workload, [case, *times, f"{result.error:.1e}"], entry)
