"""Sparse attention and the indexer in plain fp64, and inputs for them. Nothing here comes from the library."""

import torch

from tests.attention.oracles import attention


def sparse_case(tokens, selected, heads, rank, rope_dim, block_size, device, dtype, seed=0):
    """Arguments of `sparse_mla`; with `block_size` None the cache is compact.

    Rows go from full to empty, with their gaps anywhere. Slots that no row can name hold NaN, slot 0 among them.
    """
    generator = torch.Generator(device).manual_seed(seed)
    options, capacity = (
        {"generator": generator, "device": device},
        (block_size or 1) * (4 * selected // (block_size or 1) + 2),
    )
    slots = 2 * torch.rand(tokens, capacity // 2, **options).argsort(1)[:, :selected].int() + 1
    kept = torch.rand(slots.shape, **options) < torch.linspace(1, 0, tokens, device=device)[:, None]
    cache = torch.randn(capacity, rank + rope_dim, **options, dtype=dtype)
    cache[::2] = torch.nan
    cache = cache if block_size is None else cache.view(-1, block_size, 1, rank + rope_dim)
    q = torch.randn(tokens, heads, rank + rope_dim, **options, dtype=dtype)
    return {
        "q_latent": q[..., :rank],
        "q_rope": q[..., rank:] if rope_dim else None,
        "latent_cache": cache[..., :rank],
        "rope_cache": cache[..., rank:] if rope_dim else None,
        "slots": slots.where(kept, -1),
        "scale": 2 * (rank + rope_dim) ** -0.5,
    }


def sparse(q_latent, q_rope, latent_cache, rope_cache, slots, scale):
    q = q_latent if q_rope is None else torch.cat([q_latent, q_rope], -1)
    keys = (latent_cache if q_rope is None else torch.cat([latent_cache, rope_cache], -1)).flatten(0, -2)[:, None]
    results = []
    for query, row in zip(q, slots, strict=True):
        chosen = keys[row[(row >= 0) & (row < len(keys))]]
        results.append(attention(query[None], chosen, chosen[..., : q_latent.shape[2]], scale, causal=False))
    return tuple(torch.cat(each) for each in zip(*results, strict=True))


def layer_norm(x, weight, bias):
    centred = x.double() - x.double().mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight + bias


def pooled(k, gates, ape, norm_weight, norm_bias):
    """The complete pools of one sequence."""
    shape = len(k) // len(ape), *ape.shape
    k, gates = (part[: shape[0] * shape[1]].double().view(shape) for part in (k, gates))
    weights = (gates + ape).exp()
    return (weights * layer_norm(k, norm_weight, norm_bias)).sum(1) / weights.sum(1)


def scores_case(lengths, requests, heads, width, pool, block_keys, device, dtype, seed=0):
    """Arguments of `index_scores`, in shuffled blocks. Unused keys hold NaN, and unused table entries a wild id."""
    options = {"generator": torch.Generator(device).manual_seed(seed), "device": device}
    owners = range(len(lengths)) if requests is None else requests
    counts = [
        max(n // pool for n, b in zip(lengths, owners, strict=True) if b == row) for row in range(max(owners) + 1)
    ]
    shape = len(counts), max(counts) // block_keys + 2
    table = (torch.randperm(shape[0] * shape[1], **options) + 1).view(shape).int()
    place = torch.arange(shape[1] * block_keys, device=device).view(-1, block_keys)
    used = place < torch.tensor(counts, device=device)[:, None, None]
    keys = torch.full((table.numel() + 1, block_keys, width), torch.nan, device=device, dtype=dtype)
    keys[table] = torch.randn(*used.shape, width, **options, dtype=dtype).where(used[..., None], torch.nan)
    return {
        "q": torch.randn(len(lengths), heads, width, **options, dtype=dtype),
        "weights": torch.randn(len(lengths), heads, **options, dtype=dtype),
        "keys": keys,
        "block_table": table.where(used[..., 0], 2**30),
        "lengths": torch.tensor(lengths, device=device, dtype=torch.int32),
        "scale": 0.3,
        "pool_size": pool,
        "requests": None if requests is None else torch.tensor(requests, device=device, dtype=torch.int32),
    }


def scores(q, weights, keys, block_table, lengths, scale, pool_size, requests):
    out = q.new_full((len(q), block_table.shape[1] * keys.shape[1]), -torch.inf, dtype=torch.float64)
    for t, length in enumerate(lengths.tolist()):
        count = length // pool_size
        blocks = block_table[t if requests is None else requests[t], : -(-count // keys.shape[1])]
        seen = keys[blocks].flatten(0, 1)[:count].double()
        out[t, :count] = weights[t].double() @ (scale * q[t].double() @ seen.T).clamp(min=0)
    return out


def best(scores, counts, k):
    """Lists of the k best of each row's first `counts[t]`, ascending and padded. NaN ranks first."""
    rows = []
    for row, count in zip(scores.tolist(), counts, strict=True):
        ranked = sorted(range(count), key=lambda j, row=row: (1, -row[j]) if row[j] == row[j] else (0, 0))
        rows.append(sorted(ranked[:k]) + [-1] * (k - count))
    return rows
