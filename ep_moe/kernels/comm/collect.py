"""out[t] = the sum of token t's rows at its stops. The order is fixed by the routing, and the same for every box."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2
from ep_moe.kernels.comm.buffers import Peers, Stops, nan_if_failed, row_and_block, row_pointer
from ep_moe.kernels.common.runtime import launch, use_kernel
from ep_moe.kernels.routing.rows import combine_into

_BLOCK, _WARPS = 1024, 4


def collect_into(out: Tensor, box: Tensor, peers: Peers, stops: Stops) -> None:
    if not use_kernel(out):
        combine_into(out, box, stops.rows.where(stops.ranks >= 0, -1), None, None)
        return
    tokens, width = out.shape
    block = min(next_power_of_2(width), _BLOCK)
    launch(
        _collect_kernel, tokens * cdiv(width, block), out, out, box, box.stride(0), *peers, *stops,
        WIDTH=width, TOP_K=stops.ranks.shape[1], BLOCK=block, num_warps=_WARPS,
    )  # fmt: skip


@triton.jit
def _collect_kernel(
    out, box, stride, distances, failed, stop_ranks, stop_rows,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, block = row_and_block(WIDTH, BLOCK)
    column = block * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        rank, row = tl.load(stop_ranks + token * TOP_K + slot), tl.load(stop_rows + token * TOP_K + slot)
        source = row_pointer(box, stride, distances, rank, row, rank >= 0)
        total += tl.load(source + column, column < tl.where(rank >= 0, WIDTH, 0), other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, nan_if_failed(total, failed), column < WIDTH)
