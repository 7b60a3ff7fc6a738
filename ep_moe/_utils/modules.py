"""The dotted names of modules and their tensors."""

import re

from torch import nn

from ep_moe._utils.torch_compat import WRAPPED_NAMES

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
