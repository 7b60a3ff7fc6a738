"""`ep-moe bench generate`."""

from dataclasses import asdict, replace
from typing import Annotated

import typer

from ep_moe.cli.bench.common import JsonOption, start_table

_DEFAULT_JOBS = {
    "qwen3-30b-a3b": ["mixed", "first-token", "single"],
    "gpt-oss-20b": ["1024-1024", "first-token", "single"],
    "qwen3.5-35b-a3b": ["mixed", "first-token", "single"],
}
_MODELS, _JOBS = "qwen3-30b-a3b, gpt-oss-20b or qwen3.5-35b-a3b", "mixed, first-token, single or 1024-1024"


def generate(
    models: Annotated[list[str] | None, typer.Option("--model", help=f"{_MODELS}. Default: all.")] = None,
    jobs: Annotated[list[str] | None, typer.Option("--job", help=f"{_JOBS}. Default: three for each model.")] = None,
    layers: Annotated[int | None, typer.Option(min=4, help="Fewer layers, for a card with under 80 GB.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, max=4096, help="Default: the job's.")] = None,
    stock_seconds: Annotated[float, typer.Option(min=0, help="The most that transformers gets for a job.")] = 60,
    json_path: JsonOption = None,
) -> None:
    """Time whole jobs on the Engine with random weights, beside their floor and transformers' continuous batching."""
    from ep_moe.bench import measure
    from ep_moe.bench.generate import JOBS, Rates, run_job
    from ep_moe.bench.models import random_model

    for option, names, known, expected in ("--model", models, _DEFAULT_JOBS, _MODELS), ("--job", jobs, JOBS, _JOBS):
        if unknown := [name for name in names or () if name not in known]:
            raise typer.BadParameter(f"'{unknown[0]}', expected {expected}", param_hint=option)
    columns = ["job", "seconds", "floor", "x floor", "new tokens/s", "stock", "error"]
    device, record = start_table(json_path, "model", columns)
    rates = Rates(measure.read_bytes_per_us(), measure.flops_per_us())
    for name in models or _DEFAULT_JOBS:
        measure.free_gib()
        model = random_model(name, device, **({} if layers is None else {"num_hidden_layers": layers}))
        for job in jobs or _DEFAULT_JOBS[name]:
            measure.free_gib()
            result = run_job(model, replace(JOBS[job], requests=requests or JOBS[job].requests), rates, stock_seconds)
            stock, floor = result.transformers_new_tokens_per_second, result.floor_seconds
            cells = [job, f"{result.seconds:.4f}", f"{floor:.4f}", f"{result.seconds / floor:.2f}"]
            cells += [f"{result.new_tokens_per_second:.0f}", "-" if stock is None else f"{stock:.0f}"]
            case = {"model": name, "layers": len(model.layers), "job": job}
            record(name, [*cells, f"{result.logprob_error:.3f}"], case | asdict(result) | rates._asdict())
            if result.transformers_note:
                typer.echo(f"transformers: {result.transformers_note}", err=True)
        del model
