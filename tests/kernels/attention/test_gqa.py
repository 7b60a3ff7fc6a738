"""The paged grouped-query kernels against dense fp64 attention."""

import pytest
import torch

from ep_moe.kernels.attention.gqa.one_token import store_and_attend
from ep_moe.kernels.attention.gqa.paged import Context, gqa_decode, gqa_prefill
from ep_moe.kernels.attention.gqa.store import Preparation, store_keys
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")
gpu = pytest.mark.gpu


def attention_case(query_lens, seq_lens, heads, kv_heads, width, block_size, window, device, dtype, sinks=False):
    """Queries, a shuffled cache with NaN in its unused slots and before the window, and the dense result."""
    torch.manual_seed(0)
    sinks = torch.linspace(-2, 9, heads, device=device).to(dtype) if sinks else None
    most = -(-max(seq_lens) // block_size)
    table = torch.randperm(len(seq_lens) * most, device=device).view(-1, most)
    cache = torch.full((table.numel(), 2, kv_heads, block_size, width), torch.nan, device=device, dtype=dtype)
    queries, expected = (2 * torch.randn(sum(query_lens), heads, width, device=device)).to(dtype), []
    if width > 128:  # in eighths, q·k is exact. Otherwise the rounding of so long an fp32 sum fills the tolerance.
        queries = (8 * queries).round() / 8
    for blocks, q, length in zip(table, queries.split(query_lens), seq_lens, strict=True):
        pairs, key = (
            torch.randn(length, 2, kv_heads, width, device=device).to(dtype),
            torch.arange(length, device=device),
        )
        if width > 128:
            pairs[:, 0] = (8 * pairs[:, 0]).round() / 8
        cache[blocks[key // block_size], :, :, key % block_size] = pairs
        passed = key[: max(length - len(q) + 1 - (window or length), 0)]
        cache[blocks[passed // block_size], :, :, passed % block_size] = torch.nan
        k, v = pairs.double().repeat_interleave(heads // kv_heads, 2).permute(1, 2, 0, 3)
        seen = torch.ones(len(q), length, device=device).tril(length - len(q))
        seen = seen if window is None else seen.triu(length - len(q) - window + 1)
        scores = q.double().transpose(0, 1) @ k.mT * width**-0.5
        weights = scores.exp() * seen
        total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None])
        expected.append(((weights / total) @ v).transpose(0, 1))
    lengths = torch.tensor(seq_lens, device=device, dtype=torch.int32)
    return queries, Context(cache, table.int(), lengths, width**-0.5, window, sinks), torch.cat(expected)


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "width", "block_size", "window"),
    [
        ([1, 200, 0, 64], 3, 1, 24, 7, None),
        ([150, 65], 2, 2, 16, 64, 70),
        pytest.param([1024, 1, 0, 33000, 777], 32, 4, 128, 64, None, marks=gpu),
        pytest.param([300] * 200, 16, 8, 64, 16, None, marks=gpu),
        pytest.param([5000], 64, 1, 256, 64, 1000, marks=gpu),
    ],
)
def test_decode(any_device, dtype, lengths, heads, kv_heads, width, block_size, window):
    sizes = heads, kv_heads, width, block_size, window
    queries, context, expected = attention_case([1] * len(lengths), lengths, *sizes, any_device, dtype)
    out = torch.empty_like(queries)
    gqa_decode(out, queries, context)
    assert_near(out, expected)


def test_decode_reduces_more_splits_than_it_loads_at_once(triton_device, half, change_gpu):
    change_gpu(multiprocessors=20)
    queries, context, expected = attention_case([1], [34 * 64], 1, 1, 16, 64, None, triton_device, half)
    out = torch.empty_like(queries)
    gqa_decode(out, queries, context)
    assert_near(out, expected)


@pytest.mark.parametrize(
    ("query_lens", "seq_lens", "heads", "kv_heads", "width", "block_size", "window"),
    [
        ([25, 2, 3], [25, 70, 3], 3, 1, 24, 7, None),
        ([40], [140], 2, 2, 16, 64, 30),
        pytest.param([1000, 2, 513], [1000, 3000, 600], 32, 4, 128, 64, None, marks=gpu),
        pytest.param([700], [900], 6, 2, 256, 16, 200, marks=gpu),
    ],
)
def test_prefill(any_device, dtype, query_lens, seq_lens, heads, kv_heads, width, block_size, window):
    sizes = heads, kv_heads, width, block_size, window
    queries, context, expected = attention_case(query_lens, seq_lens, *sizes, any_device, dtype)
    out, starts = torch.empty_like(queries), torch.tensor([0, *query_lens], device=any_device).cumsum(0).int()
    gqa_prefill(out, queries, starts, context)
    assert_near(out, expected)


@pytest.mark.parametrize(
    ("query_lens", "seq_lens", "heads", "kv_heads", "width", "block_size", "window", "sinks"),
    [
        ([9, 2], [90, 2], 6, 2, 16, 7, 20, True),
        ([3], [20], 2, 1, 512, 16, None, False),
        pytest.param([1000, 2, 513], [1000, 3000, 600], 64, 8, 64, 64, 128, True, marks=gpu, id="gpt-oss-window"),
        pytest.param([300, 2], [300, 5000], 64, 8, 64, 64, None, True, marks=gpu, id="gpt-oss-full"),
        pytest.param([1500, 2], [1500, 3000], 16, 8, 256, 64, 1024, False, marks=gpu, id="gemma-window"),
        pytest.param([500, 2], [700, 3000], 16, 2, 512, 64, None, False, marks=gpu, id="gemma-full"),
    ],
)
def test_sinks_and_wide_heads(
    any_device, dtype, query_lens, seq_lens, heads, kv_heads, width, block_size, window, sinks
):
    if any_device.type == "cpu" and sum(query_lens) > 100:
        pytest.skip("the small cases cover the reference")
    sizes = heads, kv_heads, width, block_size, window
    queries, context, expected = attention_case(query_lens, seq_lens, *sizes, any_device, dtype, sinks)
    out, starts = torch.empty_like(queries), torch.tensor([0, *query_lens], device=any_device).cumsum(0).int()
    gqa_prefill(out, queries, starts, context)
    assert_near(out, expected)
    last, out = starts[1:].long() - 1, torch.empty_like(queries[: len(seq_lens)])
    gqa_decode(out, queries[last], context)
    assert_near(out, expected[last])


@pytest.mark.parametrize(
    ("length", "heads", "kv_heads", "width", "block_size", "window", "like"),
    [
        (1, 2, 2, 16, 64, None, "qwen3"),
        (330, 6, 2, 24, 7, None, "qwen3_next"),  # a zero-centred norm, a gate after each query, and partial RoPE
        (193, 3, 1, 16, 64, 70, "gpt_oss"),  # sinks, and no norm
        (66, 1, 1, 16, 64, 1, "qwen3"),
        pytest.param(1025, 32, 4, 128, 64, None, "qwen3", marks=gpu),
        pytest.param(33000, 32, 4, 128, 64, None, "qwen3", marks=gpu),
        pytest.param(5000, 16, 2, 256, 16, None, "qwen3_next", marks=gpu),
        pytest.param(300, 64, 8, 64, 64, 128, "gpt_oss", marks=gpu),
    ],
)
def test_one_token(triton_device, half, length, heads, kv_heads, width, block_size, window, like):
    sizes, is_next = (heads, kv_heads, width, block_size, window), like == "qwen3_next"
    _, context, _ = attention_case([1], [length], *sizes, triton_device, half, sinks=like == "gpt_oss")
    cache, key = context.cache, torch.arange(max(length - (window or length), 0), length, device=triton_device)
    blocks, rows = context.table[0, key // block_size], key % block_size
    cache[blocks[-1], :, :, rows[-1]] = torch.nan
    q, k, v = torch.randn(heads + 2 * kv_heads, width, device=triton_device).to(half).split([heads, kv_heads, kv_heads])
    gains = (torch.rand(2, width, device=triton_device) + (-0.5 if is_next else 0.5)).to(half)
    gains = [None, None] if like == "gpt_oss" else gains
    turns = torch.rand(width // (8 if is_next else 2), device=triton_device).double()
    how, position = Preparation(*gains, 0.1, None, turns, 1.2, is_next, is_next), context.seq_lens + 99_999

    def prepared(x, gain):
        x = x.double() if gain is None else torch.rms_norm(x.double(), [width], gain.double() + is_next, 0.1)
        turned = 1.2 * torch.complex(*x[:, : 2 * len(turns)].chunk(2, 1)) * (2j * torch.pi * (position * turns)).exp()
        return torch.cat([turned.real, turned.imag, x[:, 2 * len(turns) :]], 1)

    qkv = torch.cat([(torch.cat([q, q * torch.nan], 1) if is_next else q).flatten(), k.flatten(), v.flatten()])[None]
    slot, before = (blocks * block_size + rows)[-1:].int(), cache.clone()
    padding = context._replace(seq_lens=0 * context.seq_lens)
    assert not store_and_attend(qkv, slot * 0 - 1, position, how, padding).any()
    torch.testing.assert_close(cache, before, atol=0, rtol=0, equal_nan=True)

    out = store_and_attend(qkv, slot, position, how, context)
    stored = cache[blocks[-1], :, :, rows[-1]]
    assert_near(stored, torch.stack([prepared(k, gains[1]), v.double()]))
    before[blocks[-1], :, :, rows[-1]] = stored
    torch.testing.assert_close(cache, before, atol=0, rtol=0, equal_nan=True)
    keys, values = cache[blocks, :, :, rows].double().repeat_interleave(heads // kv_heads, 2).unbind(1)
    weights = (torch.einsum("nd,snd->sn", prepared(q, gains[0]), keys) * context.scale).exp()
    total = weights.sum(0) + (0 if context.sinks is None else context.sinks.double().exp())
    assert_near(out[0], torch.einsum("sn,snd->nd", weights / total, values))


@gpu
def test_offsets_past_2_to_the_31(device):
    queries, context, expected = attention_case([1], [100], 8, 2, 128, 64, None, device, torch.bfloat16)
    cache = context.cache.new_empty(2**16 + 2, *context.cache.shape[1:])
    cache[-2:] = context.cache
    out = torch.empty_like(queries)
    gqa_decode(out, queries, context._replace(cache=cache, table=context.table + 2**16))
    assert_near(out, expected)


@pytest.mark.parametrize(
    ("norm", "clip", "width", "rotated", "like_qwen3_next"),
    [
        (None, None, 12, 12, False),
        ("head", None, 12, 12, False),
        ("joint", 0.8, 12, 12, False),
        ("joint", None, 12, 2, False),
        ("head", None, 256, 64, True),  # zero-centred norms, and a gate after each query
    ],
)
def test_store(any_device, dtype, norm, clip, width, rotated, like_qwen3_next):
    torch.manual_seed(0)
    heads, kv_heads = 6, 3
    qkv = torch.randn(3, (heads + 2 * kv_heads) * width).to(dtype)
    gains = [norm and torch.randn(width * (count if norm == "joint" else 1)).to(dtype) for count in (heads, kv_heads)]
    turns, positions, slots = torch.rand(rotated // 2).double(), torch.tensor([0, 100_000, 5]), torch.tensor([7, 1, -1])

    expected = []
    for part, gain in zip(qkv.double().split([heads * width, *[kv_heads * width] * 2], 1), [*gains, None], strict=True):
        if gain is not None:
            part = torch.rms_norm(part.view(3, -1, len(gain)), gain.shape, gain.double() + like_qwen3_next, 0.1)
        expected.append(part.reshape(3, -1, width).clamp(-(clip or 1e9), clip or 1e9))
    for index in (0, 1):
        turned = torch.complex(*expected[index][..., :rotated].chunk(2, 2))
        turned = 1.5 * turned * (2j * torch.pi * (positions[:, None, None] * turns)).exp()
        expected[index] = torch.cat([turned.real, turned.imag, expected[index][..., rotated:]], 2)
    expected_cache = torch.zeros(2, 2, kv_heads, 5, width).double()
    expected_cache[1, :, :, 2], expected_cache[0, :, :, 1] = torch.stack(expected[1:], 1)[:2]

    cache = torch.zeros_like(expected_cache, device=any_device, dtype=dtype)
    q_norm, k_norm = (None if gain is None else gain.to(any_device) for gain in gains)
    how = Preparation(q_norm, k_norm, 0.1, clip, turns.to(any_device), 1.5, like_qwen3_next, like_qwen3_next)
    if like_qwen3_next:
        q = qkv[:, : heads * width].view(3, heads, width)
        qkv = torch.cat([torch.cat([q, q * torch.nan], 2).flatten(1), qkv[:, heads * width :]], 1)
    queries = store_keys(cache, qkv.to(any_device), slots.int().to(any_device), positions.int().to(any_device), how)
    assert_near(queries, expected[0])
    assert_near(cache, expected_cache)


@pytest.mark.parametrize("width", [8, pytest.param(512, marks=gpu)])
@pytest.mark.parametrize("parts", [1, 2, 3])
def test_store_normalises_values_and_takes_fewer_projections(any_device, dtype, width, parts):
    torch.manual_seed(0)
    qkv = torch.randn(2, 14 + 2 * parts, width, device=any_device).to(dtype)  # 16 heads, and 2 for k and for v
    cache, gain = qkv.new_zeros(1, 2, 2, 2, width), qkv.new_full([width], 2.0)
    turns, slots = torch.zeros(width // 2, device=any_device).double(), torch.arange(2, device=any_device).int()
    how = Preparation(gain, gain if parts > 1 else None, 0.1, None, turns, 1.0, v_norm=True, parts=parts)
    normed = torch.rms_norm(qkv.double(), [width], eps=0.1)
    assert_near(store_keys(cache, qkv.flatten(1), slots, slots, how), 2 * normed[:, :16])
    expected = torch.stack([2 * normed[:, 16:18], normed[:, -2:]]).transpose(1, 2) if parts > 1 else cache[0] * 0
    assert_near(cache[0], expected)
    assert cache.any() == (parts > 1)
