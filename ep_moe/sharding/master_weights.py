"""The fp32 copies that DeepSpeed trains in place of 16-bit weights."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_optimized = WeakIdKeyDictionary()  # each parameter that an engine trains, and without ZeRO its fp32 copy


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
