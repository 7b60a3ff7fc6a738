"""Chosen pools [T, k] -> their tokens [T, k·P], and after them the up to P - 1 tokens of the unfinished pool.

Given a block table, the same pass turns positions into cache slots.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import launch, use_kernel

_CHUNK = tl.constexpr(1024)


@writes_into("out")
def write_expansion(
    out: Tensor,
    pools: Tensor,
    lengths: Tensor,
    pool: int,
    table: Tensor | None,
    requests: Tensor | None,
    block_size: int,
) -> None:
    """The width of `out` says whether it has the tail. All tensors are contiguous."""
    tokens, width = out.shape
    if use_kernel(out):
        launch(
            _expand_kernel, tokens * cdiv(width, _CHUNK.value), out,
            out, pools, lengths, table, requests, 0 if table is None else table.shape[1],
            K=pools.shape[1], POOL=pool, WIDTH=width, BLOCK_SIZE=block_size,
        )  # fmt: skip
        return
    member, seen = torch.arange(pool, device=out.device), lengths[:, None]
    pooled = (pools[..., None] * pool + member).where(pools[..., None] >= 0, -1).flatten(1)
    tail = (seen - seen % pool + member).where(member < seen % pool, -1)
    places = torch.cat([pooled, tail], 1)[:, :width]
    if table is not None and table.numel():
        exists, rows = places >= 0, (torch.arange(tokens, device=out.device) if requests is None else requests)[:, None]
        blocks = table[rows * exists, places * exists // block_size]
        places = (blocks * block_size + places % block_size).where(exists, -1)
    out.copy_(places)


@triton.jit(do_not_specialize=["table_width"], do_not_specialize_on_alignment=["pools", "lengths"])
def _expand_kernel(
    out, pools, lengths, table, requests, table_width,
    K: tl.constexpr, POOL: tl.constexpr, WIDTH: tl.constexpr, BLOCK_SIZE: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) // tl.cdiv(WIDTH, _CHUNK)).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(WIDTH, _CHUNK) * _CHUNK + tl.arange(0, _CHUNK)
    length, member, pooled = tl.load(lengths + token), column % POOL, column < K * POOL
    chosen = tl.where(pooled, tl.load(pools + token * K + column // POOL, pooled, other=-1), length // POOL)
    exists = tl.where(pooled, chosen >= 0, member < length % POOL) & (column < WIDTH)
    place = chosen * POOL + member
    if table is not None:
        request = token if requests is None else tl.load(requests + token).to(tl.int64)
        block = tl.load(table + request * table_width + place // BLOCK_SIZE, exists, other=0)
        place = block * BLOCK_SIZE + place % BLOCK_SIZE
    tl.store(out + token * WIDTH + column, tl.where(exists, place, -1), column < WIDTH)
