"""A trip is one dispatch's way out and back, over some transport. It knows nothing of gradients.

Shapes: T tokens here, N rows that arrive, K experts a token, H hidden size.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.comm.buffers import Destinations, Layout
from ep_moe.kernels.quant.fp8_rows import GROUP
from ep_moe.parallel.dispatch.pending import Pending


class Marks(NamedTuple):
    """What the device remembers of a trip."""

    dest_ranks: Tensor
    dest_rows: Tensor
    slots: Tensor  # int32 [N, K]

    @property
    def destinations(self) -> Destinations:
        return Destinations(self.dest_ranks, self.dest_rows)


class Arrival(NamedTuple):
    values: Tensor  # [N, H]
    weights: Tensor  # [N, K]
    scales: Tensor | None  # fp32 [N, ceil(H / 128)] for FP8 values
    marks: Marks


class Message(NamedTuple):
    """The parts of the rows in a buffer."""

    values: Tensor
    weights: Tensor
    slots: Tensor
    scales: Tensor | None = None


def message_layout(x: Tensor, weights: Tensor, fp8: bool) -> Layout:
    hidden, top_k = x.shape[1], weights.shape[1]
    parts = [(torch.float8_e4m3fn if fp8 else x.dtype, hidden), (weights.dtype, top_k), (torch.int32, top_k)]
    return Layout(*parts, *[(torch.float32, cdiv(hidden, GROUP.value))] * fp8)


class Trip(Protocol):
    rows: int  # N
    pairs: int | None  # that arrive, if the host knows
    # Some rank will send gradients back, so this one must join in backward even if its own tensors need none.
    differentiable: bool

    def send(self, x: Tensor, ids: Tensor, weights: Tensor) -> Pending[Arrival]:
        """It comes first, once. Rows that hold no token are zero, and their slots are -1."""

    def scatter(self, marks: Marks, x: Tensor) -> Pending[Tensor]:
        """[T, W] -> [N, W]: other values for the same rows."""

    def gather(self, marks: Marks, *parts: Tensor) -> Pending[list[Tensor]]:
        """Each [N, W] -> [T, W]: the sum of each token's rows."""
