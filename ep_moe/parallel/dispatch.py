"""Moves tokens to the ranks that hold their experts, and their results back.

A token travels once per destination rank, with the slots of its experts there (-1 for the others) and its weights.
Shapes: T tokens here, N rows that arrive, K experts a token, H hidden size.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe.kernels._checks import check_routed, check_shape
from ep_moe.kernels.rows import combine, spread
from ep_moe.kernels.sort import Order, sort_pairs
from ep_moe.parallel.exchange import Pending, Route, exchange
from ep_moe.parallel.handshake import Terms, refuse, shake_hands
from ep_moe.parallel.placement import Placement


class _Handle(NamedTuple):
    route: Route
    order: Order
    dtype: torch.dtype


@dataclass(frozen=True)
class Dispatched:
    """The tokens that reached this rank, in the form that `fused_experts` takes."""

    x: Tensor  # [N, H]
    ids: Tensor  # [N, K]: local slots, or -1
    weights: Tensor  # [N, K]
    max_pairs: int  # no more ids than this are in range
    handle: _Handle | None = None  # the way back


class AllToAllDispatcher:
    """A differentiable dispatch over NCCL or gloo. With one rank, or no process group, nothing moves.

    `placement` lists each rank's expert ids in slot order; the default is contiguous runs. Every rank of `group`
    makes every call, forward and backward, also when it has no tokens.
    """

    def __init__(
        self,
        num_experts: int,
        group: dist.ProcessGroup | None = None,
        *,
        placement: Iterable[Iterable[int]] | None = None,
    ) -> None:
        self.group = group
        self.rank, self.world = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
        if self.rank < 0:
            raise ValueError(f"rank {dist.get_rank()} is not a member of the group that it passed")
        self._placement = Placement(num_experts, self.world, placement)
        self._layer = ""

    def for_layer(self, name: str) -> Self:
        """A copy whose dispatch raises if another rank's has a different name, instead of using its experts."""
        named = copy.copy(self)
        named._layer = name
        return named

    @property
    def local_experts(self) -> list[int]:
        """The expert in each of this rank's slots."""
        return list(self._placement.by_rank[self.rank])

    def dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> Pending[Dispatched]:
        """Start sending x [T, H] to the experts in ids [T, K]. Ids that are out of range go nowhere."""
        with self.checking_input((x if isinstance(x, Tensor) else ids).device):
            check_routed(x, ids, weights)
        if self.world > 1:
            return self._send(x, ids, weights)
        slots = ids if self._placement.is_identity else self._placement.locate(ids, 0)[1]
        return Pending(lambda: Dispatched(x, slots, weights, ids.numel()))

    def combine(self, out: Tensor, handle: _Handle | None) -> Pending[Tensor]:
        """Start sending the weighted results [N, H] home. Waiting gives each token's sum [T, H]."""
        return Pending(lambda: out) if handle is None else _send_back(out, handle)

    def run(self, experts: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Dispatch, call `experts(x, ids, weights, max_pairs=...)` on what arrived, and combine."""
        here = self.dispatch(x, ids, weights).wait()
        holds_experts = bool(self._placement.by_rank[self.rank])
        out = experts(here.x, here.ids, here.weights, max_pairs=here.max_pairs) if holds_experts else here.x
        return self.combine(out, here.handle).wait()

    @contextmanager
    def checking_input(self, device: torch.device) -> Iterator[None]:
        """Wrap checks that precede a dispatch. If they fail, the other ranks' `dispatch` raises too."""
        try:
            yield
        except (TypeError, ValueError):
            if self.world > 1:
                refuse(self.group, device)
            raise

    def __deepcopy__(self, memo: dict) -> "AllToAllDispatcher":
        return self  # it never changes, and a process group cannot be copied

    @torch.compiler.disable  # the row counts are read on the host
    def _send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Pending[Dispatched]:
        top_k = ids.shape[1]
        ranks, slots = self._placement.locate(ids, self.rank)
        repeated = (ranks[:, :, None] == ranks[:, None, :]).tril(-1).any(2)
        order = sort_pairs(ranks.masked_fill(repeated, -1), self.world)
        pairs = sort_pairs(ranks, self.world).offsets.diff()
        terms = Terms.of(x, weights, self._placement.fingerprint, self._layer)
        route, max_pairs = shake_hands(self.group, order.offsets.diff(), pairs, terms)

        num_rows = sum(route.sent)
        sent_pairs = order.pairs[:num_rows]
        tokens = sent_pairs // top_k
        slots = slots[tokens].where(ranks[tokens] == ranks.flatten()[sent_pairs, None], -1)
        rows = spread(x, order.positions, order.offsets, num_rows)
        # Slots ride with the weights, which saves a collective. They are far too small for fp32 to round.
        wide = torch.promote_types(x.dtype, torch.float32)
        routing = torch.cat([spread(weights.to(wide), order.positions, order.offsets, num_rows), slots.to(wide)], 1)
        handle = _Handle(route, order, x.dtype)

        def unpack(rows: Tensor, routing: Tensor) -> Dispatched:
            return Dispatched(rows, routing[:, top_k:].int(), routing[:, :top_k], max_pairs, handle)

        return exchange(route, [rows, routing], unpack)


@torch.compiler.disable
def _send_back(out: Tensor, handle: _Handle) -> Pending[Tensor]:
    route, order, dtype = handle
    check_shape("out", out, sum(route.received), "hidden")
    # Another rank's experts may need a gradient although no token does, and this rank must then send it one.
    back = replace(route.reversed(), differentiable=torch.is_grad_enabled())
    return exchange(back, [out.to(dtype)], lambda rows: combine(rows, order.positions, order.offsets, None))
