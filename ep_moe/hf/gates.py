"""Decides whether our kernels can fuse the gate of a transformers experts module.

The gate is transformers' word for all that lies between the two projections: the activation, not the router.
Names prove nothing (families clamp before or after the activation under the same attribute names), so we run the
gate and compare values and gradients with each of our activations.

The gate runs on a stand-in for the module that holds only its plain settings, and those settings are the cache key.
So a cached answer cannot go stale, torch.compile guards on all that the answer depends on, and a gate that reads
anything else, such as a learned parameter, fails on the stand-in and is not fused.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ep_moe._utils.torch_compat import has_hooks, own_tensors
from ep_moe.hf.compat import GATE_METHOD, gate_of
from ep_moe.hf.stand_ins import run_probe
from ep_moe.kernels.common.activations import ACTIVATIONS, Activation

_Gate = Callable[[Tensor], Tensor]
_Settings = tuple[tuple[str, Any], ...]

# Activations from these modules hold no state but their plain settings.
_STOCK = ("transformers.activations", "torch.nn.modules.activation", "torch.nn.functional")
_COMPILE_LISTS_ATTRIBUTES = torch.__version__ >= "2.13"  # older ones cannot trace a loop over `__dict__`
_PROBE_VALUES = 1 << 14
# Above fp32 rounding, and 40 times below the gap between exact and tanh GELU, the closest pair to tell apart.
_TOLERANCE = 1e-5


def fusable_activation(module: nn.Module, width: int) -> Activation | None:
    """Our activation that equals the module's gate on rows of `width` pre-activations, or None."""
    if GATE_METHOD in module.__dict__:  # replaced on this instance, perhaps by a closure with state
        return None
    act_fn: Any = getattr(module, "act_fn", None)
    act_settings: _Settings = ()
    if isinstance(act_fn, nn.Module):
        if own_tensors(act_fn)[0] or has_hooks(act_fn):
            return None
        act_fn, act_settings = type(act_fn), _settings(act_fn)
    found = _constant_match(type(module), _settings(module), act_fn, act_settings, width)
    return None if found is None else Activation(*found)


def _settings(module: nn.Module) -> _Settings:
    if torch.compiler.is_compiling() and not _COMPILE_LISTS_ATTRIBUTES:
        items: Any = [(name, getattr(module, name)) for name in _names_used_by(type(module)) if name in module.__dict__]
    else:
        items = module.__dict__.items()
    # torch.compile makes a float symbolic once it has seen two values, and the probe needs the value itself.
    plain = [(name, value) for name, value in items if value is None or isinstance(value, (int, float, str))]
    return tuple([(name, guard_scalar(value) if isinstance(value, float) else value) for name, value in plain])


@torch.compiler.assume_constant_result
def _names_used_by(cls: Any) -> tuple[str, ...]:
    """Every name that the class or its methods mention, and those that transformers sets from outside."""
    names = {"training", "has_gate", "is_concatenated"}
    for base in set(cls.__mro__) - set(nn.Module.__mro__):
        for name, member in vars(base).items():
            names.add(name)
            if code := getattr(inspect.unwrap(member), "__code__", None):
                names.update(code.co_names, code.co_consts)
    return tuple(sorted(name for name in names if isinstance(name, str) and name.isidentifier()))


@torch.compiler.assume_constant_result
def _constant_match(
    cls: Any, settings: _Settings, act_fn: Any, act_settings: _Settings, width: int
) -> tuple[str, float | None, bool] | None:
    """Runs for real, at trace time, under torch.compile."""
    stock = act_fn if getattr(act_fn, "__module__", None) in _STOCK else None
    # The method is part of the key because libraries patch it on the class.
    found = _cached_match(cls, getattr(cls, GATE_METHOD), settings, stock, act_settings, width)
    return None if found is None else (found.name, found.limit, found.interleaved)


@functools.lru_cache(maxsize=1024)
def _cached_match(cls: Any, _method: Any, *description: Any) -> Activation | None:
    return run_probe(_match, cls, *description)  # None if the gate needs more than plain settings


def _match(cls: Any, settings: _Settings, act_fn: Any, act_settings: _Settings, width: int) -> Activation | None:
    stand_in = _stand_in(cls, settings, act_fn, act_settings)
    interleaved = bool(stand_in.has_gate and not stand_in.is_concatenated)
    return matching_activation(gate_of(stand_in), width, settings, stand_in.has_gate, interleaved)


def matching_activation(
    gate: _Gate, width: int, settings: _Settings, gated: bool, interleaved: bool
) -> Activation | None:
    """Our activation that equals `gate` on rows of `width` values. Any number in `settings` may be its limit."""
    inputs = _probe_inputs(width)
    value, gradient = _value_and_gradient(gate, inputs)
    limits = {float(v) for _, v in settings if type(v) in (int, float) and 0 < v < float("inf")}
    for name in ACTIVATIONS:
        if Activation(name).gated != gated:
            continue
        for limit in (None, *sorted(limits)) if gated else (None,):
            candidate = Activation(name, limit, interleaved)
            if _agrees(candidate, inputs, value, gradient):
                return candidate
    return None


def _stand_in(cls: Any, settings: _Settings, act_fn: Any, act_settings: _Settings) -> Any:
    module = object.__new__(cls)  # FSDP2's subclass has a `__new__` that builds a whole module
    nn.Module.__init__(module)
    module.__dict__.update(settings)
    if isinstance(act_fn, type):
        act_fn = act_fn()
        act_fn.__dict__.update(act_settings)
    if act_fn is not None:
        module.act_fn = act_fn
    return module


def _probe_inputs(width: int) -> Tensor:
    """Dense where activations bend, and out to a million in both directions to cross any clamp or soft cap."""
    generator = torch.Generator().manual_seed(0)
    shape = (max(2, _PROBE_VALUES // width), width)
    normal = torch.randn(shape, generator=generator, dtype=torch.float64)
    choice, exponent = torch.rand(2, *shape, generator=generator, dtype=torch.float64)
    return torch.where(choice < 0.7, 3 * normal, normal.sign() * 10 ** (6 * exponent))


def _value_and_gradient(gate: _Gate, inputs: Tensor) -> tuple[Tensor, Tensor]:
    inputs = inputs.clone().requires_grad_()
    value = gate(inputs.clone())  # a copy, as the gate may work in place
    (gradient,) = torch.autograd.grad(value.sum(), inputs)
    return value.detach(), gradient


def _agrees(candidate: Activation, inputs: Tensor, value: Tensor, gradient: Tensor) -> bool:
    our_value, our_gradient = _value_and_gradient(candidate, inputs)
    if our_value.shape != value.shape:
        return False
    # Rounding in the activation's tail is multiplied by `up`, so the absolute tolerance has to grow with it.
    if not candidate.gated:
        up = spread = torch.zeros_like(inputs)
    elif candidate.interleaved:
        up = inputs[:, 1::2].abs()
        spread = up.repeat_interleave(2, dim=1)
    else:
        up = inputs.chunk(2, dim=1)[1].abs()
        spread = up.repeat(1, 2)
    return all(
        bool(((ours - theirs).abs() <= _TOLERANCE * (1 + scale + ours.abs())).all())
        for ours, theirs, scale in ((our_value, value, up), (our_gradient, gradient, spread))
    )
