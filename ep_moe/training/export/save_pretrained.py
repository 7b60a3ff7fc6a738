"""`save_pretrained` for a split model. transformers' own would write one rank's shards."""

import functools
import os
import threading
import warnings
from typing import Any

from torch import nn

from ep_moe.hf.compat import is_model
from ep_moe.hf.origin import resized_embeddings
from ep_moe.hf.peft import family_names
from ep_moe.moe.module_state import split_state
from ep_moe.parallel.collectives import fail_together, is_first
from ep_moe.parallel.dtensor import full_tensor
from ep_moe.sharding.state import group_of
from ep_moe.training.adapters import adapter_settings
from ep_moe.training.export.adapters import export_adapters
from ep_moe.training.export.pretrained import export_pretrained

_RULE = "every rank must make the call that saves a split model"
_PATIENCE = 30  # seconds
# accelerate's recipe passes these. The first rank writes safetensors, whatever they say.
_WITHOUT_EFFECT = {"is_main_process", "save_function", "safe_serialization"}


def replace_save_pretrained(model: nn.Module) -> None:
    if is_model(model):
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model)


def saves_adapters(model: nn.Module) -> bool:
    """Whether it has our adapters, or is a `PeftModel`."""
    return adapter_settings(model) is not None or (hasattr(model, "peft_config") and not is_model(model))


def save_trained(model: Any, folder: str | os.PathLike, tokenizer: Any = None, refusal: str | None = None) -> None:
    """Write the adapters alone, as PEFT does, or else the model. Every rank calls it, and raises any's `refusal`."""
    _wait_for_all(model, refusal)
    if not saves_adapters(model):
        export_pretrained(model, folder, tokenizer=tokenizer)
        return
    (_save_peft if adapter_settings(model) is None else export_adapters)(model, folder)
    with fail_together(group := group_of(model)):
        if tokenizer is not None and is_first(group):
            tokenizer.save_pretrained(folder)


def _save_pretrained(model: nn.Module, save_directory: str | os.PathLike, **options: Any) -> None:
    unknown = [name for name, value in options.items() if name not in _WITHOUT_EFFECT and value is not None]
    refusal = f"save_pretrained takes no {unknown[0]} on a split model: see export_pretrained" if unknown else None
    save_trained(model, save_directory, refusal=refusal)


def _wait_for_all(model: nn.Module, refusal: str | None) -> None:
    """Under the usual `if rank == 0:`, that rank would otherwise wait in silence until the group's timeout."""
    cpus = split_state(model).cpus
    assert cpus is not None
    reminder = threading.Timer(_PATIENCE, warnings.warn, [f"still waiting for the other ranks: {_RULE}"])
    reminder.start()
    try:
        cpus.check_same({_RULE: ["a save"]}, refusal)
    except RuntimeError as error:
        raise RuntimeError(_RULE) from error
    finally:
        reminder.cancel()


def _save_peft(model: Any, folder: str | os.PathLike) -> None:
    state, group, resized = model.state_dict(keep_vars=True), group_of(model), resized_embeddings(model)
    of_base = family_names(model, state)
    own = {
        name: full_tensor(tensor.detach())
        for name, tensor in state.items()
        if name not in of_base or tensor.requires_grad or tensor in resized
    }
    with fail_together(group):
        if is_first(group):
            type(model).save_pretrained(model, os.fspath(folder), state_dict=own, save_embedding_layers=bool(resized))
