"""`ep-moe bench decode`."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from ep_moe.cli.bench.common import JsonOption, start_table


class Model(StrEnum):
    qwen3 = "qwen3-30b-a3b"
    deepseek = "deepseek-v2-lite"


def decode(
    models: Annotated[list[Model] | None, typer.Option("--model", help="Default: both.")] = None,
    batches: Annotated[list[int] | None, typer.Option("--batch", min=1, max=4096, help="Default: 1 and 64.")] = None,
    context: Annotated[int, typer.Option(min=1, max=32768, help="The tokens in each prompt.")] = 1024,
    layers: Annotated[int | None, typer.Option(min=2, help="Fewer layers, for a card with under 80 GB.")] = None,
    json_path: JsonOption = None,
) -> None:
    """Time the Engine's decode step on whole models with random weights, beside transformers and the floor."""
    from ep_moe.bench import measure
    from ep_moe.bench.decode import run_decode
    from ep_moe.bench.models import random_model

    columns = ["batch", "ep_moe ms", "eager ms", "stock ms", "floor ms", "x floor", "error"]
    device, record = start_table(json_path, "model", columns)
    bandwidth = measure.read_bytes_per_us()
    for name in [choice.value for choice in models or Model]:
        measure.free_gib()
        model = random_model(name, device, **({} if layers is None else {"num_hidden_layers": layers}))
        for batch in batches or (1, 64):
            result = run_decode(model, batch, context, bandwidth)
            figures = result.ms, result.eager_ms, result.transformers_ms, result.floor_ms, result.ms / result.floor_ms
            case = {"model": name, "layers": len(model.layers), "batch": batch, "context": context}
            cells = [str(batch), *(f"{figure:.2f}" for figure in figures), f"{result.logprob_error:.3f}"]
            record(name, cells, {**case, **asdict(result), "read_bytes_per_us": bandwidth})
        del model
