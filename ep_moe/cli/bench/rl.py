"""`ep-moe bench rl`."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Annotated

import torch.distributed as dist
import typer

from ep_moe.cli.bench.common import JsonOption, start_table

_PARTS = ("generate", "train", "update-full", "grpo", "update-lora")
_NAMES = f"{', '.join(_PARTS[:-1])} or {_PARTS[-1]}"


def rl(
    parts: Annotated[list[str] | None, typer.Option("--part", help=f"{_NAMES}. Default: all.")] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Default: 48, and 10 where all weights train.")] = None,
    exact: Annotated[bool, typer.Option(help="The mode of the GRPO step and the updates.")] = True,
    json_path: JsonOption = None,
) -> None:
    """Time exact mode beside the plain one, weight updates, sleep and wake, and a GRPO step, which needs TRL."""
    from ep_moe.bench import rl as bench

    chosen = parts or list(_PARTS)
    if unknown := [part for part in chosen if part not in _PARTS]:
        raise typer.BadParameter(f"'{unknown[0]}', expected {_NAMES}", param_hint="--part")
    if "grpo" in chosen and find_spec("trl") is None:
        raise typer.BadParameter("grpo needs TRL, which is not installed", param_hint="--part")
    device, record = start_table(json_path, "part", ["value", "figure"])
    trained: list = []  # the GRPO step's model and Engine, which take long to build

    def figures_of(part: str) -> Iterable[tuple[str, float]]:
        if part in ("generate", "train"):
            return (bench.generation_cost if part == "generate" else bench.training_cost)(layers, device)
        if part == "grpo":
            return bench.grpo_step(layers, exact, trained.extend)
        if part == "update-lora":
            return bench.update_times(*trained) if trained else bench.adapter_update(layers, exact)
        return bench.full_update(layers, exact)

    try:
        for part in sorted(set(chosen), key=_PARTS.index):
            bench.train.free_memory()
            mode = {} if part in ("generate", "train") else {"exact": exact}
            for name, value in figures_of(part):
                entry = {"part": part, "layers": layers, **mode, "figure": name, "value": value}
                record(part, [f"{value:.5g}", f"{name:<12}"], entry)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
