"""What saving a model needs from DeepSpeed's engine: its fp32 copies of 16-bit weights, and no partial file."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ep_moe.hf.origin import note_origin

_optimized = WeakIdKeyDictionary()  # each parameter that an engine trains, and without ZeRO its fp32 copy


def prepare_saving(engine: Any) -> None:
    note_origin(engine.module)
    engine.save_16bit_model = _refuse_to_save
    _optimized.update([(parameter, None) for parameter in engine.module.parameters() if parameter.requires_grad])
    optimizer = engine.optimizer
    for index, group in enumerate(getattr(optimizer, "fp16_groups", ())):
        if hasattr(optimizer, "fp32_groups_flat"):
            copies = optimizer.fp32_groups_flat[index].detach().split([parameter.numel() for parameter in group])
        else:
            copies = optimizer.fp32_groups[index]
        _optimized.update(list(zip(group, copies, strict=True)))


def is_optimized(parameter: Tensor) -> bool:
    return parameter in _optimized


def master_of(parameter: Any) -> Tensor | None:
    """The fp32 values that DeepSpeed trains in place of this rank's 16-bit `parameter`. Every rank calls it."""
    if parameter.itemsize > 2:
        return None
    master = parameter.get_full_hp_param() if hasattr(parameter, "_hp_mapping") else _optimized.get(parameter)
    if master is None:
        return None
    # Whatever the caller has since written into the parameter counts.
    master, parameter = master.detach().view(parameter.shape), parameter.detach()
    return torch.where(master.to(parameter.dtype) == parameter, master, parameter)


def _refuse_to_save(*args: object, **kwargs: object) -> None:
    raise RuntimeError(
        "save_16bit_model would hold only rank 0's experts: call ep_moe.export_pretrained(engine, folder) on every rank"
    )
