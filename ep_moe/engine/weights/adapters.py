"""Gives the Engine's layers copies of a trainer's adapters. They are in the model's dtype, and written in place.

All adapters of a layer's experts become one `LoRA`, side by side along the rank. That is padded with zeros as the
kernels would pad it in every step.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ep_moe._utils.tensors import cdiv
from ep_moe.engine.weights.source import LowRank
from ep_moe.engine.weights.store import Weights
from ep_moe.kernels.gemm.mainloop import RANK_STEP
from ep_moe.models.adapters import AdaptedLinear, DenseAdapter, runs_unmerged, set_dense_adapters, set_expert_adapter
from ep_moe.models.decoder import Decoder
from ep_moe.models.loading.weight_map import WeightSlice, held_experts
from ep_moe.moe.lora import LoRA, LoRASettings, MatrixShape

_Adapters = list[tuple[WeightSlice, LowRank]]


class FactorSlot(NamedTuple):
    """Where one of a trainer's factors goes."""

    shape: torch.Size  # in the trainer
    arrange: Any  # as `Factor.arrange`
    view: Tensor
    owner: Any = None  # its experts module
    interleaved: bool = False  # its gate and up rows alternate, and ours do not
    ratio: float = 1.0  # of its adapter's scale to that of the joint `LoRA`

    @property
    def experts(self) -> list[int] | None:
        return None if self.owner is None else held_experts(self.owner)

    def write(self, part: Tensor) -> None:
        """`part` is arranged, and holds this rank's experts."""
        part = torch.cat([part[:, 0::2], part[:, 1::2]], 1) if self.interleaved else part
        self.view.copy_(part if self.ratio == 1 else part * self.ratio)


def is_unmerged(model: Decoder, piece: WeightSlice) -> bool:
    path = piece.target.rpartition(".")[0]
    return piece.slots is not None or runs_unmerged(path, model.get_submodule(path))


def fit_adapters(weights: Weights, adapters: Mapping[str, list[LowRank]], slices: Mapping[str, WeightSlice]) -> None:
    """Make the model's adapters match these in their places, ranks and scales, and fill `weights.factors`."""
    by_path: dict[str, _Adapters] = defaultdict(list)
    for name, own in adapters.items():
        by_path[slices[name].target.rpartition(".")[0]] += [(slices[name], adapter) for adapter in own]
    weights.factors = {}
    for path, module in list(weights.model.named_modules()):
        if path.endswith(".experts"):
            _fit_experts(weights, module, by_path[path])
        elif path in by_path or isinstance(module, AdaptedLinear):
            _fit_dense(weights, module, by_path[path])


def clear_adapters_of(weights: Weights, piece: WeightSlice) -> bool:
    """Make those on the slice's rows add nothing. Returns whether it has any."""
    path, _, kind = piece.target.rpartition(".")
    module: Any = weights.model.get_submodule(path)
    if piece.slots is not None and module.lora is not None and not kind.endswith("bias"):
        for rows, _ in piece.views(getattr(module.lora, kind.replace("_proj", "_b"))):
            rows.zero_()
        return True
    if isinstance(module, AdaptedLinear) and kind == "weight":
        for adapter in module.adapters:
            if adapter.rows.start in range(module.out_features)[piece.rows]:
                adapter.b.zero_()
        return True
    return False


def has_effect(model: Decoder) -> bool:
    """Whether any adapter adds something."""
    factors = [module.b for module in model.modules() if isinstance(module, DenseAdapter)]
    factors += [b for each in model.modules() if isinstance(each, LoRA) for b in (each.gate_up_b, each.down_b)]
    return any(factor.any() for factor in factors)


def _fit_dense(weights: Weights, linear: Any, adapters: _Adapters) -> None:
    wanted = [(piece.rows, adapter.a.rank, adapter.scale) for piece, adapter in adapters]
    if wanted != [(each.rows, len(each.a), each.scale) for each in getattr(linear, "adapters", ())]:
        new = [
            DenseAdapter(
                rows, _zeros(weights, r, linear.in_features), _zeros(weights, rows.stop - rows.start, r), scale
            )
            for rows, r, scale in wanted
        ]
        set_dense_adapters(linear, new)
        weights.have_moved = True
    for (_, adapter), own in zip(adapters, getattr(linear, "adapters", ()), strict=True):
        for factor, view in ((adapter.a, own.a), (adapter.b, own.b)):
            weights.factors[factor.name] = FactorSlot(factor.tensor.shape, factor.arrange, view)


def _fit_experts(weights: Weights, experts: Any, adapters: _Adapters) -> None:
    by_stem = {stem: [each for each in adapters if f".{stem}_proj" in each[0].target] for stem in ("gate_up", "down")}
    scale = adapters[0][1].scale or 1.0 if adapters else None
    ranks = [[adapter.a.rank for _, adapter in own] for own in by_stem.values()]
    if (scale, ranks) != (getattr(experts.lora, "form", None) or (None, [[], []])):
        set_expert_adapter(experts, None)  # its memory comes back first
        set_expert_adapter(experts, None if scale is None else _new_lora(weights, experts, scale, ranks))
        weights.have_moved = True
    for stem, own in by_stem.items():
        start = 0
        for piece, (a, b, own_scale) in own:
            columns = slice(start, start := start + a.rank)
            views = getattr(experts.lora, f"{stem}_a")[:, columns], getattr(experts.lora, f"{stem}_b")[..., columns]
            ratio = own_scale / (scale or 1.0)
            weights.factors[a.name] = FactorSlot(a.tensor.shape, a.arrange, views[0], experts, ratio=ratio)
            weights.factors[b.name] = FactorSlot(b.tensor.shape, b.arrange, views[1], experts, piece.interleaved)


def _new_lora(weights: Weights, experts: Any, scale: float, ranks: list[list[int]]) -> LoRA:
    hidden, width, step = experts.hidden_size, experts.intermediate_size, RANK_STEP.value
    first, down = (max(cdiv(sum(own), step), 1) * step for own in ranks)
    shapes = MatrixShape(2 * width, hidden, first), MatrixShape(hidden, width, down)
    lora: Any = LoRA(len(held_experts(experts)), *shapes, LoRASettings(1, scale), "meta")
    for name, factor in list(lora.named_parameters()):
        setattr(lora, name, nn.Parameter(_zeros(weights, *factor.shape), requires_grad=False))
    lora.form = scale, ranks
    return lora


def _zeros(weights: Weights, *shape: int) -> Tensor:
    return torch.zeros(shape, device=weights.device, dtype=weights.dtype)
