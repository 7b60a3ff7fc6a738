"""A placement for each routed layer of a model, and the file that stores it."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ep_moe._utils.checks import check_expert_count, check_shape
from ep_moe._utils.files import atomic_write, check_format, check_replaceable, read_json
from ep_moe.parallel.placement.layer import Placement

_FORMAT, _VERSION = "ep_moe placements file", 1

Load = Tensor | Sequence[Sequence[float]]  # [layers, E]: the tokens that chose each expert


@dataclass(frozen=True)
class Placements:
    """`layers[l][rank]` has the expert in each of that rank's slots in routed layer l. Lists become tuples."""

    num_experts: int
    layers: Sequence[Sequence[Sequence[int]]]

    def __post_init__(self) -> None:
        check_expert_count("num_experts", self.num_experts)
        layers = _listed("layers", self.layers, "a placement for each routed layer")
        if not layers:
            raise ValueError("layers is empty, expected a placement for each routed layer")
        checked: list[tuple[tuple[int, ...], ...]] = []
        for index, layer in enumerate(layers):
            checked.append(_checked_layer(f"layers[{index}]", layer, self.num_experts))
            if len(checked[-1]) != len(checked[0]):
                raise ValueError(f"layers[{index}] lists {len(checked[-1])} ranks, but layers[0] {len(checked[0])}")
        object.__setattr__(self, "layers", tuple(checked))

    def imbalance(self, load: Load) -> Tensor:
        """The busiest rank's tokens over the mean of the ranks, fp64 [layers]. A layer without tokens has 1."""
        counts = checked_load(load, len(self.layers), self.num_experts)
        ratios = []
        for layer, tokens in zip(self.layers, counts, strict=True):
            per_replica = tokens / np.bincount([expert for held in layer for expert in held])
            busiest = max(per_replica[list(held)].sum() for held in layer)
            ratios.append(busiest * len(layer) / tokens.sum() if busiest else 1.0)
        return torch.tensor(ratios, dtype=torch.float64, device="cpu")

    def save(self, path: str | os.PathLike) -> None:
        """Write JSON with a line for each layer. Call it on one rank."""
        header = json.dumps({"format": _FORMAT, "version": _VERSION, "num_experts": self.num_experts}, indent=1)
        lines = ",\n".join(f"  {json.dumps(layer)}" for layer in self.layers)
        check_replaceable(Path(path), _FORMAT, "format", "num_experts", "layers")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(Path(path)) as temporary:
            temporary.write_text(f'{header[:-2]},\n "layers": [\n{lines}\n ]\n}}\n', encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        content = read_json(Path(path))
        check_format(Path(path), content, _FORMAT, _VERSION)
        try:
            return cls(content["num_experts"], content["layers"])
        except KeyError as error:
            raise ValueError(f"'{path}' lacks the field {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"in '{path}', {error}") from error


def checked_load(load: Load, layers: int | str = "layers", experts: int | str = "experts") -> np.ndarray:
    try:
        counts = torch.as_tensor(load, device="cpu", dtype=torch.float64).detach()
    except (TypeError, ValueError) as error:
        raise TypeError(f"load is no table of numbers ({error}), expected token counts [layers, experts]") from error
    check_shape("load", counts, layers, experts)
    if not counts.numel():
        raise ValueError(f"load has shape {list(counts.shape)}, expected at least one layer and one expert")
    if wrong := (~((counts >= 0) & (counts <= 2.0**63))).nonzero()[:1].tolist():
        layer, expert = wrong[0]
        raise ValueError(f"load[{layer}][{expert}] is {counts[layer, expert].item()}, expected a count, 0 to 2**63")
    return counts.numpy()


def _checked_layer(name: str, layer: Any, num_experts: int) -> tuple[tuple[int, ...], ...]:
    ranks = _listed(name, layer, "a list of expert ids for each rank")
    by_rank = [_listed(f"{name}[{rank}]", held, "a list of expert ids") for rank, held in enumerate(ranks)]
    for rank, held in enumerate(by_rank):
        for expert in held:
            if isinstance(expert, bool) or not hasattr(expert, "__index__"):
                raise TypeError(f"{name}[{rank}] holds {expert!r}, expected integer expert ids")
    try:
        return tuple(map(tuple, Placement(num_experts, len(by_rank), by_rank).by_rank))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


def _listed(name: str, value: Any, expected: str) -> Sequence[Any]:
    value = value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value
    if not isinstance(value, (list, tuple, range)):
        raise TypeError(f"{name} is {value!r}, expected {expected}")
    return value
