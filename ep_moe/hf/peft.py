"""Looks through PEFT's wrappers: gives the tensors their original names, and the LoRA updates to merge into them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.modules import plain_name
from ep_moe._utils.rounding import Update
from ep_moe._utils.torch_compat import children_of

Fetch = Callable[[Tensor], Tensor]  # from one of the model's parameters to its full, unsharded value
Merge = Callable[[Fetch], Update]  # gathers an adapter, and returns the function that merges it


def family_names(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Each tensor's name without PEFT's wrappers. Adapters and the modules that PEFT has replaced are left out."""
    inside = {path: _wrapped(module) for path, module in _wrappers(model).items()}
    return {name: own for name in names if (own := _unwrap(name, inside, len(name))) is not None}


def merges_by_weight(model: nn.Module) -> dict[str, list[Merge]]:
    """The active adapters, by the family's name of the weight that each changes. Refuses what it cannot merge."""
    for adapter, config in getattr(model, "peft_config", {}).items():
        if config.peft_type != "LORA":
            raise _unsupported(f"adapter '{adapter}' is of type {config.peft_type.value}")
        if config.layer_replication:
            raise _unsupported(f"adapter '{adapter}' uses layer_replication")
    merges, wrappers = defaultdict(list), _wrappers(model)
    inside = {path: _wrapped(module) for path, module in wrappers.items()}
    for path, layer in reversed(wrappers.items()):  # the innermost first
        if "base_layer" not in children_of(layer) or layer.merged:
            continue
        if layer.disable_adapters:
            raise ValueError(f"PEFT's adapters are disabled in {path}: enable them, or unload them")
        for adapter in layer.active_adapters:
            for weight, merge in _merges(path, layer, adapter):
                if (name := _unwrap(f"{path}.", inside, len(path))) is not None:
                    merges[name + weight].append(merge)
    return merges


def _wrappers(model: nn.Module) -> dict[str, Any]:
    if not any(hasattr(module, "peft_config") for module in model.modules()):
        return {}
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    kinds = (BaseTunerLayer, AuxiliaryTrainingWrapper)
    return {plain_name(path): module for path, module in model.named_modules() if isinstance(module, kinds)}


def _wrapped(wrapper: Any) -> str:
    """The path to the module inside that the forward pass uses."""
    children = children_of(wrapper)
    if "modules_to_save" not in children:
        return "token_adapter" if "token_adapter" in children else "base_layer"
    active = [] if wrapper.disable_adapters else wrapper.active_adapters
    return next((f"modules_to_save.{name}" for name in active if name in wrapper.modules_to_save), "original_module")


def _unwrap(name: str, inside: dict[str, str], length: int) -> str | None:
    """Take out the wrappers whose paths are shorter than `length`. None if `name` is beside what one of them wraps."""
    for end in range(length - 1, 0, -1):
        if name[end] == "." and (child := inside.get(name[:end])):
            if not name.startswith(f".{child}.", end):
                return None
            name = name[:end] + name[end + 1 + len(child) :]
    return name


def _merges(path: str, layer: Any, adapter: str) -> Iterator[tuple[str, Merge]]:
    from peft.tuners.lora import layer as lora
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    if isinstance(layer, TrainableTokensLayer):
        if adapter in layer.trainable_tokens_delta:
            yield "weight", functools.partial(_tokens, layer, adapter)
        return
    if not isinstance(layer, (lora.Linear, lora.Embedding, lora.ParamWrapper)):
        raise _unsupported(f"{type(layer).__name__} wraps {path}")
    if adapter not in layer.lora_A and adapter not in layer.lora_embedding_A:
        return
    variant = type(layer.lora_variant[adapter]).__name__ if adapter in layer.lora_variant else None
    if variant not in (None, "DoraLinearVariant") or (variant and (layer.fan_in_fan_out or layer.lora_bias[adapter])):
        raise _unsupported(f"{variant} changes {path}")
    if variant and len(layer.active_adapters) > 1:
        raise _unsupported(f"DoRA is one of several active adapters in {path}")
    yield getattr(layer, "parameter_name", "weight"), functools.partial(_low_rank, layer, adapter)
    if layer.lora_bias[adapter]:
        if getattr(layer.get_base_layer(), "bias", None) is None:
            raise _unsupported(f"lora_bias adds a bias to {path}, which has none")
        yield "bias", functools.partial(_bias, layer, adapter)


def _unsupported(what: str) -> ValueError:
    return ValueError(f"PEFT's {what}, which ep_moe cannot merge into the model's weights")


def _low_rank(layer: Any, adapter: str, fetch: Fetch) -> Update:
    if adapter in layer.lora_embedding_A:
        b, a, transposed = fetch(layer.lora_embedding_B[adapter]), fetch(layer.lora_embedding_A[adapter]), True
    else:
        b, a = fetch(layer.lora_B[adapter].weight), fetch(layer.lora_A[adapter].weight)
        transposed = layer.fan_in_fan_out
    if (experts := getattr(layer, "num_experts", 1)) > 1:
        # a is [E · rank, in] with the expert slowest, and b is [out, rank · E] with the expert fastest.
        b, a = b.unflatten(1, (-1, experts)).permute(2, 0, 1), a.unflatten(0, (experts, -1))
        transposed = not layer._did_swap_in_out_features
    left, right = (a.mT, b.mT) if transposed else (b, a)
    magnitudes = fetch(layer.lora_magnitude_vector[adapter].weight) if adapter in layer.lora_variant else None

    def merge(weight: Tensor, rows: slice) -> Tensor:
        matching = right[rows] if experts > 1 else right  # for experts, `rows` selects whole matrices
        weight = weight + layer.scaling[adapter] * left[rows].double() @ matching.double()
        return weight if magnitudes is None else weight * (magnitudes[rows] / weight.norm(dim=1))[:, None]

    return merge


def _bias(layer: Any, adapter: str, fetch: Fetch) -> Update:
    bias = layer.scaling[adapter] * fetch(layer.lora_B[adapter].bias).double()
    return lambda weight, rows: weight + bias[rows]


def _tokens(layer: Any, adapter: str, fetch: Fetch) -> Update:
    """Despite its name, the delta holds the new rows themselves."""
    values = fetch(layer.trainable_tokens_delta[adapter]).double()
    tokens = torch.tensor(layer.token_indices[adapter], device=values.device)

    def merge(weight: Tensor, rows: slice) -> Tensor:
        here = (tokens >= rows.start) & (tokens < rows.stop)
        return weight.index_copy(0, tokens[here] - rows.start, values[here])

    return merge
