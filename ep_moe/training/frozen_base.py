"""A packed base is frozen whole. Until something in it trains, backward raises and says what to do."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.hf.packed_experts import packed_format

ADVICE = (
    "the model's experts are packed, and it is frozen: call ep_moe.add_lora(model, rank) to train adapters, "
    "or load plain weights, with dequantize=True and without quantize, to train those"
)


def freeze_if_packed(model: Any) -> None:
    if packed_format(model) is not None:
        model.requires_grad_(False)
        model.get_input_embeddings().register_forward_hook(functools.partial(_guard_backward, model))


def is_frozen(model: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in model.parameters())


@torch.compiler.disable
def _guard_backward(model: nn.Module, embedding: nn.Module, args: tuple, out: Tensor) -> Tensor | None:
    """On the embedding, which every way to a loss passes. Activation checkpointing would hide that nothing trains."""
    if not torch.is_grad_enabled() or not is_frozen(model):
        return None
    return _NothingTrains.apply(out.detach().requires_grad_())


class _NothingTrains(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> Tensor:
        raise RuntimeError(ADVICE)
