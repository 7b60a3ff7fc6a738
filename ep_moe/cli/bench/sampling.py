"""`ep-moe bench sampling`."""

from dataclasses import asdict
from itertools import product
from typing import Annotated

import typer

from ep_moe.cli.bench.common import JsonOption, PeersOption, find_peers, start_table


def sampling(
    filters: Annotated[
        list[str] | None, typer.Option("--filter", help="TOP_K,TOP_P. Default: 50,0.9 and 0,0.9.")
    ] = None,
    batches: Annotated[list[int] | None, typer.Option("--batch", min=1, help="Default: 1, 64 and 256.")] = None,
    vocab: int = 151936,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time the top-k and top-p sampler beside plain PyTorch and the memory floor."""
    from ep_moe.bench.sampling import run_case
    from ep_moe.kernels.sampling.operators import MAX_VOCAB

    settings = [_filter(text) for text in filters or ["50,0.9", "0,0.9"]]
    if not 1 <= vocab <= MAX_VOCAB:
        raise typer.BadParameter(f"{vocab}, expected 1 to {MAX_VOCAB}", param_hint="--vocab")
    columns = ["batch", "sample µs", "slowest µs", "eager µs", "logits µs", "PyTorch µs", "floor µs"]
    peers = find_peers("sampling", peer_names)
    device, record = start_table(json_path, "k,p", columns, peers)
    for (k, p), batch in product(settings, batches or [1, 64, 256]):
        result = asdict(run_case(batch, vocab, k, p, device, [*peers]))
        entry = {"top_k": k, "top_p": p, "batch": batch, "vocab": vocab, **result}
        record(f"{k},{p}", [str(batch), *(f"{us:.1f}" for key, us in result.items() if key != "peers")], entry)


def _filter(text: str) -> tuple[int, float]:
    k, _, p = text.partition(",")
    if not (k.isdecimal() and len(k) < 10 and p.replace(".", "", 1).isdecimal() and float(p) <= 1):
        raise typer.BadParameter(f"'{text}', expected TOP_K,TOP_P with TOP_P from 0 to 1", param_hint="--filter")
    return int(k), float(p)
