"""The prefill kernel, and `merge_attention`, which joins its chunks."""

from itertools import accumulate

import pytest
import torch

from ep_moe.kernels import merge_attention
from ep_moe.kernels.attention.mla.prefill import mla_prefill
from tests.attention.oracles import assert_attention, attention

pytestmark = pytest.mark.usefixtures("poisoned")
gpu = pytest.mark.gpu


def _starts(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


@pytest.mark.parametrize(
    ("query_lens", "key_lens", "heads", "widths"),
    [
        ([130, 1, 9], None, 2, (24, 6, 10)),
        ([3, 40, 5], [70, 0, 1], 5, (16, 0, 16)),
        pytest.param([1, 127, 128, 129, 900, 256, 3], None, 7, (128, 64, 128), marks=gpu),
        pytest.param([5, 300, 128, 70], [1000, 0, 256, 1], 4, (128, 64, 128), marks=gpu),
        pytest.param([200, 3], None, 2, (256, 256, 256), marks=gpu),
    ],
)
def test_prefill_equals_dense_attention(any_device, dtype, query_lens, key_lens, heads, widths):
    (nope, rope, value), causal, lengths = widths, key_lens is None, key_lens or query_lens
    torch.manual_seed(0)
    shapes = (sum(query_lens), heads, nope + rope), (sum(lengths), heads, nope + value), (sum(lengths), rope)
    q, kv, k_rope = (torch.randn(shape, device=any_device, dtype=dtype) for shape in shapes)
    kv[-lengths[-1] :] = k_rope[-lengths[-1] :] = torch.nan  # must stay in the last request
    key_starts, scale = None if causal else _starts(key_lens, any_device), (nope + rope) ** -0.5
    out, lse = mla_prefill(q, kv, k_rope, _starts(query_lens, any_device), key_starts, scale)

    keys = torch.cat([kv[..., :nope], k_rope[:, None].expand(-1, heads, -1)], 2)
    requests = zip(q.split(query_lens), keys.split(lengths), kv[..., nope:].split(lengths), strict=True)
    expected = [torch.cat(each) for each in zip(*(attention(*r, scale, causal) for r in requests), strict=True)]
    clean = slice(-query_lens[-1])
    assert_attention((out[clean], lse[clean]), [each[clean] for each in expected])
    assert out[clean.stop :].isnan().all()


@pytest.mark.parametrize("width", [5, 600])
def test_merged_parts_equal_the_whole(any_device, dtype, width):
    torch.manual_seed(0)
    q, keys, values = (torch.randn(*shape, device=any_device) for shape in ((7, 3, 8), (20, 3, 8), (20, 3, width)))
    parts = [attention(q, keys[part], values[part], 2.0, causal=False) for part in (slice(6), slice(6, None))]
    (out_a, lse_a), (out_b, lse_b) = ((out.to(dtype), lse.float()) for out, lse in parts)
    expected = attention(q, keys, values, 2.0, causal=False)
    assert_attention(merge_attention(out_a, lse_a, out_b, lse_b), expected)
    wide = merge_attention(out_a.float(), lse_a, out_b, lse_b)
    assert wide[0].dtype == torch.float32
    assert_attention(wide, expected, dtype)


@pytest.mark.parametrize("unused", [0.0, torch.nan])
def test_empty_parts_merge_to_an_empty_part_and_then_change_nothing(any_device, dtype, unused):
    v, lse = torch.randn(2, 3, 8, device=any_device, dtype=dtype), torch.full((2, 3), 0.3, device=any_device)
    empty = torch.full_like(v, unused), lse - torch.inf
    merged = merge_attention(*empty, *empty)
    assert not merged[0].any()
    assert merged[1].isneginf().all()
    for parts in ((*merged, v, lse), (v, lse, *empty)):
        assert all(map(torch.equal, merge_attention(*parts), (v, lse)))


def test_merge_keeps_nan(any_device):
    out, lse = torch.ones(1, 1, 4, device=any_device), torch.zeros(1, 1, device=any_device)
    assert all(each.isnan().all() for each in merge_attention(out, lse, out, lse * torch.nan))


def test_merge_names_a_bad_argument(device):
    out, lse = torch.ones(2, 3, 4, device=device).half(), torch.zeros(2, 3, device=device)
    for parts, message in [
        ((out, lse, out[:1], lse), "out_b has shape"),
        ((out, lse, out.float(), lse), "out_b has dtype"),
        ((out, lse.T, out, lse), "lse_a has shape"),
        ((out, lse, out, lse.half()), "lse_b has dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            merge_attention(*parts)
