"""The indexer's stages as checked operators. None has a backward.

T tokens, N heads of width D, pools of P tokens. `lengths[t]` is how many tokens t sees: its position plus 1.
"""

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe.kernels.attention.indexer.expand import write_expansion
from ep_moe.kernels.attention.indexer.scores import write_scores
from ep_moe.kernels.attention.indexer.select import MAX_SELECTED, write_best
from ep_moe.kernels.attention.indexer.store import store_pools
from ep_moe.kernels.attention.limits import MAX_HEAD_DIM, MAX_KEYS, check_scale

MAX_HEADS = 128  # a program holds all of a token's queries
MAX_POOL = 64  # and all of a pool's members


@torch.no_grad()
def update_pools(
    keys: Tensor,
    tail: Tensor,
    k: Tensor,
    gates: Tensor,
    slots: Tensor,
    ape: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    *,
    eps: float = 1e-6,
) -> None:
    """Take in the raw k and gates [T, D] of the tokens at `slots` [T], each request's together and in order.

    A pool that they complete goes to `keys` [blocks, block_size / P, D]. The members of an unfinished one wait in
    `tail` [blocks, 2, P, D]. `ape` is [P, D]. A slot of -1 is padding.
    """
    checks.check_shape("ape", ape, "pool_size", "width")
    pool, width = ape.shape
    checks.check_range("the pool size, from ape,", pool, 1, MAX_POOL)
    _check_keys(keys, width)
    checks.check_shape("tail", tail, keys.shape[0], 2, pool, width)
    check_contiguous(tail=tail)
    checks.check_shape("k", k, "tokens", width)
    checks.check_shape("gates", gates, *k.shape)
    checks.check_same_dtype(keys=keys, tail=tail, k=k, gates=gates)
    checks.check_float("ape", ape)
    for name, tensor in (("norm_weight", norm_weight), ("norm_bias", norm_bias)):
        checks.check_shape(name, tensor, width)
        checks.check_float(name, tensor)
    checks.check_operands(keys=keys, tail=tail, k=k, gates=gates, ape=ape, norm_weight=norm_weight, norm_bias=norm_bias)
    _check_each("slots", slots, k, -1, keys.shape[0] * keys.shape[1] * pool - 1)
    store_pools(keys, tail, k, gates, slots, ape, norm_weight, norm_bias, eps)


@torch.no_grad()
def index_scores(
    q: Tensor,
    weights: Tensor,
    keys: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: float,
    *,
    pool_size: int,
    requests: Tensor | None = None,
) -> Tensor:
    """fp32 [T, the pools that the table holds] from q [T, N, D] and weights [T, N]. A hidden pool scores -inf.

    Token t reads row `requests[t]` of `block_table`, by default row t.
    """
    checks.check_shape("q", q, "tokens", "heads", "width")
    checks.check_range("the number of heads in q", q.shape[1], 1, MAX_HEADS)
    checks.check_shape("weights", weights, *q.shape[:2])
    checks.check_float("weights", weights)
    _check_keys(keys, q.shape[2])
    checks.check_same_dtype(q=q, keys=keys)
    checks.check_shape("block_table", block_table, q.shape[0] if requests is None else "requests", "blocks")
    checks.check_dtype("block_table", block_table, checks.INDEX_DTYPES)
    checks.check_operands(q=q, weights=weights, keys=keys, block_table=block_table)
    check_scale(scale)
    pools = block_table.shape[1] * keys.shape[1]
    _check_lengths(lengths, q, pools, pool_size)
    if requests is not None:
        _check_each("requests", requests, q, 0, block_table.shape[0] - 1)
        requests = requests.contiguous()
    known = ((block_table >= 0) & (block_table < keys.shape[0])).cumprod(1).sum(1) * keys.shape[1]
    checks.check_values(
        (lengths // pool_size <= (known if requests is None else known[requests])).all(),
        f"block_table must hold ids 0 to {keys.shape[0] - 1} for every visible pool",
    )
    scores = q.new_full((q.shape[0], pools), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    q, weights, block_table, lengths = (tensor.contiguous() for tensor in (q, weights, block_table, lengths))
    write_scores(scores, q, weights, keys, block_table, requests, lengths, pool_size, scale)
    return scores


def select_pools(scores: Tensor, lengths: Tensor, count: int, *, pool_size: int) -> Tensor:
    """int32 [T, count]: each row's best visible pools in ascending order, then -1. The lower pool wins a tie."""
    checks.check_shape("scores", scores, "tokens", "pools")
    checks.check_dtype("scores", scores, (torch.float32,) if scores.is_cuda else (torch.float32, torch.float64))
    checks.check_range("count", count, 1, MAX_SELECTED)
    _check_lengths(lengths, scores, scores.shape[1], pool_size)
    best = scores.new_empty(scores.shape[0], count, dtype=torch.int32)
    write_best(best, scores.detach().contiguous(), lengths.contiguous(), pool_size)
    return best


def expand_pools(pools: Tensor, lengths: Tensor, *, pool_size: int, tail: bool = True) -> Tensor:
    """int32 positions [T, count · P] of `pools` [T, count], and with `tail`, P - 1 more for the unfinished pool."""
    checks.check_shape("pools", pools, "tokens", "count")
    checks.check_dtype("pools", pools, checks.INDEX_DTYPES)
    checks.check_range("pool_size", pool_size, 1, MAX_POOL)
    _check_each("lengths", lengths, pools, 0, MAX_KEYS)
    checks.check_values((pools < lengths[:, None] // pool_size).all(), "pools must be below lengths // pool_size")
    out = pools.new_empty(pools.shape[0], pools.shape[1] * pool_size + bool(tail) * (pool_size - 1), dtype=torch.int32)
    write_expansion(out, pools.contiguous(), lengths.contiguous(), pool_size, None, None, 1)
    return out


def check_contiguous(**caches: Tensor | None) -> None:
    for name, cache in caches.items():
        if cache is not None and not cache.is_contiguous():
            raise ValueError(f"{name} has strides {cache.stride()}, expected a contiguous tensor")


def _check_keys(keys: Tensor, width: int) -> None:
    checks.check_shape("keys", keys, "blocks", "pools of a block", width)
    checks.check_float("keys", keys)
    checks.check_range("the width of keys", width, 1, MAX_HEAD_DIM)
    checks.check_range("the number of keys", keys.numel() // width, 1)
    check_contiguous(keys=keys)


def _check_lengths(lengths: Tensor, tokens: Tensor, pools: int, pool_size: int) -> None:
    checks.check_range("pool_size", pool_size, 1, MAX_POOL)
    checks.check_range("the number of pools", pools, 0, MAX_KEYS // pool_size)
    _check_each("lengths", lengths, tokens, 0, (pools + 1) * pool_size - 1)


def _check_each(name: str, values: Tensor, tokens: Tensor, low: int, high: int) -> None:
    """One integer for each row of `tokens`."""
    checks.check_shape(name, values, tokens.shape[0])
    checks.check_dtype(name, values, checks.INDEX_DTYPES)
    checks.check_operands(**{"the first argument": tokens, name: values})
    checks.check_values(((values >= low) & (values <= high)).all(), f"{name} must be {low} to {high}")
