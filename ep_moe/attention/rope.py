"""Rotary position embeddings, plain or stretched by YaRN. They hold no tensors, so no cast or reload can spoil them."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Yarn:
    """The fields have the names and meanings of a transformers config's `rope_parameters`."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def __post_init__(self) -> None:
        _check_above("original_max_position_embeddings", self.original_max_position_embeddings, 0)
        _check_above("beta_slow", self.beta_slow, 0)
        for name, value, least in (("factor", self.factor, 1), ("beta_fast", self.beta_fast, self.beta_slow)):
            if not least <= value < math.inf:
                raise ValueError(f"{name} is {value}, expected a finite number of at least {least}")


@dataclass(frozen=True)
class Rope:
    """`interleaved` pairs elements (2i, 2i + 1), as DeepSeek does. Otherwise i pairs with i + width / 2."""

    theta: float = 10000.0
    yarn: Yarn | None = None
    interleaved: bool = True

    def __post_init__(self) -> None:
        _check_above("theta", self.theta, 1)
        if not isinstance(self.yarn, Yarn | None):
            raise TypeError(f"yarn is {self.yarn!r}, expected a Yarn or None")


def _check_above(name: str, value: float, bound: float) -> None:
    if not bound < value < math.inf:
        raise ValueError(f"{name} is {value}, expected a finite number above {bound}")


def check_rope(rope: Rope | None, width: int) -> None:
    if not isinstance(rope, Rope | None):
        raise TypeError(f"rope is {rope!r}, expected a Rope or None")
    if rope is not None and width % 2:
        raise ValueError(f"qk_rope_head_dim is {width}, expected an even number: RoPE turns pairs")


def _gain(yarn: Yarn, strength: float) -> float:
    return 0.1 * strength * math.log(yarn.factor) + 1


def score_gain(rope: Rope | None) -> float:
    """YaRN's factor on the whole score."""
    return 1.0 if rope is None or rope.yarn is None else _gain(rope.yarn, rope.yarn.mscale_all_dim or 0) ** 2


def magnitude(rope: Rope) -> float:
    """YaRN's factor on the sines and cosines."""
    if (yarn := rope.yarn) is None:
        return 1.0
    if yarn.mscale and yarn.mscale_all_dim:
        return _gain(yarn, yarn.mscale) / _gain(yarn, yarn.mscale_all_dim)
    return _gain(yarn, 1)


def turns_per_position(rope: Rope, width: int, device: torch.device) -> Tensor:
    """Each pair's frequency in whole turns, and not radians: fp64 [width / 2]."""
    return _turns(rope, width, device) if torch.compiler.is_compiling() else _cached_turns(rope, width, device)


def rope_arguments(rope: Rope | None, width: int, device: torch.device) -> tuple[Tensor | None, float, bool]:
    """The turns, the magnitude and the layout, as the kernels that write to a cache take them."""
    if rope is None:
        return None, 1.0, True
    return turns_per_position(rope, width, device), magnitude(rope), rope.interleaved


def _turns(rope: Rope, width: int, device: torch.device) -> Tensor:
    turns = [rope.theta ** (-2 * pair / width) / (2 * math.pi) for pair in range(width // 2)]
    if yarn := rope.yarn:
        # Pairs that turned over beta_fast times in the trained context stay, and those under beta_slow slow down fully.
        def pair_turning(times: float) -> float:
            return width / 2 * math.log(yarn.original_max_position_embeddings / (2 * math.pi * times), rope.theta)

        low, high = pair_turning(yarn.beta_fast), pair_turning(yarn.beta_slow)
        if yarn.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, width - 1)
        ramps = [min(max((pair - low) / (high - low or 1e-3), 0), 1) for pair in range(width // 2)]
        turns = [turn * (1 - ramp + ramp / yarn.factor) for turn, ramp in zip(turns, ramps, strict=True)]
    return torch.tensor(turns, dtype=torch.float64, device=device)


_cached_turns = functools.cache(_turns)  # never evicted: CUDA graphs hold their addresses
