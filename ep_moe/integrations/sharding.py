"""Splits the experts of a model over ranks, for inference."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ep_moe.integrations.experts import attach_dispatcher, owner_of, plan_splits
from ep_moe.kernels._runtime import needs_grad
from ep_moe.parallel import AllToAllDispatcher

_Model = TypeVar("_Model", bound=nn.Module)


def shard_experts(
    model: _Model,
    group: dist.ProcessGroup | None = None,
    *,
    placement: Iterable[Iterable[int]] | None = None,
    max_tokens: int | None = None,
    dispatch_dtype: torch.dtype | None = None,
) -> _Model:
    """Keep only this rank's experts in `model`, for inference, and return it. Backward raises.

    Every rank of `group` passes the same model, and later runs the same layers in order on its own tokens.
    `placement` lists the expert ids of each rank; counts may be uneven, and an expert may have copies.
    """
    for name, value in (("max_tokens", max_tokens), ("dispatch_dtype", dispatch_dtype)):
        if value is not None:
            raise NotImplementedError(f"{name} is {value}, expected None: dispatch has neither static shapes nor FP8")
    for module in _split(model, functools.partial(_InferenceDispatcher, group=group, placement=placement)):
        module.register_forward_hook(_forbid_backward, with_kwargs=True)
    return model


def _split(model: nn.Module, dispatcher_for: Callable[[int], AllToAllDispatcher]) -> list[nn.Module]:
    """Give each experts module a dispatcher and its share of the tensors."""
    splits = plan_splits(model, dispatcher_for)
    for module, names, dispatcher in splits:
        if dispatcher.local_experts != list(range(len(module.down_proj))):
            for name in names:
                _keep_slots(module, name, dispatcher.local_experts)
            module.register_state_dict_pre_hook(_forbid_state_dict)
            module.register_load_state_dict_pre_hook(_forbid_state_dict)
        attach_dispatcher(module, dispatcher)
    return [split.module for split in splits]


def _keep_slots(module: nn.Module, name: str, experts: list[int]) -> None:
    owner, attribute = owner_of(module, name)
    whole = getattr(owner, attribute)
    share = whole.detach()[experts]  # a copy, so that the other experts' memory is freed
    setattr(owner, attribute, nn.Parameter(share, whole.requires_grad) if isinstance(whole, nn.Parameter) else share)


def _forbid_state_dict(module: nn.Module, *unused: object) -> None:
    raise RuntimeError(
        f"this {type(module).__name__} holds one rank's experts, which a state dict could not tell from another's: "
        "save and load before shard_experts"
    )


class _InferenceDispatcher(AllToAllDispatcher):
    def run(self, experts: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        with torch.no_grad():
            return super().run(experts, x, ids, weights)


def _forbid_backward(module: nn.Module, args: tuple, kwargs: dict, out: Tensor) -> Tensor:
    sources = (*args, *kwargs.values(), *module.parameters())
    return _NoBackward.apply(out, *sources) if needs_grad(*sources) else out


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, *sources: Tensor) -> Tensor:
        return out.clone()  # callers may add to it in place

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple:
        raise RuntimeError("shard_experts is for inference and has no backward: use ep_moe.parallelize to train")
