"""The Engine's layers with LoRA adapters, which run unmerged, as in training.

Each is a subclass, so that a fused path for the plain layer does not take it and skip the adapter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ep_moe.kernels.common.activations import Activation
from ep_moe.models.layers import Gate, Linear
from ep_moe.moe import Experts
from ep_moe.moe.expert_parallel import LocalExperts, expert_parallel_forward
from ep_moe.moe.lora import LoRA


class DenseAdapter(nn.Module):
    """Adds `scale` · b @ a to some output `rows` of a layer, with a [rank, in] and b [rows, rank]."""

    a: Tensor
    b: Tensor

    def __init__(self, rows: slice, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__()
        self.rows, self.scale = rows, scale
        self.register_buffer("a", a)
        self.register_buffer("b", b)

    def forward(self, x: Tensor) -> Tensor:
        narrow = F.linear(x, self.a)
        return F.linear(narrow if self.scale == 1 else narrow.mul_(self.scale), self.b)


class AdaptedLinear(Linear):
    adapters: Any  # `DenseAdapter`s, in the order in which they are added
    plain_class: type[nn.Linear]

    def forward(self, x: Tensor, activation: Activation | None = None, wide: bool = False) -> Tensor:
        out = super().forward(x, wide=wide)
        for adapter in self.adapters:
            out[:, adapter.rows].add_(adapter(x))
        return out if activation is None else activation(out)


class AdaptedExperts(Experts):
    """Experts with a `lora`, or whose gate and up rows are `interleaved` because a trainer holds them so."""

    interleaved = False

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, *, meanwhile: Callable[[], None] | None = None
    ) -> Tensor:
        tensors = self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias
        experts = LocalExperts(*tensors, Activation(self.activation, self.limit, self.interleaved), self.lora)
        return expert_parallel_forward(experts, self.dispatcher, x, ids, weights, meanwhile)


def runs_unmerged(path: str, module: nn.Module) -> bool:
    """Whether the dense `module` can take an adapter. Training merges a router's too, and MLA absorbs kv_b_proj."""
    return isinstance(module, nn.Linear) and not isinstance(module, Gate) and not path.endswith("kv_b_proj")


def set_dense_adapters(linear: Any, adapters: Sequence[DenseAdapter]) -> None:
    """In place of those that it has. Without any, it is a plain layer again."""
    if isinstance(linear, AdaptedLinear):
        linear.__class__ = linear.plain_class  # type: ignore[assignment]
        del linear.adapters, linear.plain_class
    if adapters:
        linear.adapters, linear.plain_class = nn.ModuleList(adapters), type(linear)
        linear.__class__ = AdaptedLinear


def set_expert_adapter(experts: Any, lora: LoRA | None) -> None:
    """The same for routed experts, plain or packed."""
    experts.lora = lora
    if isinstance(experts, Experts):
        experts.__class__ = AdaptedExperts if lora is not None or getattr(experts, "interleaved", False) else Experts
