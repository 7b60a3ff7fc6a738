"""A trained model's tensors as its family stores them: gathered, widened, with adapters merged, and cast."""

import functools
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.modules import layer_of, plain_name
from ep_moe._utils.rounding import Update, cast_weight
from ep_moe.hf.compat import dtype_plan, ignored_on_save
from ep_moe.hf.experts import SCALES, matrix_layout
from ep_moe.hf.packed_experts import packed_matrices
from ep_moe.hf.peft import family_modules, family_names, merges_by_weight
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.moe.module_state import Packing
from ep_moe.parallel.dtensor import compute_device
from ep_moe.sharding.state import Adapter, adapter_names, adapters_by_matrix, full_value, logical_state

# transformers' rules, reversed, give names that only transformers reads. By model type: those, and the published ones.
_PUBLISHED_PREFIXES = {
    "kimi_k25": {
        "language_model.model.blocks.": "language_model.model.layers.",
        "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
        "model.mm_projector.pre_norm.": "mm_projector.pre_norm.",
    }
}


class Weights:
    """Tensors go by their names in the transformers model, without wrappers. `stored_in_fp32` comes from `Origin`."""

    def __init__(self, model: Any, dtype: torch.dtype | None, stored_in_fp32: dict[str, Tensor]) -> None:
        self._model, self._stored_in_fp32 = model, stored_in_fp32
        state = logical_state(model)
        parameters = {plain_name(name): p for name, p in model.named_parameters(remove_duplicate=False)}
        if meta := [name for name, tensor in state.items() if tensor.is_meta]:
            raise ValueError(f"{meta[0]} is on the meta device, and has no values to export")
        self._entries = {parameter: state[name] for name, parameter in parameters.items() if name in state}
        adapters = set(adapter_names(model))
        names = family_names(model, [name for name in state if name not in adapters])
        self._state = {own: state[name] for name, own in names.items()}
        self._parameters = {own: parameters[name] for name, own in names.items() if name in parameters}
        self._own_dtype = max(filter(Tensor.is_floating_point, self._parameters.values()), key=Tensor.numel).dtype
        self.dtype = dtype or self._own_dtype
        self._fp32_patterns = list(dtype_plan(model, self.dtype))

        self._merges: Any = merges_by_weight(model)
        for name, adapter in adapters_by_matrix(model, parameters).items():
            if name in names:  # not if PEFT has replaced its module with a copy
                self._merges[names[name]].append(functools.partial(_merge, adapter))
        self.has_adapters = bool(self._merges)
        self.packed = {names[name]: packing for name, packing in packed_matrices(model).items() if name in names}
        for name, packing in self.packed.items():
            self._widen_when_merging(name, packing)
        if unknown := self._merges.keys() - self._state.keys():
            raise ValueError(f"an adapter changes {min(unknown)}, which the model does not store")

        # A config ties all of its pairs of weights or none. An adapter on one side of a pair unties it.
        pairs = [pair for pair in model.get_expanded_tied_weights_keys(True).items() if {*pair} <= self._state.keys()]
        self.untied = any(
            self._parameters.get(first) is not self._parameters.get(second) or {first, second} & self._merges.keys()
            for first, second in pairs
        )
        self.left_out = {*ignored_on_save(model), *(() if self.untied else dict(pairs))}
        layers = defaultdict(list)
        for name in self._state:
            if name not in self.left_out:
                layers[layer_of(name)].append(name)
        self.by_layer = list(layers.values())

    def gather(self, name: str) -> tuple[Tensor, list[Update]]:
        """The full tensor, and the adapters' updates to merge into it. Every rank calls it."""
        tensor = full_value(self._state[name], self._parameters.get(name))
        return tensor, [merge(self._fetch) for merge in self._merges.get(name, ())]

    def finish(self, name: str, tensor: Tensor, updates: list[Update]) -> Tensor:
        """Merge and cast what `gather` returned. Only the rank that writes calls it."""
        parameter, stored = self._parameters.get(name), self._stored_in_fp32.get(name)
        if stored is not None and not updates and torch.equal(stored.to(self._state[name].dtype), tensor.cpu()):
            return stored  # loading rounded it, and training left it alone
        if stored is not None or (parameter is not None and any(re.search(p, name) for p in self._fp32_patterns)):
            dtype = torch.promote_types(self._state[name].dtype, torch.float32)
        else:
            dtype = self.dtype if parameter is not None and parameter.dtype == self._own_dtype else tensor.dtype
        out = cast_weight(name, tensor, dtype, updates)
        if parameter is not None and out.sum().isnan() and out.isnan().any():
            raise ValueError(f"{name} holds NaN, so the model is not exported")
        return out

    def as_on_disk(self, layer: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        stored, family = revert_weight_conversion(self._model, layer), self._model.config.model_type
        return {_published_name(name, family): tensor.contiguous() for name, tensor in stored.items()}

    def _widen_when_merging(self, name: str, packing: Packing) -> None:
        """Zeros that take no memory stand in for the matrix, and its first update widens a few experts at a time."""
        values, scales = self._parameters[name], self._parameters.pop(name + SCALES)
        transposed = matrix_layout(family_modules(self._model)[name.rpartition(".")[0]])[2]
        device = compute_device(values)  # where offloaded values are gathered
        zeros = torch.zeros((), dtype=self._own_dtype, device=device).expand(*values.shape[:2], packing.inputs)
        self._state[name] = self._parameters[name] = zeros.mT if transposed else zeros
        del self._state[name + SCALES]

        def widen(fetch: Any) -> Update:
            whole = QuantizedWeight(packing.format, fetch(values), fetch(scales), packing.block_size)

            def update(_: Tensor, experts: slice) -> Tensor:
                wide = whole.select_experts(experts).dequantize(zeros.dtype).double()
                return wide.mT.contiguous() if transposed else wide

            return update

        self._merges[name].insert(0, widen)

    def _fetch(self, parameter: Tensor) -> Tensor:
        return full_value(self._entries[parameter], parameter)


def _published_name(name: str, model_type: str) -> str:
    for prefix, published in _PUBLISHED_PREFIXES.get(model_type, {}).items():
        if name.startswith(prefix):
            return published + name.removeprefix(prefix)
    return name


def _merge(adapter: Adapter, fetch: Any) -> Update:
    whole = adapter.map(fetch)
    return lambda weight, rows: weight + whole.update(rows)
