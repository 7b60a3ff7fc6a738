"""Scores, selects and expands for a packed batch, a few rows at a time, so that long contexts fit a fixed buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.attention.indexer.expand import write_expansion
from ep_moe.kernels.attention.indexer.scores import write_scores
from ep_moe.kernels.attention.indexer.select import write_best

_SCORES_AT_ONCE = 2**25  # 128 MiB


class Contexts(NamedTuple):
    """What each token sees. The tensors are contiguous."""

    table: Tensor  # [B, blocks of a request]
    requests: Tensor | None  # [T]: rows of the table; None if token t has row t
    lengths: Tensor  # [T]: the position plus 1, or 0 for padding
    decodes: int  # among this many tokens at the front, token t has row t whatever `requests` is


def search(q: Tensor, weights: Tensor, keys: Tensor, contexts: Contexts, top_k: int, pool: int, tail: bool) -> Tensor:
    """The cache slots int32 [T, top_k], or [T, top_k + pool - 1] with the tail, that each token attends to."""
    table, requests, lengths, decodes = contexts
    (tokens, heads, width), q, weights = q.shape, q.contiguous(), weights.contiguous()
    scale = (heads * width) ** -0.5
    row_size = 16 * max(1, cdiv(table.shape[1] * keys.shape[1], 16))  # aligned rows compile one kernel
    rows = max(1, min(tokens, _SCORES_AT_ONCE // row_size))
    buffer = q.new_empty(rows, row_size, dtype=torch.promote_types(q.dtype, torch.float32))
    best = q.new_empty(tokens, top_k // pool, dtype=torch.int32)
    for first, end in ((0, decodes), (decodes, tokens)):
        for start in range(first, end, rows):
            part = slice(start, min(start + rows, end))
            scores = buffer[: part.stop - start]
            blocks, owners = (table[part], None) if requests is None or start < decodes else (table, requests[part])
            write_scores(scores, q[part], weights[part], keys, blocks, owners, lengths[part], pool, scale)
            write_best(best[part], scores, lengths[part], pool)
    slots = best.new_empty(tokens, top_k + tail * (pool - 1))
    write_expansion(slots, best, lengths, pool, table, requests, keys.shape[1] * pool)
    return slots
