"""Users may replace or hook the modules inside an attention layer, whose kernels read some weights directly."""

from typing import Any

from torch import nn

from ep_moe._utils.torch_compat import has_forward_hooks


def plain_sublayer(layer: nn.Module, name: str, kind: type[nn.Module]) -> Any:
    """For a caller that uses its weight directly. Raises if that would skip a wrapper, a hook or quantisation."""
    module = getattr(layer, name)
    if type(module).forward is not kind.forward:
        raise TypeError(
            f"{name} is a {type(module).__name__}, expected an nn.{kind.__name__}: merge or dequantise it first"
        )
    if has_forward_hooks(module) or "forward" in module.__dict__:
        raise TypeError(f"{name} has a hook or a forward of its own, which would be skipped: remove it")
    return module
