"""Splits a decoder layer's arguments into the tensors that a CUDA graph takes as inputs, and all that it fixes."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ep_moe.hf.fusion.attention import mask_from_starts, starts_of_mask

_SETTINGS = (type(None), bool, int, float, str)
_FOR_THE_LOSS = "num_items_in_batch"  # transformers hands it to the layers too, which do not read it


class CacheUpdate:
    """Stands for a KV cache that holds nothing of this layer yet, as in training with `use_cache`, the default."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.finish: Callable[..., None] | None = None  # makes the same call on a real cache, with other tensors

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *unused: Any, **others: Any
    ) -> tuple[Tensor, Tensor]:
        if self.tensors:
            raise NotImplementedError("a layer that updates the cache twice")
        self.tensors, self.finish = [keys, values], lambda cache, *tensors: cache.update(*tensors, layer_idx)
        return keys, values


class Arguments(NamedTuple):
    tensors: list[Tensor]  # the hidden states first
    key: tuple[tuple[str, str, Hashable], ...]  # each keyword's name, its kind, and what is fixed of it
    cache: Any

    def with_tensors(self, tensors: list[Tensor]) -> tuple[dict[str, Any], CacheUpdate]:
        """The keywords again, around other tensors."""
        rest, cache = iter(tensors[1:]), CacheUpdate()
        return {name: _rebuilt(kind, fixed, rest, cache) for name, kind, fixed in self.key}, cache


def arguments_of(layer: nn.Module, x: Tensor, kwargs: dict[str, Any]) -> Arguments | None:
    """None if one of them is of no kind that a graph can take."""
    tensors, key, cache = [x], list[Any](), None
    for name, value in kwargs.items():
        if name == _FOR_THE_LOSS:
            continue
        if type(value) in _SETTINGS:
            key.append((name, "setting", value))
        elif type(value) is Tensor and name == "attention_mask" and not value.numel():
            if (packed := starts_of_mask(value)) is None:
                return None
            key.append((name, "documents", packed[0]))
            tensors.append(packed[1])
        elif type(value) is Tensor:
            key.append((name, "tensor", None))
            tensors.append(value)
        elif type(value) is tuple:
            key.append((name, "tensors", len(value)))
            tensors += value
        elif cache is None and _is_empty_cache(value, layer):
            key.append((name, "cache", None))
            cache = value
        else:
            return None
    is_plain = all(type(tensor) is Tensor and tensor.device == x.device for tensor in tensors)
    return Arguments(tensors, tuple(key), cache) if is_plain and not any(map(Tensor.is_inference, tensors)) else None


def _rebuilt(kind: str, fixed: Any, tensors: Iterator[Tensor], cache: CacheUpdate) -> Any:
    if kind == "tensors":
        return tuple(next(tensors) for _ in range(fixed))
    if kind == "documents":
        return mask_from_starts(fixed, next(tensors))
    return next(tensors) if kind == "tensor" else cache if kind == "cache" else fixed


def _is_empty_cache(value: Any, layer: Any) -> bool:
    from transformers import DynamicCache

    index = getattr(layer.self_attn, "layer_idx", None)
    return (
        type(value) is DynamicCache and not value.offloading and index is not None and not value.get_seq_length(index)
    )
