"""The gated delta rule over packed sequences: its checks, and which kernel takes which sequence."""

from typing import Any

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe.kernels.attention.kda import reference
from ep_moe.kernels.attention.kda.chunks import prepare_chunks, scan_chunks
from ep_moe.kernels.attention.kda.packing import MAX_HEAD_DIM, MAX_HEADS, MAX_TOKENS, check_starts
from ep_moe.kernels.attention.kda.stepwise import step_through
from ep_moe.kernels.common.ops import contiguous, custom_op
from ep_moe.kernels.common.runtime import use_kernel


def kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """For each token: `S = exp(g)[:, None] * S`, `S += beta * outer(k, v - k @ S)`, `out = q @ S`. No backward.

    q, k and the log-decay g ≤ 0 are [T, N, key], v is [T, N, value] and beta [T, N]. Nothing is normalised or scaled.
    `cu_seqlens` [sequences + 1] packs several sequences. Returns out [T, N, value], and the last S of each sequence
    as a new fp32 tensor [sequences, N, key, value]. `state` holds the first S, by default zeros, and is not changed.
    """
    checks.check_shape("q", q, "tokens", "heads", "key_dim")
    tokens, heads, key_dim = q.shape
    checks.check_shape("k", k, *q.shape)
    checks.check_shape("v", v, tokens, heads, "value_dim")
    checks.check_shape("g", g, *q.shape)
    checks.check_shape("beta", beta, tokens, heads)
    checks.check_range("the number of tokens", tokens, 0, MAX_TOKENS)
    checks.check_range("the number of heads", heads, 0, MAX_HEADS)
    checks.check_range("the width of q", key_dim, 1, MAX_HEAD_DIM)
    checks.check_range("the width of v", v.shape[2], 1, MAX_HEAD_DIM)
    for name, tensor in (("q", q), ("g", g), ("beta", beta)):
        checks.check_float(name, tensor)
    checks.check_same_dtype(q=q, k=k, v=v)
    if cu_seqlens is not None:
        checks.check_shape("cu_seqlens", cu_seqlens, "sequences + 1")
        checks.check_dtype("cu_seqlens", cu_seqlens, checks.INDEX_DTYPES)
        checks.check_range("the length of cu_seqlens", cu_seqlens.shape[0], 1)
    if state is not None:
        checks.check_shape("state", state, _count_sequences(cu_seqlens), heads, key_dim, v.shape[2])
        checks.check_dtype("state", state, (torch.promote_types(q.dtype, torch.float32),))
    checks.check_operands(q=q, k=k, v=v, g=g, beta=beta, state=state, cu_seqlens=cu_seqlens)
    return _kda(q, k, v, g, beta, state, cu_seqlens)


def _count_sequences(cu_seqlens: Tensor | None) -> int:
    return 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1


def _empty_results(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    shape = _count_sequences(others[-1]), *q.shape[1:], v.shape[2]
    return v.new_empty(v.shape), v.new_empty(shape, dtype=torch.promote_types(v.dtype, torch.float32))


@custom_op("kda", _empty_results)
def _kda(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    out, final = _empty_results(q, k, v, g, beta, state, cu_seqlens)
    tokens = len(q)
    decoding = tokens <= len(final)  # the lengths are on the device, but average at most one
    if cu_seqlens is None:
        starts = torch.arange(2, dtype=torch.int32, device=q.device) * tokens
    else:
        if not (decoding and q.is_cuda and cu_seqlens.dtype == torch.int32):  # where `step_through` checks them
            check_starts("cu_seqlens", cu_seqlens.contiguous(), tokens)
        starts = cu_seqlens.int().contiguous()
    if not use_kernel(q):
        reference.recur_packed(out, final.zero_() if state is None else final.copy_(state), [q, k, v, g, beta], starts)
        return out, final

    q, k, v, g, beta = inputs = [tensor.contiguous() for tensor in (q, k, v, g, beta)]
    state = contiguous(state)
    if decoding or cu_seqlens is not None:
        step_through(out, final, state, inputs, starts, tokens if decoding else 1)
    if not decoding:
        scan_chunks(out, final, state, prepare_chunks(q, k, v, g, beta, starts, 2), v, starts, 2)
    return out, final
