"""`ep-moe bench train`."""

from dataclasses import asdict, replace
from importlib.util import find_spec
from typing import Annotated, Any

import torch.distributed as dist
import typer

from ep_moe.cli.bench.common import JsonOption, PeersOption, find_peers, parse_shape, start_table

_CASES = (
    "full, packed, packed-16k, packed-uneven, small, lora-4k, lora-16k, lora-4k-nf4, deepseek-v2-lite, gpt-oss-20b or "
    "gpt-oss-120b"
)


def train(
    names: Annotated[
        list[str] | None, typer.Option("--case", help=f"{_CASES}. Default: a model of the sizes below.")
    ] = None,
    layers: Annotated[
        int | None, typer.Option(min=1, help="Default: the case's, or as many as stock transformers fits.")
    ] = None,
    shape: Annotated[str, typer.Option(help="The experts, as for the other benchmarks.")] = "qwen3",
    vocab_size: Annotated[int, typer.Option(min=1)] = 151936,
    batch_size: Annotated[int, typer.Option(min=1)] = 4,
    seq_len: Annotated[int, typer.Option(min=2)] = 4096,
    compile_too: Annotated[bool, typer.Option("--compile/--no-compile", help="Also time both compiled.")] = True,
    json_path: JsonOption = None,
    peer_names: PeersOption = None,
) -> None:
    """Time forward and backward of a whole model, beside stock transformers. The LoRA cases need PEFT."""
    from ep_moe.bench.train import CASES, Case, Way, layers_that_fit, run_case

    sized = Case(parse_shape(shape), vocab_size, batch_size, seq_len)
    for name in names or ():
        if name not in CASES:
            raise typer.BadParameter(f"'{name}', expected {_CASES}", param_hint="--case")
        if sized != Case():
            raise typer.BadParameter("a case has its own sizes, of which only --layers can change", param_hint="--case")
        if CASES[name].lora_rank and find_spec("peft") is None:
            raise typer.BadParameter(f"{name} is checked against PEFT, which is not installed", param_hint="--case")
    peers = find_peers("train", peer_names)
    ways = [Way(who, compiled) for who in ("transformers", "ep_moe") for compiled in (False, True)[: 1 + compile_too]]
    columns = ["who", "compiled", "layers", "ms", "tokens/s", "peak GiB", "loss"]
    device, record = start_table(json_path, "case", columns, peers, peers_in_rows=True)
    try:
        for name, case in {name: CASES[name] for name in names}.items() if names else [("sized", sized)]:
            case = replace(case, layers=layers or (case.layers if names else layers_that_fit(case, device)))
            for result in run_case(case, [*ways, *map(Way, peers)], device):
                cells = [result.who, "yes" if result.compiled else "no", str(result.layers)]
                record(name, [*cells, *_figures(result)], {"case": name, **asdict(result)})
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _figures(result: Any) -> list[str]:
    if result.ms is None:
        return ["out of memory"]
    return [f"{result.ms:.1f}", f"{result.tokens_per_second:.0f}", f"{result.peak_gib:.1f}", f"{result.loss:.4f}"]
