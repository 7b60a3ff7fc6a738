"""Argument checks. Each error names the argument, what came and what was expected."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ep_moe._utils.torch_compat import assert_on_device

MAX_EXPERTS = 8192  # a program holds one value per expert in registers
MAX_PAIRS = 2**30  # positions are int32, and TMA addresses this many rows

INDEX_DTYPES = (torch.int32, torch.int64)
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_shape(name: str, tensor: Tensor, *expected: int | str) -> None:
    """An int in `expected` is a required size; a string names a free one."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor")
    if tensor.ndim != len(expected) or any(
        not isinstance(want, str) and size != want for size, want in zip(tensor.shape, expected, strict=True)
    ):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [{', '.join(map(str, expected))}]")


def check_last_size(name: str, tensor: Tensor, size: int) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor")
    if tensor.ndim == 0 or tensor.shape[-1] != size:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [..., {size}]")


def check_dtype(name: str, tensor: Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        raise ValueError(f"{name} has dtype {tensor.dtype}, expected {' or '.join(map(str, allowed))}")


def check_float(name: str, tensor: Tensor) -> None:
    """fp64 runs on the CPU alone, where it serves `gradcheck`."""
    check_dtype(name, tensor, FLOAT_DTYPES if tensor.is_cuda else (*FLOAT_DTYPES, torch.float64))


def check_same_dtype(**tensors: Tensor | None) -> None:
    _check_same("dtype", tensors)


def check_operands(**tensors: Tensor | None) -> None:
    _check_same("device", tensors)
    for name, tensor in tensors.items():
        check_no_tangent(name, tensor)


def check_no_tangent(name: str, tensor: Tensor | None) -> None:
    """torch would silently drop it at a custom operator."""
    if tensor is not None and unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{name} has a forward-mode tangent, but ep_moe differentiates in reverse mode only")


def _check_same(attribute: str, tensors: dict[str, Tensor | None]) -> None:
    (first, expected), *others = [(name, getattr(t, attribute)) for name, t in tensors.items() if t is not None]
    for name, value in others:
        if value != expected:
            raise ValueError(f"{name} has {attribute} {value}, expected {expected} as {first} has")


def check_range(name: str, value: int, low: int, high: int | None = None, high_is: str = "") -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}, expected an integer")
    if value < low or (high is not None and value > high):
        expected = f"at least {low}" if high is None else f"{low} to {high}"
        raise ValueError(f"{name} is {value}, expected {expected}" + (f" ({high_is})" if high_is else ""))


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")


def check_expert_count(name: str, count: int) -> None:
    check_range(name, count, 1, MAX_EXPERTS, "the limit on experts")


def check_ids(name: str, ids: Tensor, tokens: int | str = "tokens") -> None:
    check_shape(name, ids, tokens, "top_k")
    check_dtype(name, ids, INDEX_DTYPES)
    if ids.numel() > MAX_PAIRS:
        raise ValueError(f"{name} holds {ids.numel()} token-expert pairs, expected at most {MAX_PAIRS}")


def check_routed(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    """Tokens x [T, H] with their experts [T, K] and weights [T, K]."""
    check_shape("x", x, "tokens", "hidden")
    check_float("x", x)
    check_ids("ids", ids, x.shape[0])
    check_shape("weights", weights, *ids.shape)
    check_float("weights", weights)
    check_operands(x=x, ids=ids, weights=weights)


def check_values(holds: Tensor, message: str) -> None:
    """Check data without waiting for the GPU, where a failure is a device-side assertion."""
    if holds.is_cuda or torch.compiler.is_compiling():
        assert_on_device(holds, message)
    elif not (holds.is_meta or holds):
        raise ValueError(message)
