"""What a dispatch delivers. Shapes: N rows, K experts a token, H hidden size."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe.kernels.comm.transfer import unpack_into
from ep_moe.parallel.dispatch.transports.base import Marks, Trip

_SPARE_SHARE = 1 / 16  # of a card's memory: the most that experts take for pairs that will probably not come


class Handle(NamedTuple):
    trip: Trip
    marks: Marks
    dtype: torch.dtype
    hidden_size: int
    may_wait: bool  # for the device, to count the pairs


@dataclass(frozen=True)
class Dispatched:
    """The tokens that reached this rank, in the form that `fused_experts` takes. A row may hold none."""

    x: Tensor  # [N, H]
    ids: Tensor  # [N, K]: local slots, or -1
    weights: Tensor  # [N, K]
    max_pairs: int  # no more ids than this are in range
    expected_pairs: int | None = None  # so many would be with even routing; None if `max_pairs` is a count
    scales: Tensor | None = None  # fp32 [N, ceil(H / 128)], if x is FP8
    handle: Handle | None = None  # the way back

    def dequantized(self) -> Tensor:
        """x in the dtype that it was sent in."""
        if self.scales is None or self.handle is None:
            return self.x
        out = self.x.new_empty(self.x.shape, dtype=self.handle.dtype)
        unpack_into(out, self.x, self.scales, self.ids, None)
        return out

    def pairs(self, bytes_each: float) -> tuple[int, int | None]:
        """`max_pairs` and `expected_pairs` for experts that take `bytes_each` for every pair that might come.

        If that is too much for the card, the host waits and counts them, unless the dispatch has `max_tokens`.
        Experts that are not fused pass infinity: they compute and save every row that they make room for.
        """
        if self.expected_pairs is None or self.handle is None or not self.handle.may_wait:
            return self.max_pairs, self.expected_pairs
        if (self.max_pairs - self.expected_pairs) * bytes_each <= _spare_bytes(self.x.device):
            return self.max_pairs, self.expected_pairs
        return int((self.ids >= 0).sum()), None


@functools.cache
def _spare_bytes(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory * _SPARE_SHARE if device.type == "cuda" else 2**30


def bytes_for_pair(hidden_size: int, width: int, itemsize: int) -> int:
    """The most that fused experts hold at once, which is in backward: a row, and two of each projection's outputs."""
    return (hidden_size + 5 * width) * itemsize
