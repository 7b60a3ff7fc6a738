"""Sparse MLA and the indexer's search, beside plain PyTorch and the floor, each checked against fp32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.bench import measure, mla
from ep_moe.bench.mla import BLOCK, RANK, SCALE, Result, random_bf16
from ep_moe.bench.peers import time_beside, try_each
from ep_moe.kernels.attention.indexer.search import Contexts, search
from ep_moe.kernels.attention.mla import sparse_mla

_INDEX_HEADS, _INDEX_WIDTH, _POOL = 32, 128, 4  # GLM-5.3-Flash's
_PLAIN_ROWS = 128  # queries that plain PyTorch takes at a time, to fit in memory


def run_attention(
    heads: int,
    rope_dim: int,
    tokens: int,
    length: int,
    top_k: int,
    decodes: bool,
    device: torch.device,
    peers: Sequence[str] = (),
) -> Result:
    """Each query attends to `top_k` random keys of `length`. Decodes have a context each, and are graph replays."""
    width, contexts, top_k = RANK + rope_dim, tokens if decodes else 1, min(top_k, length)
    q, cache = random_bf16(device, tokens, heads, width), random_bf16(device, contexts * length, width)
    slots = torch.rand(tokens, length, device=device).topk(top_k).indices.int()
    slots += length * torch.arange(contexts, device=device, dtype=torch.int32)[:, None]
    q_latent, q_rope = q.tensor_split([RANK], 2)
    latent, rope = cache.tensor_split([RANK], 1)

    def plain(dtype: torch.dtype) -> Tensor:
        def attend(queries: Tensor, chosen: Tensor) -> Tensor:
            keys = cache.index_select(0, chosen.flatten()).view(-1, top_k, width).to(dtype)
            return (queries.to(dtype) * SCALE @ keys.mT).softmax(-1) @ keys[..., :RANK]

        return torch.cat([*map(attend, q.split(_PLAIN_ROWS), slots.split(_PLAIN_ROWS))])

    def peer_call(adapter: Any) -> Callable[[], Tensor]:
        return measure.checked("it", adapter.sparse_prefill(q, cache, slots, SCALE), expected)

    ours = _graphed_if(lambda: sparse_mla(q_latent, q_rope, latent, rope, slots, SCALE)[0], decodes)
    theirs, expected = _graphed_if(lambda: plain(q.dtype), decodes), [plain(torch.float32)]
    error = measure.checked_error("ep_moe", [ours()], expected)
    measure.checked_error("PyTorch", [theirs()], expected)
    floor_us = _floor_us(2 * width * len(slots.unique()), 2 * tokens * heads * top_k * (width + RANK))
    calls = {} if decodes else try_each(peers, "sparse-prefill", peer_call)
    (us, torch_us), peer_times = time_beside([ours, theirs], calls, sustained=not decodes)
    return Result(us, torch_us, floor_us, error, peer_times)


def run_indexer(tokens: int, length: int, top_k: int, decodes: bool, device: torch.device) -> Result:
    """Scores, selection and expansion, for the last tokens of one context or the last of each of many.

    Near-ties may fall either way, so what is checked is the fp32 scores of the pools that were chosen.
    """
    contexts, blocks = tokens if decodes else 1, cdiv(length, BLOCK)
    q, weights = random_bf16(device, tokens, _INDEX_HEADS, _INDEX_WIDTH), random_bf16(device, tokens, _INDEX_HEADS)
    keys = random_bf16(device, contexts * blocks, BLOCK // _POOL, _INDEX_WIDTH)
    table = torch.randperm(len(keys), device=device).int().view(contexts, blocks)
    token = torch.arange(tokens, device=device, dtype=torch.int32)
    lengths = 0 * token + length if decodes else token + length - tokens + 1
    seen = Contexts(table, None, lengths, tokens) if decodes else Contexts(table, 0 * token, lengths, 0)
    pools = torch.arange(blocks * keys.shape[1], device=device)
    count = min(top_k // _POOL, len(pools))

    def plain_scores(dtype: torch.dtype) -> Tensor:
        parts = []
        for start in range(0, tokens, _PLAIN_ROWS):
            part = slice(start, start + _PLAIN_ROWS)
            pooled = keys[table[part] if decodes else table[0]].flatten(-3, -2).to(dtype)
            parts.append((weights[part, None].to(dtype) @ (q[part].to(dtype) @ pooled.mT).relu_())[:, 0])
        return torch.cat(parts).masked_fill_(pools >= lengths[:, None] // _POOL, -torch.inf)

    ours = _graphed_if(lambda: search(q, weights, keys, seen, count * _POOL, _POOL, True), decodes)
    theirs = _graphed_if(lambda: plain_scores(q.dtype).topk(count).indices, decodes)
    exact, slots = plain_scores(torch.float32), ours()[:, : count * _POOL : _POOL]
    chosen = table.flatten().argsort()[slots // BLOCK] % blocks * keys.shape[1] + slots % BLOCK // _POOL

    def ranked(scores: Tensor) -> list[Tensor]:
        return [scores.sort().values.nan_to_num(torch.nan, neginf=0.0)]

    expected = ranked(exact.topk(count).values)
    error = measure.checked_error("ep_moe", ranked(exact.gather(1, chosen).where(slots >= 0, -torch.inf)), expected)
    measure.checked_error("PyTorch", ranked(exact.gather(1, theirs())), expected)
    us, torch_us = measure.in_turns([ours, theirs], sustained=not decodes)
    flops = 2 * int((lengths // _POOL).sum()) * _INDEX_HEADS * _INDEX_WIDTH
    return Result(us, torch_us, _floor_us(keys.nbytes, flops), error)


def _graphed_if(call: Callable[[], Tensor], decodes: bool) -> Callable[[], Tensor]:
    return measure.graphed(call) if decodes else call


def _floor_us(read_bytes: int, flops: int) -> float:
    return max(read_bytes / measure.read_bytes_per_us(), flops / mla.flops_per_us())
