"""score[t, j] = Σ_h w[t, h] · max(0, scale · q[t, h]·K_j), for q [T, N, D] and the paged keys that each token sees.

Keys are the rows of the product, and the heads of a few tokens its columns, so the sum over heads stays almost wholly
inside each thread. Programs stop at the last visible key: the table's width costs nothing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.ops import writes_into
from ep_moe.kernels.common.runtime import gpu_of, launch, use_kernel

_PROGRAMS_PER_MULTIPROCESSOR = 16
_NO_REQUEST = tl.constexpr(2**31 - 1)


class _Tiles(NamedTuple):
    columns: int  # tokens times heads; one token's heads may be more
    keys: int
    warps: int
    stages: int


def _choose_tiles(q: Tensor, decodes: bool) -> _Tiles:
    if q.itemsize == 4 or q.shape[2] > 128:
        return _Tiles(16 if decodes else 64, 32, 8, 1)
    return _Tiles(16, 64, 4, 5) if decodes else _Tiles(128, 64, 4, 5)


@writes_into("scores")
def write_scores(
    scores: Tensor,
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    table: Tensor,
    requests: Tensor | None,
    lengths: Tensor,
    pool: int,
    scale: float,
) -> None:
    """Write the first `lengths[t] // pool` scores of each row, and no others. All tensors are contiguous.

    Token t reads row `requests[t]` of the table, or row t.
    """
    tokens, heads, width = q.shape
    if not use_kernel(q):
        _score_reference(scores, q, weights, keys, table, requests, lengths // pool, scale)
        return
    tiles, heads_tile = _choose_tiles(q, requests is None), max(16, next_power_of_2(heads))
    group = max(1, tiles.columns // heads_tile)
    groups, wanted = cdiv(tokens, group), _PROGRAMS_PER_MULTIPROCESSOR * gpu_of(q.device).multiprocessors
    splits = min(cdiv(wanted, max(groups, 1)), cdiv(scores.shape[1], tiles.keys))
    launch(
        _score_kernel, groups * splits, q, scores, q, weights, keys, table, requests, lengths,
        tokens, scores.shape[1], table.shape[1], splits, scale,
        HEADS=heads, WIDTH=width, POOL=pool, BLOCK_KEYS=keys.shape[1],
        GROUP=group, KEYS=tiles.keys, HEADS_TILE=heads_tile, WIDTH_TILE=max(16, next_power_of_2(width)),
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def _score_reference(
    scores: Tensor,
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    table: Tensor,
    requests: Tensor | None,
    counts: Tensor,
    scale: float,
) -> None:
    requests = torch.arange(len(q), device=q.device) if requests is None else requests
    for request in requests[counts > 0].unique().tolist():
        own = torch.nonzero(requests == request)[:, 0]
        key = torch.arange(int(counts[own].max()), device=q.device)
        seen = widen(keys[table[request, key // keys.shape[1]], key % keys.shape[1]])
        for token in own.split(max(1, 2**24 // (len(key) * q.shape[1]))):
            with torch.autocast("cpu", enabled=False):
                summed = ((widen(q[token]) @ seen.T * scale).relu() * weights[token, :, None]).sum(1)
            visible = key < counts[token, None]
            scores[token, : len(key)] = summed.to(scores.dtype).where(visible, scores[token, : len(key)])


@triton.jit(
    do_not_specialize=["tokens", "row_size", "table_width", "splits"],
    do_not_specialize_on_alignment=["weights", "table", "requests", "lengths"],
)
def _score_kernel(
    scores, q, weights, keys, table, requests, lengths, tokens, row_size, table_width, splits, scale,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, POOL: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    GROUP: tl.constexpr, KEYS: tl.constexpr, HEADS_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr,
):  # fmt: skip
    first_token, first_key = (tl.program_id(0) // splits).to(tl.int64) * GROUP, tl.program_id(0) % splits * KEYS
    token = first_token + tl.arange(0, GROUP)
    count = tl.minimum(tl.load(lengths + token, token < tokens, other=0) // POOL, row_size).to(tl.int32)
    owner = token if requests is None else tl.load(requests + token, token < tokens, other=0)
    owner = tl.where(count > first_key, owner.to(tl.int32), _NO_REQUEST)
    request = tl.min(owner)
    if request != _NO_REQUEST:
        column, channel = tl.arange(0, GROUP * HEADS_TILE), tl.arange(0, WIDTH_TILE)[None, :]
        column_token, head = first_token + column // HEADS_TILE, column % HEADS_TILE
        line, exists = column_token * HEADS + head, (column_token < tokens) & (head < HEADS)
        queries = tl.load(q + line[:, None] * WIDTH + channel, exists[:, None] & (channel < WIDTH), other=0.0)
        gains = tl.load(weights + line, exists, other=0.0).to(tl.float32) * scale
        while request != _NO_REQUEST:  # once, unless the group crosses from one request to the next
            own_count = tl.where(owner == request, count, 0)
            end, row = tl.max(own_count), table + request.to(tl.int64) * table_width
            for start in range(first_key, end, splits * KEYS):
                key = start + tl.arange(0, KEYS)
                block = tl.load(row + key // BLOCK_KEYS, key < end, other=0)
                place = (block.to(tl.int64) * BLOCK_KEYS + key % BLOCK_KEYS)[:, None]
                tile = tl.load(keys + place * WIDTH + channel, channel < WIDTH, other=0.0)
                products = tl.dot(tile, queries.T, input_precision="ieee")
                terms = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * gains[None, :]
                summed = tl.sum(terms.reshape(KEYS, GROUP, HEADS_TILE), 2)
                tl.store(scores + token[None, :] * row_size + key[:, None], summed, key[:, None] < own_count[None, :])
            request = tl.min(tl.where(owner > request, owner, _NO_REQUEST))
