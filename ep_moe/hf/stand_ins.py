"""What the probes share. A probe runs a module's own code on a stand-in, and compares the result with ours.

Names prove nothing: families compute different things under the same class and attribute names.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ep_moe._utils.torch_compat import children_of, has_global_hooks, has_hooks, own_tensors

_T = TypeVar("_T")

_TOLERANCE = 1e-5  # above the rounding of the parts that transformers runs in fp32


def run_probe(probe: Callable[..., _T], *args: Any) -> _T | None:
    """The probe's result, or None if the module's code cannot run on a stand-in."""
    # A new thread has none of the caller's modes: autocast, no_grad, a default device, fake tensors, checkpointing.
    with torch.random.fork_rng([]), ThreadPoolExecutor(1) as thread:
        torch.default_generator.manual_seed(0)  # every rank and every run must come to the same result
        try:
            return thread.submit(probe, *args).result()
        except Exception:
            return None


def stand_in_for(module: nn.Module, fill: Callable[[Tensor], Tensor], **children: Any) -> Any:
    """A module with the same settings, no hooks, `fill(tensor)` for each tensor, and these `children` replaced."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update({name: value for name, value in vars(module).items() if name != "forward"})
    vars(stand_in).update(vars(nn.Module()), training=module.training, **children)
    for empty, tensors in zip(own_tensors(stand_in), own_tensors(module), strict=True):
        empty.update({name: None if tensor is None else fill(tensor) for name, tensor in tensors.items()})
    others = {name: child for name, child in module.named_children() if name not in children}
    children_of(stand_in).update({name: stand_in_for(child, fill) for name, child in others.items()})
    return stand_in


def random_like(tensor: Tensor) -> Tensor:
    """A `fill` in fp64, which takes the kernels' references also under Triton's interpreter."""
    return normal(*tensor.shape, std=tensor.shape[-1] ** -0.5 if tensor.ndim > 1 else 1)


def normal(*shape: int, std: float | Tensor = 1) -> Tensor:
    """A leaf for `agree`. Only for use inside `run_probe`, which seeds and restores the generator."""
    return (torch.randn(shape).double() * std).requires_grad_()


def agree(theirs: Sequence[Tensor], ours: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether two lists of results are the same, and give `inputs` the same gradients."""
    if [result.shape for result in theirs] != [result.shape for result in ours]:
        return False
    factors = [torch.randn(result.shape) for result in theirs]

    def with_gradients(results: Sequence[Tensor]) -> list[Tensor]:
        total: Any = sum((result * factor).sum() for result, factor in zip(results, factors, strict=True))
        return [*results, *torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True)]

    pairs = zip(with_gradients(theirs), with_gradients(ours), strict=True)
    return all(bool((one - other).norm() <= _TOLERANCE * one.norm()) for one, other in pairs)


def plain_settings(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    """With the module's class and shapes, the key under which a probe's result can be kept."""
    return tuple([item for item in vars(module).items() if item[1] is None or isinstance(item[1], (int, float, str))])


def can_skip_call(module: nn.Module) -> bool:
    """Whether nothing but its `forward` would run."""
    return not (has_hooks(module) or has_global_hooks())
