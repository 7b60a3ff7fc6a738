"""MLA in plain fp64, and paged inputs for it. Nothing here comes from the library."""

import torch

from tests.oracles import assert_near

FP8 = torch.float8_e4m3fn


def attention(q, keys, values, scale, causal=True):
    """q [T, N, D] over keys [S, N or 1, D]. If causal, the queries are the last T of the S tokens."""
    q, keys, values = (tensor.double().transpose(0, 1) for tensor in (q, keys, values))
    tokens, length = q.shape[1], keys.shape[1]
    seen = torch.ones(tokens, length, dtype=torch.bool, device=q.device).tril(length - tokens if causal else length)
    scores = (q @ keys.mT * scale).masked_fill(~seen, -torch.inf)
    weights = scores.softmax(2).masked_fill(~seen, 0)
    return (weights @ values).transpose(0, 1), scores.logsumexp(2).T


def assert_attention(actual, expected, dtype=None):
    (out, lse), (expected_out, expected_lse) = actual, expected
    assert_near(out, expected_out, dtype, "out")
    assert lse.dtype == torch.float32
    # The scores are sums of exact products. Only FP8 latents are rounded before, when they are scaled.
    torch.testing.assert_close(lse.double(), expected_lse.to(lse.device), rtol=1e-5, atol=1e-4)


def turned(x, positions, theta=10000.0, interleaved=True):
    """RoPE as a product of complex numbers, for x [T, N, dr]."""
    x, width = x.double(), x.shape[-1]
    angles = positions[:, None, None] * theta ** (-torch.arange(0, width, 2, device=x.device).double() / width)
    parts = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    product = torch.complex(*parts) * torch.exp(1j * angles)
    return torch.view_as_real(product).flatten(-2) if interleaved else torch.cat([product.real, product.imag], -1)


def rms(x, weight, eps=1e-6):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def mla(x, parameters, heads, nope_dim, theta):
    """One sequence x [T, H] through a layer with these parameters. With theta None, nothing rotates."""
    p = parameters

    def linear(name, x):
        return x @ p[f"{name}.weight"].T + p.get(f"{name}.bias", 0)

    if "q_proj.weight" in p:
        q = linear("q_proj", x)
    else:
        q = linear("q_b_proj", rms(linear("q_a_proj", x), p["q_a_layernorm.weight"]))
    q, down, rank = q.unflatten(1, (heads, -1)), linear("kv_a_proj_with_mqa", x), len(p["kv_a_layernorm.weight"])
    up = linear("kv_b_proj", rms(down[:, :rank], p["kv_a_layernorm.weight"])).unflatten(1, (heads, -1))
    q_rope, k_rope = q[..., nope_dim:], down[:, None, rank:].expand(-1, heads, -1)
    if theta is not None:
        q_rope, k_rope = (turned(part, torch.arange(len(x), device=x.device), theta) for part in (q_rope, k_rope))
    q, keys = torch.cat([q[..., :nope_dim], q_rope], 2), torch.cat([up[..., :nope_dim], k_rope], 2)
    return linear("o_proj", attention(q, keys, up[..., nope_dim:], q.shape[2] ** -0.5)[0].flatten(1))


def decode_case(lengths, heads, rank, rope_dim, block_size, device, dtype, tokens=(), longest=None, seed=0):
    """Arguments of `mla_decode`, in shuffled blocks. Unused slots hold NaN, and unused table entries a wild id."""
    generator = torch.Generator(device).manual_seed(seed)
    batch, width = len(lengths), -(-(longest or max([1, *lengths])) // block_size)
    table = torch.randperm(batch * width + 1, generator=generator, device=device)[1:].view(batch, width).int()
    seq_lens = torch.tensor(lengths, dtype=torch.int32, device=device)
    used = torch.arange(width * block_size, device=device).view(width, block_size) < seq_lens[:, None, None]
    cache = torch.full((batch * width + 1, block_size, 1, rank + rope_dim), torch.nan, dtype=dtype, device=device)
    values = torch.randn(*used.shape, rank + rope_dim, generator=generator, device=device, dtype=dtype)
    cache[table, :, 0] = values.where(used[..., None], torch.nan)
    q = torch.randn(batch, *tokens, heads, rank + rope_dim, generator=generator, device=device, dtype=dtype)
    return {
        "q_latent": q[..., :rank],
        "q_rope": q[..., rank:] if rope_dim else None,
        "latent_cache": cache[..., :rank],
        "rope_cache": cache[..., rank:] if rope_dim else None,
        "block_table": table.where(used[..., 0], 2**30),
        "seq_lens": seq_lens,
        "scale": 2 * (rank + rope_dim) ** -0.5,
    }


def decode(q_latent, q_rope, latent_cache, rope_cache, block_table, seq_lens, scale):
    q = q_latent if q_rope is None else torch.cat([q_latent, q_rope], -1)
    results = []
    for queries, blocks, length in zip(q, block_table, seq_lens.tolist(), strict=True):
        blocks = blocks[: -(-length // latent_cache.shape[1])]
        latents = latent_cache[blocks].flatten(0, 1)[:length]
        keys = latents if q_rope is None else torch.cat([latents, rope_cache[blocks].flatten(0, 1)[:length]], 2)
        results.append(attention(queries.view(-1, *queries.shape[-2:]), keys, latents, scale))
    out, lse = (torch.stack(each) for each in zip(*results, strict=True))
    return out.reshape(q_latent.shape), lse.reshape(q_latent.shape[:-1])
