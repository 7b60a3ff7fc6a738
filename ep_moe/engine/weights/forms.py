"""Gives the Engine's modules the form of a trainer's: packed or plain, and with gpt-oss's gate rows in either order.

A module of another form is replaced by one on the meta device, which the update then fills or shares.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ep_moe.engine.weights.source import Source
from ep_moe.engine.weights.store import Weights
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.models.adapters import set_expert_adapter
from ep_moe.models.layers import Linear, PackedEmbedding, PackedLinear, SparseMLP
from ep_moe.models.loading.weight_map import WeightSlice, held_experts, plain_shapes
from ep_moe.moe import Experts
from ep_moe.moe.quantized import QuantizedExperts

_MATRICES = "gate_up_proj", "down_proj"


def check_forms(weights: Weights, source: Source, slices: Mapping[str, WeightSlice]) -> None:
    """Packed experts stay packed: the KV cache has taken the memory that plain ones would need."""
    for name, piece in slices.items():
        path, _, kind = piece.target.rpartition(".")
        is_packed = kind in _MATRICES and isinstance(weights.model.get_submodule(path), QuantizedExperts)
        if is_packed and name not in source.packing:
            raise ValueError(
                f"the Engine's {path} is quantised, but {name} is not: pass a model whose experts are packed, "
                "or load the Engine from plain weights"
            )


def fit_forms(weights: Weights, source: Source, slices: Mapping[str, WeightSlice]) -> None:
    names = {piece.target: name for name, piece in slices.items()}
    model = weights.model
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, SparseMLP):
            _fit_experts(weights, f"{path}.experts", module, source, [names[f"{path}.experts.{m}"] for m in _MATRICES])
        elif isinstance(module, (PackedLinear, PackedEmbedding)) and not path.endswith(".head"):
            weights.replace(path, _plain(module))  # training widens all but the experts


def _fit_experts(weights: Weights, path: str, mlp: Any, source: Source, names: list[str]) -> None:
    old, held = mlp.experts, len(held_experts(mlp.experts))
    is_packed = names[0] in source.packing
    packed = [_on_meta(source, name, held) for name in names] if is_packed and held else []
    may_share = weights.shares_experts and names[0] in source.frozen and source.tensors[names[0]].dtype == weights.dtype
    interleaved = mlp.transposed and (is_packed or may_share or mlp.activation.interleaved)
    now = [old.gate_up_proj, old.down_proj] if isinstance(old, QuantizedExperts) else []
    if list(map(_packing, packed)) == list(map(_packing, now)) and interleaved == mlp.activation.interleaved:
        return
    options = {"activation": old.activation, "limit": old.limit}
    biases = [None if bias is None else bias.to("meta") for bias in (old.gate_up_proj_bias, old.down_proj_bias)]
    new: Any
    if packed:
        options |= {"gate_up_bias": biases[0], "down_bias": biases[1], "fp8_activations": weights.fp8_activations}
        new = QuantizedExperts(*packed, **options)
    else:
        sizes = old.hidden_size, old.intermediate_size, old.num_experts
        new = Experts(*sizes, bias=biases[0] is not None, device="meta", **options)
        for name, whole in list(new.named_parameters()):
            setattr(new, name, nn.Parameter(whole.new_empty(held, *whole.shape[1:]), requires_grad=False))
    new.dispatcher, new.interleaved = old.dispatcher, interleaved
    set_expert_adapter(new, None)
    weights.replace(path, new)
    mlp.activation = Activation(old.activation, old.limit, interleaved)


def _on_meta(source: Source, name: str, experts: int) -> QuantizedWeight:
    shapes = source.tensors[name].shape, source.scales[name].shape
    values, scales = (torch.empty(experts, *shape[1:], dtype=torch.uint8, device="meta") for shape in shapes)
    return QuantizedWeight(source.packing[name].format, values, scales, source.packing[name].block_size)


def _packing(weight: QuantizedWeight) -> tuple:
    return weight.format, tuple(weight.block_size), weight.scales.shape


def _plain(module: nn.Module) -> nn.Module:
    shapes = plain_shapes(module)
    outputs, inputs = shapes["weight"]
    with torch.device("meta"):
        is_embedding = isinstance(module, PackedEmbedding)
        plain = nn.Embedding(outputs, inputs) if is_embedding else Linear(inputs, outputs, "bias" in shapes)
    return plain.requires_grad_(False)
