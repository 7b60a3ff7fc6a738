"""Routings in which some experts are far busier than others, as in trained models."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Of 8192 tokens of English, those that chose each expert in granite-3.1-1b-a400m's most uneven layer.
_GRANITE_LOAD = (
    8192, 8192, 8192, 4302, 4026, 3827, 3711, 3360, 3046, 3019, 2959, 2648, 1835, 1540, 1508, 1132,
    1130, 747, 427, 423, 187, 159, 139, 131, 130, 124, 99, 95, 84, 80, 76, 16,
)  # fmt: skip


def _zipf(experts: int) -> Tensor:
    return 1 / torch.arange(1, experts + 1, dtype=torch.float64)


def _granite(experts: int) -> Tensor:
    return F.interpolate(torch.tensor([[_GRANITE_LOAD]], dtype=torch.float64), experts, mode="area").flatten()


SKEWS = {"zipf": _zipf, "granite": _granite}


def skewed_ids(skew: str, tokens: int, experts: int, top_k: int) -> Tensor:
    """Seeded ids [tokens, top_k] whose load follows the skew, as far as a token can choose an expert only once."""
    shares = SKEWS[skew](experts)  # falling
    chances = torch.ones_like(shares)
    for certain in range(top_k):
        chances[certain:] = (shares[certain:] * (top_k - certain) / shares[certain:].sum()).clamp(max=1)
        if chances[certain] < 1:
            break
    # Lay the chances end to end. Points a whole unit apart fall on different experts, each with its own chance.
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(tokens, 1, dtype=torch.float64, generator=generator) + torch.arange(top_k)
    ranks = torch.searchsorted(chances.cumsum(0)[:-1], points, right=True)
    return torch.randperm(experts, generator=generator)[ranks]
