"""Finds out how a transformers router turns its logits into scores.

Few configs say, and the same code may score in several ways. So a copy of the router with random weights is run on the
CPU. Whatever it does to normalise or scale them, a token's weights are in proportion to its chosen experts' scores.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.hf.stand_ins import run_probe, stand_in_for
from ep_moe.moe.tracker import Routing, Scoring

_TOKENS = 32
_TOLERANCE = 1e-3  # in the logarithm of a weight
# Its weights are softmaxes over the few logits nearest to each choice, which no formula for one logit gives.
_BY_NAME = {"PhimoeTopKRouter": "softmax"}


def routing_of(outputs: Any) -> Routing:
    """Routers return logits, weights and ids in either order, and some return more after them."""
    ids, weights, logits = outputs[2::-1] if outputs[0].is_floating_point() else outputs[:3]
    return Routing(ids.flatten(0, -2), weights, logits.flatten(0, -2))


def scoring_of(router: nn.Module, forward: Callable, *call: Any) -> Scoring:
    """`forward` is the router's own, and `call` the `x`, `args` and `kwargs` that it is about to get."""
    for cls in type(router).__mro__:
        if cls.__name__ in _BY_NAME:
            return Scoring(_BY_NAME[cls.__name__])
    function = forward.__func__ if inspect.ismethod(forward) else type(router).forward
    return run_probe(_probe, router, function, *call) or Scoring()  # training goes on, and `aux_loss` raises


@torch.no_grad()
def _probe(router: nn.Module, forward: Callable, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> Scoring:
    generator = torch.Generator().manual_seed(0)
    stand_in, tokens = (
        stand_in_for(router, functools.partial(_filled, generator)).eval(),
        (*[1] * (x.ndim - 2), _TOKENS),
    )
    if getattr(stand_in, "top_k", None) == 1:  # a single weight is in proportion to any score
        stand_in.top_k = 2

    def zeroed(value: Any) -> Any:
        """Beside x come selection biases [E], token ids, and states with a row for each token."""
        if not isinstance(value, Tensor):
            return value
        if not value.is_floating_point():
            return torch.zeros(tokens, dtype=value.dtype)
        return torch.zeros(*tokens if value.ndim > 1 else (), value.shape[-1])

    def run() -> Routing:
        rows = torch.randn(*tokens, x.shape[-1], generator=generator)
        return routing_of(forward(stand_in, rows, *map(zeroed, args), **{k: zeroed(v) for k, v in kwargs.items()}))

    (ids, weights, logits), other = run(), run()
    fixed = torch.equal(ids, other.ids) and ids.shape[1] < logits.shape[1]
    if (logits >= 0).all() and torch.allclose(logits.sum(1), torch.ones(())):
        return Scoring("softmax" if _in_proportion(weights, logits.gather(1, ids)) else None, True, fixed)
    # A score that the config chooses is one of the router's attributes.
    own: list[Any] = [child for child in router.children() if not list(child.parameters())]
    own += [value for name, value in vars(router).items() if inspect.isroutine(value) and name != "forward"]
    candidates: list[Any] = [("softmax", torch.exp), ("sigmoid", torch.sigmoid), *zip(own, own, strict=True)]
    for score, function in candidates:
        if _in_proportion(weights, function(logits).gather(1, ids)):
            return Scoring(score, False, fixed)
    return Scoring(None, False, fixed)


def _in_proportion(weights: Tensor, scores: Tensor) -> bool:
    weights = weights.reshape(scores.shape)
    ratios = (weights / scores)[(weights > 0).all(1)].log()  # a weight of 0 stands for no expert
    return ratios.shape[0] > 2 and ratios.shape[1] > 1 and bool((ratios - ratios[:, :1]).abs().max() < _TOLERANCE)


def _filled(generator: torch.Generator, tensor: Tensor) -> Tensor:
    """Matrices are random, and biases and scales are equal for all experts."""
    if not tensor.is_floating_point():
        return torch.arange(tensor.shape[-1] if tensor.ndim else 1).expand(tensor.shape)
    if tensor.ndim < 2 or len(tensor) == 1:
        return torch.ones(tensor.shape)
    return torch.randn(tensor.shape, generator=generator) * 2 / tensor.shape[-1] ** 0.5
