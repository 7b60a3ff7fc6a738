"""Makes a trip differentiable. A transfer is two nodes, where it starts and where it is awaited.

In backward they swap roles, so the work that overlapped with a transfer overlaps with its gradient's too.
Both directions run outside selective checkpointing, which must not skip or cache part of a transfer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ep_moe._utils.torch_compat import outside_selective_checkpoint
from ep_moe.parallel.dispatch.pending import Pending
from ep_moe.parallel.dispatch.transports.base import Arrival, Marks, Trip


def send(trip: Trip, x: Tensor, ids: Tensor, weights: Tensor) -> Pending[Arrival]:
    with torch.no_grad(), outside_selective_checkpoint():
        flight = trip.send(x.detach(), ids, weights.detach())
    transfer = _Transfer(trip.gather, (x, weights), trip.differentiable)

    def land(arrival: Arrival) -> Arrival:
        return Arrival(*transfer.land(arrival.marks, arrival[:2]), *arrival[2:])  # type: ignore[arg-type,call-arg]

    return _awaited(flight).then(land)


def send_back(trip: Trip, marks: Marks, out: Tensor) -> Pending[Tensor]:
    with torch.no_grad(), outside_selective_checkpoint():
        flight = trip.gather(marks, out.detach())
    # Another rank's experts may need a gradient although no token does, and this rank must then send it one.
    transfer = _Transfer(lambda *sent: trip.scatter(*sent).then(lambda rows: [rows]), (out,), torch.is_grad_enabled())
    return _awaited(flight).then(lambda sums: transfer.land(marks, sums)[0])


def _awaited(flight: Pending) -> Pending:
    @torch.compiler.disable
    def wait() -> Any:
        with torch.no_grad(), outside_selective_checkpoint():
            return flight.wait()

    return Pending(wait)


class _Transfer:
    def __init__(self, reverse: Callable[..., Pending], inputs: Sequence[Tensor], differentiable: bool) -> None:
        self._way_back, self._ticket = _WayBack(reverse), None
        if differentiable:
            self._ticket = _Start.apply(self._way_back, inputs[0].new_empty(0).requires_grad_(), *inputs)

    @torch.compiler.disable
    def land(self, marks: Marks, results: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._ticket is None:
            return results
        with torch.enable_grad():  # the other ranks count on a backward pass, whatever the mode is by now
            return _Finish.apply(self._way_back, self._ticket, marks, [result.detach() for result in results])


class _WayBack:
    """All that the two nodes share. It must not refer to them, or they would outlive their graph."""

    def __init__(self, reverse: Callable[..., Pending]) -> None:
        self.reverse = reverse
        self.flights: list[Pending] = []


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way_back: _WayBack, anchor: Tensor, *inputs: Tensor) -> Tensor:
        ctx.way_back = way_back
        return anchor.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_ticket: Tensor) -> tuple:
        return None, None, *ctx.way_back.flights.pop().wait()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way_back: _WayBack, ticket: Tensor, marks: Marks, results: list[Tensor]) -> tuple:
        ctx.way_back = way_back
        ctx.save_for_backward(*marks)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple:
        marks = Marks(*(saved.contiguous() for saved in ctx.saved_tensors))  # a hook may have repacked them
        ctx.way_back.flights.append(ctx.way_back.reverse(marks, *grads))
        return None, grads[0].new_empty(0), None, None
