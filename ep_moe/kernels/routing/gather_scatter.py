"""Unweighted gather and scatter-add by expert assignment, after MaxText.

Assignments [m, n] are non-negative integers. No expert count is given, so the counting sort runs once per digit.
"""

import torch
from torch import Tensor

from ep_moe._utils.checks import check_float, check_ids, check_operands, check_shape, check_values
from ep_moe.kernels.routing.rows import combine, spread
from ep_moe.kernels.routing.sort import sort_pairs

_DIGIT_BITS = 8


def gather_scatter_inds(expert_assignments: Tensor) -> tuple[Tensor, Tensor]:
    """The token at each sorted position [m·n], and the positions that hold each token, ascending [m, n]."""
    check_ids("expert_assignments", expert_assignments)
    pairs, positions = _sort(expert_assignments)
    return pairs // expert_assignments.shape[1], positions.sort(dim=1).values


def gather(x: Tensor, expert_assignments: Tensor) -> Tensor:
    """[m, d] -> [m·n, d]: one copy of a token per assignment, sorted by expert."""
    check_shape("x", x, "tokens", "width")
    check_ids("expert_assignments", expert_assignments, x.shape[0])
    check_operands(x=x, expert_assignments=expert_assignments)
    return spread(x, _sort(expert_assignments)[1], None, expert_assignments.numel())


def scatter_add(x: Tensor, expert_assignments: Tensor) -> Tensor:
    """[m·n, d] -> [m, d]: the sum of each token's rows."""
    check_ids("expert_assignments", expert_assignments)
    check_shape("x", x, expert_assignments.numel(), "width")
    check_float("x", x)
    check_operands(x=x, expert_assignments=expert_assignments)
    return combine(x, _sort(expert_assignments)[1], None, None)


def _sort(assignments: Tensor) -> tuple[Tensor, Tensor]:
    """The pair at each position [m·n], and each pair's position [m, n]."""
    keys = assignments.flatten()
    check_values((keys >= 0).all(), "expert_assignments must not be negative")
    identity = pairs = torch.arange(keys.shape[0], dtype=torch.int32, device=keys.device)
    for shift in range(0, 8 * keys.element_size(), _DIGIT_BITS):
        digits = (keys[pairs] >> shift) & (2**_DIGIT_BITS - 1)
        pairs = pairs[sort_pairs(digits[:, None], 2**_DIGIT_BITS).pairs]
    return pairs, torch.empty_like(pairs).scatter_(0, pairs.long(), identity).view(assignments.shape)
