"""Low-rank adapters: on both matrices of every expert, and on a dense layer. Each is its module's child `lora`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ep_moe._utils.torch_compat import children_of, own_tensors
from ep_moe.kernels import grouped_gemm
from ep_moe.parallel.dtensor import uniform_

_Branch = Callable[[Tensor, Tensor], Tensor]  # of the rows sorted by expert, and the experts' offsets in them


class LoRASettings(NamedTuple):
    """All adapters of a model share them. One that was loaded may have another rank, but has the same scale."""

    rank: int
    alpha: float
    dropout: float = 0.0  # of a Linear's input, in training


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    rank: int


class BaseLoRA(nn.Module):
    """A matrix W [N, K] acts as W + alpha / rank · b @ a, with a [rank, K] and b [N, rank]."""

    def __init__(self, settings: LoRASettings) -> None:
        super().__init__()
        self.rank, self.alpha, self.dropout = settings

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def reset_parameters(self) -> None:
        """Every b is zero, so the model starts unchanged."""
        for name, parameter in self.named_parameters():
            if name.endswith("a"):
                uniform_(parameter, parameter.shape[-1] ** -0.5)
            else:
                nn.init.zeros_(parameter)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}" + (f", dropout={self.dropout}" if self.dropout else "")


class LoRA(BaseLoRA):
    """For a set of experts. Each factor has the expert as its first axis."""

    def __init__(self, experts: int, first: MatrixShape, down: MatrixShape, settings: LoRASettings, device: str):
        super().__init__(settings)
        self.gate_up_a, self.gate_up_b = _factors(first, device, experts)
        self.down_a, self.down_b = _factors(down, device, experts)
        self.reset_parameters()

    def branches(self) -> tuple[_Branch, _Branch]:
        """What the adapters add to each GEMM of `unfused_experts`, for a gate that the kernels cannot fuse."""
        return self._branch(self.gate_up_a, self.gate_up_b), self._branch(self.down_a, self.down_b)

    def _branch(self, a: Tensor, b: Tensor) -> _Branch:
        def update(rows: Tensor, offsets: Tensor) -> Tensor:
            narrow = grouped_gemm(rows, a.to(rows.dtype), offsets) * self.scale
            return grouped_gemm(narrow, b.to(rows.dtype), offsets)

        return update


class DenseLoRA(BaseLoRA):
    """For the `weight` of a Linear or of a router."""

    def __init__(self, shape: MatrixShape, settings: LoRASettings, device: str) -> None:
        super().__init__(settings)
        self.a, self.b = _factors(shape, device)
        self.to_local: Callable[[DTensor], Tensor] = DTensor.to_local  # for factors that are replicated DTensors
        self.reset_parameters()

    def attach(self, module: nn.Module) -> None:
        """The module stays in its place, so its parameters keep their names."""
        module.lora = self.train(module.training)
        if type(module) is nn.Linear and "forward" not in vars(module):
            module.__class__ = LoRALinear  # with a `forward` of its own, torch.compile would compile each layer anew
        else:
            forward = _adapted_linear if is_plain_linear(module) else _adapted_router
            module.forward = functools.partial(forward, module, module.forward)

    def factors(self, dtype: torch.dtype) -> list[Tensor]:
        return [(self.to_local(p) if isinstance(p, DTensor) else p).to(dtype) for p in (self.a, self.b)]


class LoRALinear(nn.Linear):
    """What an `nn.Linear` with an adapter becomes."""

    def forward(self, input: Tensor) -> Tensor:
        return _adapted_linear(self, super().forward, input)


def adapter_of(module: nn.Module) -> Any:
    """Its own adapter or None, and never that of a module which it wraps."""
    return lora if isinstance(lora := children_of(module).get("lora"), BaseLoRA) else None


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its class computes nothing but the product, and its adapter."""
    return type(module).forward in (nn.Linear.forward, LoRALinear.forward)


def _factors(shape: MatrixShape, device: str, *experts: int) -> list[nn.Parameter]:
    """fp32 also beside 16-bit weights: small updates would be rounded away."""
    sizes = (shape.rank, shape.inputs), (shape.outputs, shape.rank)
    return [nn.Parameter(torch.empty(*experts, *size, device=device, dtype=torch.float32)) for size in sizes]


def _adapted_linear(linear: Any, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    out, lora = forward(input), linear.lora
    a, b = lora.factors(out.dtype)
    x = F.dropout(input, lora.dropout, lora.training) if lora.dropout else input
    return out + F.linear(F.linear(x, a) * lora.scale, b)


def merged_router(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """The Engine merges with it too, and so gets the same bits."""
    return (weight + scale * b.to(_wide(weight)) @ a.to(_wide(weight))).to(weight.dtype)


def _wide(weight: Tensor) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)


@torch.compiler.disable
def _adapted_router(router: Any, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    """A router's own code multiplies by its weight, which is small enough to merge in every pass."""
    parameters, _ = own_tensors(router)
    weight = parameters["weight"]
    a, b = router.lora.factors(_wide(weight))
    parameters["weight"] = merged_router(weight, a, b, router.lora.scale)
    try:
        return forward(*args, **kwargs)
    finally:
        parameters["weight"] = weight
