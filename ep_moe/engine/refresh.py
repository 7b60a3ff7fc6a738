"""Copies new weights into an Engine's model in place, so that its CUDA graphs stay valid."""

from collections.abc import Mapping
from operator import itemgetter

import torch
from torch import Tensor, nn

from ep_moe.models.decoder import Decoder
from ep_moe.models.loading import EMBEDDING, HEAD, Place, match
from ep_moe.parallel.agreement import Group, check_same, gather, together
from ep_moe.parallel.shards import local, own_slices, whole
from ep_moe.training.adapters import Adapter, adapter_names, adapters_by_matrix
from ep_moe.training.state import logical_state


class NewWeights:
    """Checked against the model on every rank before any is copied."""

    def __init__(self, model: Decoder, source: nn.Module | Mapping[str, Tensor], group: Group) -> None:
        self._group = group
        with together(group):
            self._state, self._adapters = _read(source)
            if model.lm_head is None and HEAD in self._state:
                head, embedding = self._state.pop(HEAD), self._state.get(EMBEDDING)
                if embedding is not None and not torch.equal(local(head), local(embedding)):
                    raise ValueError(f"{HEAD} differs from {EMBEDDING}, but the Engine's model ties them")
            self._places = match(model, "the new weights", {name: value.shape for name, value in self._state.items()})
        check_same("the number of new tensors", len(self._places), group)

    @torch.no_grad()
    def copy(self) -> None:
        """One tensor is gathered at a time. Experts that are already on the ranks that need them do not travel."""
        nearby = {name for name, place in self._places.items() if _is_here(self._state[name], place)}
        nearby = nearby.intersection(*gather(nearby, self._group))
        for name, place in self._places.items():
            fetch, first = (local, own_slices(self._state[name])[0].start) if name in nearby else (whole, 0)
            tensor, adapter = fetch(self._state[name]), self._adapters.get(name)
            # Adapters are small, and not always split as their matrices are.
            own = slice(first, first + len(tensor))
            place.fill(_Merged(tensor, adapter.map(whole).map(itemgetter(own))) if adapter else tensor, first)


class _Merged:
    def __init__(self, matrices: Tensor, adapter: Adapter) -> None:
        self._matrices, self._adapter = matrices, adapter

    def __getitem__(self, expert: int) -> Tensor:
        return self._adapter.merged(self._matrices, expert)


def _read(source: nn.Module | Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Adapter]]:
    if isinstance(source, nn.Module):
        # Inside wrappers such as DDP or DeepSpeed's engine.
        model = next((module for module in source.modules() if hasattr(module, "lm_head")), source)
        state = logical_state(model)
        adapters = adapters_by_matrix(model, state)
        for name in adapter_names(model):
            del state[name]
    elif isinstance(source, Mapping):
        state, adapters = dict(source), {}
    else:
        raise TypeError(f"the new weights are a {type(source).__name__}, expected a model or its state dict")
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise ValueError(f"{name} in the new weights is not a bf16, fp16 or fp32 tensor with values")
    return state, adapters


def _is_here(tensor: Tensor, place: Place) -> bool:
    if place.experts is None:
        return False
    experts = own_slices(tensor)[0]
    return local(tensor).shape[1:] == tensor.shape[1:] and all(experts.start <= e < experts.stop for e in place.experts)
