"""`ep-moe train`: fine-tune or pre-train a model whose experts are split across the ranks."""

import inspect
from typing import Any

import typer

from ep_moe.cli.train.options import BackendName, Options


def train(**given: Any) -> None:
    """Fine-tune or pre-train a model. Under torchrun, its experts and everything else are split across the ranks."""
    options = Options(**given)
    if options.lora_alpha is not None and options.lora_rank is None:
        raise typer.BadParameter("it needs --lora-rank", param_hint="--lora-alpha")
    if options.lora_rank is not None and options.pretrains:
        raise typer.BadParameter("MODEL is a config, so there are no weights to adapt", param_hint="--lora-rank")
    if options.deepspeed_config is not None and options.backend != BackendName.deepspeed:
        raise typer.BadParameter("it needs --backend deepspeed", param_hint="--deepspeed-config")
    if options.steps is not None and options.epochs != Options.epochs:
        raise typer.BadParameter("--steps decides the length of the run: give one of the two", param_hint="--epochs")
    if options.eval_data and options.eval_fraction not in (0, Options.eval_fraction):
        raise typer.BadParameter(
            "nothing is held out with --eval-data: give one of the two", param_hint="--eval-fraction"
        )
    from ep_moe.cli.train.run import run

    run(options)


# Typer reads a command's options from its signature.
vars(train)["__signature__"] = inspect.signature(Options)
