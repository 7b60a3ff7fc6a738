"""A differentiable all-to-all of rows, started now and awaited later."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_T = TypeVar("_T")


@dataclass(frozen=True)
class Pending(Generic[_T]):
    """A transfer in flight. Work that is issued before `wait` overlaps with it."""

    _finish: Callable[[], _T]
    _transfers: Sequence[Any] = ()

    def wait(self) -> _T:
        for transfer in self._transfers:
            transfer.wait()
        return self._finish()


@dataclass(frozen=True)
class Route:
    group: dist.ProcessGroup | None
    sent: list[int]  # rows for each rank
    received: list[int]
    # Some rank will send gradients back, so this one must join in backward even if its own tensors need none.
    differentiable: bool

    def reversed(self) -> "Route":
        return Route(self.group, self.received, self.sent, self.differentiable)


def exchange(route: Route, messages: Sequence[Tensor], finish: Callable[..., _T]) -> Pending[_T]:
    """Send the rows of each message along `route`. Waiting returns `finish(*what arrived)`."""
    transfers: list[Any] = []
    anchor = messages[0].new_empty(0).requires_grad_(route.differentiable)
    arrived = _Exchange.apply(route, transfers.append, anchor, *messages)
    return Pending(lambda: finish(*arrived), transfers)


class _Exchange(torch.autograd.Function):
    """One node for all messages, so that every rank runs their backward collectives in the same order."""

    @staticmethod
    def forward(ctx: Any, route: Route, started: Callable, anchor: Tensor, *messages: Tensor) -> tuple[Tensor, ...]:
        ctx.route = route
        arrivals = tuple(message.new_empty(sum(route.received), message.shape[1]) for message in messages)
        for arrival, message in zip(arrivals, messages, strict=True):
            splits = (route.received, route.sent)
            started(dist.all_to_all_single(arrival, message.contiguous(), *splits, route.group, async_op=True))
        return arrivals

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        return None, None, None, *exchange(ctx.route.reversed(), grads, lambda *arrived: arrived).wait()
