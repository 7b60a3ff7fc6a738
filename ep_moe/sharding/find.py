"""Finds the experts of a model, whether they are ours or transformers'."""

from typing import Any

from torch import nn

from ep_moe.hf.experts import is_experts
from ep_moe.moe import Experts, QuantizedExperts


def find_experts(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected an nn.Module")
    for name, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            raise ValueError(
                f"{name or 'model'} is quantised: it cannot train, and is split by its `dispatcher` argument"
            )
    found = {
        name: module for name, module in model.named_modules() if isinstance(module, Experts) or is_experts(module)
    }
    if not found:
        raise ValueError(
            f"{type(model).__name__} has no experts: expected ep_moe.Experts, or a transformers model whose experts "
            "support `experts_implementation`"
        )
    return found
