"""The layer shapes, the workloads, and their seeded bf16 inputs with uniform or skewed routing."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Of 8192 tokens of English, those that chose each expert in granite-3.1-1b-a400m's most uneven layer.
_GRANITE_LOAD = (
    8192, 8192, 8192, 4302, 4026, 3827, 3711, 3360, 3046, 3019, 2959, 2648, 1835, 1540, 1508, 1132,
    1130, 747, 427, 423, 187, 159, 139, 131, 130, 124, 99, 95, 84, 80, 76, 16,
)  # fmt: skip


class Shape(NamedTuple):
    hidden: int
    width: int
    experts: int
    top_k: int


class Workload(NamedTuple):
    tokens: int
    training: bool = False
    skew: str | None = None

    @property
    def decoding(self) -> bool:
        return not self.training and self.tokens <= 256


SHAPES = {
    "qwen3": Shape(2048, 768, 128, 8),
    "olmoe": Shape(2048, 1024, 64, 8),
    "mixtral": Shape(4096, 14336, 8, 2),
    "dsv3": Shape(7168, 2048, 32, 8),  # the experts on one of 8 ranks
}
NAMED_SHAPES = SHAPES | {
    "gpt-oss": Shape(2880, 2880, 128, 4),  # the 120b model
    "glm5": Shape(4096, 2048, 36, 8),  # GLM-5.3-Flash, on one of 8 ranks
}
WORKLOADS = {
    "train-16384": Workload(16384, training=True),
    "forward-8192": Workload(8192),
    "forward-256": Workload(256),
    "forward-32": Workload(32),
    "forward-1": Workload(1),
}


class Inputs(NamedTuple):
    """In the order that `fused_experts` takes them."""

    x: Tensor
    gate_up_proj: Tensor
    down_proj: Tensor
    ids: Tensor
    weights: Tensor

    @property
    def leaves(self) -> list[Tensor]:
        return [self.x, self.gate_up_proj, self.down_proj, self.weights]


def _zipf(experts: int) -> Tensor:
    return 1 / torch.arange(1, experts + 1, dtype=torch.float64)


def _granite(experts: int) -> Tensor:
    return F.interpolate(torch.tensor([[_GRANITE_LOAD]], dtype=torch.float64), experts, mode="area").flatten()


SKEWS = {"zipf": _zipf, "granite": _granite}  # some experts are far busier than others, as in trained models


def skewed_ids(skew: str, tokens: int, experts: int, top_k: int) -> Tensor:
    """Seeded ids [tokens, top_k] whose load follows the skew, as far as a token can choose an expert only once."""
    load = SKEWS[skew](experts)  # in descending order
    chances = torch.ones_like(load)
    for certain in range(top_k):
        chances[certain:] = (load[certain:] * (top_k - certain) / load[certain:].sum()).clamp(max=1)
        if chances[certain] < 1:
            break
    # Lay the chances end to end. Points a whole unit apart fall on different experts, each with its own chance.
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(tokens, 1, dtype=torch.float64, generator=generator) + torch.arange(top_k)
    ranks = torch.searchsorted(chances.cumsum(0)[:-1], points, right=True)
    return torch.randperm(experts, generator=generator)[ranks]


def random_routing(shape: Shape, tokens: int, device: torch.device, skew: str | None = None) -> tuple[Tensor, Tensor]:
    """Ids, which without a `skew` are uniformly random, and fp32 weights."""
    generator = torch.Generator(device).manual_seed(0)
    logits, ids = torch.randn(tokens, shape.experts, device=device, generator=generator).topk(shape.top_k)
    if skew is not None:
        ids = skewed_ids(skew, tokens, shape.experts, shape.top_k).to(device)
    return ids, logits.softmax(1)


def random_inputs(shape: Shape, workload: Workload, device: torch.device) -> Inputs:
    generator = torch.Generator(device).manual_seed(1)

    def normal(std: float, *size: int) -> Tensor:
        return torch.empty(size, device=device, dtype=torch.bfloat16).normal_(std=std, generator=generator)

    hidden, width, experts, _ = shape
    inputs = Inputs(
        normal(1, workload.tokens, hidden),
        normal(hidden**-0.5, experts, 2 * width, hidden),
        normal(width**-0.5, experts, hidden, width),
        *random_routing(shape, workload.tokens, device, workload.skew),
    )
    for leaf in inputs.leaves:
        leaf.requires_grad_(workload.training)
    return inputs
