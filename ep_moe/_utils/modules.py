"""Finds modules and their tensors by name. Users may have wrapped, replaced or hooked them."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor, nn

from ep_moe._utils.torch_compat import WRAPPED_NAMES, has_hooks, leaves

_WRAPPERS = re.compile(rf"\b({'|'.join(WRAPPED_NAMES)})\.")
_LAYER = re.compile(r".*?\.\d+\.")


def owner_of(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds the tensor with the dotted `name`, and its name there."""
    path, _, attribute = name.rpartition(".")
    return module.get_submodule(path), attribute


def plain_name(name: str) -> str:
    """Without the steps that torch.compile and the checkpoint wrapper add."""
    return _WRAPPERS.sub("", name)


def layer_of(name: str) -> str:
    """The name up to its first number, such as "model.layers.3.", or "" if it has none."""
    return match[0] if (match := _LAYER.match(name)) else ""


def plain_sublayer(layer: nn.Module, name: str, kind: type[nn.Module]) -> Any:
    """For a caller that uses its weight directly. Raises if that would skip a wrapper, a hook or quantisation."""
    module = getattr(layer, name)
    if type(module).forward is not kind.forward:
        raise TypeError(
            f"{name} is a {type(module).__name__}, expected an nn.{kind.__name__}: merge or dequantise it first"
        )
    if has_hooks(module) or "forward" in module.__dict__:
        raise TypeError(f"{name} has a hook or a forward of its own, which would be skipped: remove it")
    return module


def tensors_in(output: Any) -> Iterator[Tensor]:
    """Those that a module returns, in any containers and dataclasses."""
    for leaf in leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        elif is_dataclass(leaf):
            yield from tensors_in([getattr(leaf, field.name) for field in fields(leaf)])
