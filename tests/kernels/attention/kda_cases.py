"""Random operands of `kda`, and its recurrence in fp64. They import nothing from the library."""

from itertools import accumulate, pairwise

import pytest
import torch
import torch.nn.functional as F

from tests.oracles import assert_near


def on_reference_and_kernel(*cases):
    """Values of `any_device` and further parameters. Without a GPU, the kernels' runs are left to the slow tests."""
    marks = pytest.mark.slow_on_cpu
    return [
        row for case in cases for row in (pytest.param("reference", *case), pytest.param("kernel", *case, marks=marks))
    ]


def recurrence(q, k, v, g, beta, state):
    """One sequence, with each token's transition written out as a matrix: S ← (I - β·k·kᵀ)·diag(exp g)·S + β·k·vᵀ."""
    q, k, v, g, beta, state = (tensor.double() for tensor in (q, k, v, g, beta, state))
    identity, out = torch.eye(q.shape[-1], dtype=torch.float64, device=q.device), torch.zeros_like(v)
    for t in range(len(q)):
        written = (beta[t, ..., None] * k[t])[..., None]
        transition = (identity - written * k[t, ..., None, :]) * g[t, ..., None, :].exp()
        state = transition @ state + written * v[t, ..., None, :]
        out[t] = (q[t, ..., None] * state).sum(-2)
    return out, state


def kda_case(lengths, device, dtype=torch.float32, heads=2, key_dim=16, value_dim=16, seed=0):
    generator, tokens = torch.Generator().manual_seed(seed), sum(lengths)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(device)

    q, k = F.normalize(noise(2, tokens, heads, key_dim), dim=3).to(dtype)
    return {
        "q": q,
        "k": k,
        "v": noise(tokens, heads, value_dim).to(dtype),
        # Some channels remember many chunks, and others one token.
        "g": -5 * (noise(tokens, heads, key_dim) + 3 * noise(heads, key_dim) - 4).sigmoid(),
        "beta": noise(tokens, heads).sigmoid().to(dtype),
        "state": noise(len(lengths), heads, key_dim, value_dim).to(torch.promote_types(dtype, torch.float32)),
        "cu_seqlens": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device),
    }


def tokens_of(case, start, end):
    return {name: case[name][start:end] for name in ("q", "k", "v", "g", "beta")}


def assert_follows_recurrence(case, out, final):
    assert (out.dtype, final.dtype) == (case["v"].dtype, case["state"].dtype)
    for sequence, (start, end) in enumerate(pairwise(case["cu_seqlens"].tolist())):
        expected = recurrence(**tokens_of(case, start, end), state=case["state"][sequence])
        assert_near(out[start:end], expected[0], name=f"out {sequence}")
        assert_near(final[sequence], expected[1], out.dtype, f"state {sequence}")
