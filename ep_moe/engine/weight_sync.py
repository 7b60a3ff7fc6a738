"""Weight sync: copies new weights into an Engine's model in place, so that its CUDA graphs stay valid."""

import zlib
from collections.abc import Mapping
from operator import itemgetter

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ep_moe._utils.modules import owner_of
from ep_moe._utils.rounding import round_stochastically
from ep_moe._utils.torch_compat import children_of
from ep_moe.hf.packed_experts import packed_format
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import PackedLinear
from ep_moe.models.loading.weight_map import EMBEDDING, HEAD, WeightSlice, match
from ep_moe.moe.quantized import QuantizedExperts
from ep_moe.parallel.collectives import Group, all_gather_object, check_same, fail_together
from ep_moe.parallel.dtensor import full_tensor, local_tensor, own_slices
from ep_moe.sharding.state import Adapter, adapter_names, adapters_by_matrix, deepspeed_experts, group_of, logical_state


class NewWeights:
    """Checked against the model on every rank before any is copied."""

    def __init__(self, model: Decoder, source: nn.Module | Mapping[str, Tensor], group: Group) -> None:
        if isinstance(source, nn.Module):
            # Unwrap DDP and the like. `hasattr` would not do: DeepSpeed's engine forwards its module's attributes.
            source = next((module for module in source.modules() if "lm_head" in children_of(module)), source)
            # All ranks that hold a split model gather it, even if each has an Engine of its own.
            if deepspeed_experts(source) or any(isinstance(weight, DTensor) for weight in source.parameters()):
                group = max(group, group_of(source), key=lambda ranks: ranks.size() if ranks else 1)
        self._model, self._group = model, group
        with fail_together(group):
            for path, module in model.named_modules():
                if isinstance(module, (PackedLinear, QuantizedExperts)):
                    raise ValueError(f"the Engine's {path} is quantised: load it from plain weights to update them")
            self._state, self._adapters = _read(source)
            if model.lm_head is None and HEAD in self._adapters:
                raise ValueError(f"{HEAD} has an adapter, but the Engine's model ties it to {EMBEDDING}")
            head = self._state.pop(HEAD, None) if model.lm_head is None else None
            self._slices = match(model, "the new weights", {name: value.shape for name, value in self._state.items()})
            embedding = next(name for name, piece in self._slices.items() if piece.target == "embed_tokens.weight")
            if head is not None and not torch.equal(local_tensor(head), local_tensor(self._state[embedding])):
                raise ValueError(f"{HEAD} differs from {embedding}, but the Engine's model ties them")
        check_same("the number of new tensors", len(self._slices), group)

    @torch.no_grad()
    def copy(self) -> None:
        """One tensor is gathered at a time. Experts that are already on the ranks that need them are not sent."""
        nearby = {name for name, piece in self._slices.items() if _is_here(self._state[name], piece)}
        nearby = nearby.intersection(*all_gather_object(nearby, self._group))
        for name, piece in self._slices.items():
            fetch, first = (
                (local_tensor, own_slices(self._state[name])[0].start) if name in nearby else (full_tensor, 0)
            )
            tensor, adapter = fetch(self._state[name]), self._adapters.get(name)
            # Adapters are small, and not always split as their matrices are.
            own = slice(first, first + len(tensor)) if tensor.ndim == 3 else slice(None)
            adapter = adapter and adapter.map(full_tensor).map(itemgetter(own))
            for view, expert in piece.views(getattr(*owner_of(self._model, piece.target))):
                if expert is None:
                    view.copy_(_narrowed(tensor + adapter.update(own), view.dtype, name) if adapter else tensor)
                elif adapter:
                    merged = tensor[expert - first] + adapter.update(expert - first)
                    view.copy_(piece.arranged(_narrowed(merged, view.dtype, f"{name}.{expert}")))
                else:
                    view.copy_(piece.arranged(tensor[expert - first]))


def _narrowed(merged: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Rounding to nearest would lose a small update. `name` is the seed, so an expert's replicas round alike."""
    if dtype.itemsize > 2:
        return merged
    return round_stochastically(merged, dtype, torch.Generator(merged.device).manual_seed(zlib.crc32(name.encode())))


def _read(source: nn.Module | Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Adapter]]:
    if isinstance(source, nn.Module):
        if format := packed_format(source):
            raise ValueError(f"the new weights' experts are packed as {format}: export them, or train on plain ones")
        state = logical_state(source)
        adapters = adapters_by_matrix(source, state)
        for name in adapter_names(source):
            del state[name]
    elif isinstance(source, Mapping):
        state, adapters = dict(source), {}
    else:
        raise TypeError(f"the new weights are a {type(source).__name__}, expected a model or its state dict")
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ValueError(f"{name} in the new weights is not a bf16, fp16 or fp32 tensor with values")
    return state, adapters


def _is_here(tensor: Tensor, piece: WeightSlice) -> bool:
    if piece.slots is None or len(piece.shape) < 3:
        return False
    here = range(len(tensor))[own_slices(tensor)[0]]
    return local_tensor(tensor).shape[1:] == tensor.shape[1:] and all(expert in here for expert in piece.slots.values())
