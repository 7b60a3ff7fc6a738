"""`save_pretrained` for a split model. transformers' own would write one rank's shards."""

import functools
import os
import threading
import warnings
from typing import Any

from torch import nn

from ep_moe.hf.compat import is_model
from ep_moe.hf.peft import family_names
from ep_moe.parallel.collectives import fail_together, is_first
from ep_moe.parallel.cpu_group import CpuGroup
from ep_moe.parallel.dtensor import full_tensor
from ep_moe.sharding.state import group_of
from ep_moe.training.adapters import adapter_settings
from ep_moe.training.export.adapters import export_adapters
from ep_moe.training.export.pretrained import export_pretrained

_RULE = "every rank must call save_pretrained on a split model"
_PATIENCE = 30  # seconds
# accelerate's recipe passes these. The first rank writes safetensors, whatever they say.
_WITHOUT_EFFECT = {"is_main_process", "save_function", "safe_serialization"}


def replace_save_pretrained(model: nn.Module, cpus: CpuGroup) -> None:
    if is_model(model):
        vars(model)["save_pretrained"] = functools.partial(_save_pretrained, model, cpus)


def has_adapters(model: nn.Module) -> bool:
    """Ours or PEFT's."""
    return adapter_settings(model) is not None or hasattr(model, "peft_config")


def save_trained(model: Any, folder: str | os.PathLike, tokenizer: Any = None) -> None:
    """As transformers and PEFT do, write the adapters if the model has any, or else the model. Every rank calls it."""
    if adapter_settings(model) is not None:
        export_adapters(model, folder)
    elif has_adapters(model) and not is_model(model):
        _save_peft(model, folder)
    else:
        export_pretrained(model, folder, tokenizer=tokenizer)
        return
    with fail_together(group := group_of(model)):
        if tokenizer is not None and is_first(group):
            tokenizer.save_pretrained(folder)


def _save_pretrained(model: nn.Module, cpus: CpuGroup, save_directory: str | os.PathLike, **options: Any) -> None:
    unknown = sorted(options.keys() - _WITHOUT_EFFECT)
    refusal = f"save_pretrained takes no {unknown[0]} on a split model: see export_pretrained" if unknown else None
    # The usual `if rank == 0:` would otherwise wait in silence until the group's timeout.
    reminder = threading.Timer(_PATIENCE, warnings.warn, [f"still waiting for the other ranks: {_RULE}"])
    reminder.start()
    try:
        cpus.check_same({_RULE: ["save_pretrained"]}, refusal)
    except RuntimeError as error:
        raise RuntimeError(_RULE) from error
    finally:
        reminder.cancel()
    save_trained(model, save_directory)


def _save_peft(model: Any, folder: str | os.PathLike) -> None:
    state, group = model.state_dict(keep_vars=True), group_of(model)
    of_base = family_names(model, state)
    own = {
        name: full_tensor(tensor.detach())
        for name, tensor in state.items()
        if name not in of_base or tensor.requires_grad
    }
    with fail_together(group):
        if is_first(group):
            type(model).save_pretrained(model, os.fspath(folder), state_dict=own, save_embedding_layers=False)
