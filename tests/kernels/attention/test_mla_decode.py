"""`mla_decode` against dense attention over each request's keys."""

import json

import pytest
import torch

from ep_moe.kernels import mla_decode
from tests.attention.oracles import FP8, assert_attention, attention, decode, decode_case
from tests.oracles import assert_near
from tests.processes import output_of

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize(
    ("lengths", "heads", "rank", "rope_dim", "block_size", "tokens"),
    [
        ([1, 150, 0, 64, 33], 3, 40, 6, 7, ()),
        ([70, 2, 0, 3], 7, 32, 0, 16, (3,)),  # the first query of the second request has no key
        ([130], 2, 512, 64, 64, (1,)),
    ],
)
def test_it_equals_dense_attention(any_device, dtype, lengths, heads, rank, rope_dim, block_size, tokens):
    case = decode_case(lengths, heads, rank, rope_dim, block_size, any_device, dtype, tokens)
    assert_attention(mla_decode(**case), decode(**case))


@pytest.mark.parametrize(
    ("workers", "lengths"), [(8, [650]), (1, [0, 70, 1]), (3, [0, 0, 97, 1, 300, 0]), (5, [33] * 5)]
)
def test_any_number_of_workers_splits_the_keys(triton_device, half, change_gpu, workers, lengths):
    change_gpu(multiprocessors=workers)
    case = decode_case(lengths, 2, 16, 0, 16, triton_device, half, (2,))
    assert_attention(mla_decode(**case), decode(**case))


def test_any_strides_and_int64_indices(any_device):
    case = decode_case([40, 9], 3, 24, 8, 5, any_device, torch.float32, (2,))
    expected = decode(**case)
    for name, tensor in case.items():
        if name != "scale":
            wide = tensor if tensor.is_floating_point() else tensor.long()
            case[name] = torch.stack([wide, wide], -1)[..., 1]
    assert_attention(mla_decode(**case), expected)


def test_fp8_latents_are_scaled_token_by_token(any_device, dtype):
    case = decode_case([70, 5], 3, 32, 8, 16, any_device, dtype)
    latents = (100 * case["latent_cache"].float()).clamp(-448, 448).to(FP8)
    # Powers of two, so that scaling rounds nothing.
    scales = 2.0 ** torch.randint(-9, -5, latents.shape[:2], device=any_device)
    expected = decode(**case | {"latent_cache": latents.double() * scales[..., None, None]})
    assert_attention(mla_decode(**case | {"latent_cache": latents}, latent_scales=scales), expected)


def test_two_causal_zero_queries_average_a_compact_cache(any_device, dtype):
    cache = torch.tensor([1, 3, torch.nan, torch.nan], device=any_device, dtype=dtype)[:, None].repeat(1, 512)
    q, dummy = cache.new_zeros(1, 2, 4, 512), torch.empty(1, device="meta")
    out, _ = mla_decode(q, q[..., :0], cache, dummy, None, torch.tensor([2], device=any_device), 512**-0.5)
    torch.testing.assert_close(out, torch.stack([q[:, 0] + 1, q[:, 0] + 2], 1), rtol=0, atol=1e-4)


@pytest.mark.parametrize("query_dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_chunk_of_256_queries_over_a_compact_cache(device, query_dtype):
    cache = (0.004 * (torch.arange(384 * 512, device=device) % 101 - 50)).view(384, 512)
    cache = cache.bfloat16() if query_dtype == torch.bfloat16 else cache.half()
    q = (0.003 * (torch.arange(256 * 8 * 512, device=device) % 127 - 63)).to(query_dtype).view(1, 256, 8, 512)
    out = mla_decode(q, None, cache, None, None, torch.tensor([128 + 256], device=device), 512**-0.5)[0]
    assert out.flatten()[[0, -1]].tolist() == pytest.approx([-0.0023765, -0.0017533], abs=5e-4)
    error = out[0] - attention(q[0], cache[:, None], cache[:, None], 512**-0.5)[0]
    assert error.abs().max() < 5e-4
    assert error.square().mean().sqrt() < 1e-4


def test_an_empty_batch(any_device):
    out, lse = mla_decode(**decode_case([], 3, 16, 8, 4, any_device, torch.float32))
    assert (out.shape, lse.shape) == ((0, 3, 16), (0, 3))


@pytest.mark.parametrize("widths", [(16, 8), pytest.param((512, 64), marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("seq_lens", 1, 193), ("seq_lens", 1, -1), ("block_table", (1, 2), -1), ("block_table", (1, 0), 10)],
)
def test_a_request_out_of_range_is_nan_and_harms_no_other(triton_device, half, monkeypatch, widths, name, index, value):
    case = decode_case([70, 192, 9], 2, *widths, 64, triton_device, half)
    expected, _ = decode(**case)
    case[name][index] = value
    out, lse = mla_decode(**case)
    assert out[1].isnan().all()
    assert lse[1].isnan().all()
    assert_near(out[::2], expected[::2])
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=rf"{name}\[1\]"):
        mla_decode(**{key: each.cpu() if torch.is_tensor(each) else each for key, each in case.items()})


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("q_latent", lambda t: t[0], "q_latent has shape"),
        ("q_latent", lambda t: t.new_zeros(2, 3, 1025), "width of q_latent is 1025"),
        ("q_rope", lambda t: t[:, :2], "q_rope has shape"),
        ("q_rope", lambda t: t.float(), "q_rope has dtype"),
        ("latent_cache", lambda t: t[:, :, 0], "latent_cache has shape"),
        ("latent_cache", lambda t: t[:0], "at least one token"),
        ("latent_cache", lambda t: t.half(), "latent_cache has dtype"),
        ("latent_cache", lambda t: t.to(FP8), "latent_scales go with"),
        ("rope_cache", lambda t: None, "rope_cache is a NoneType"),
        ("rope_cache", lambda t: t[1:], "rope_cache has shape"),
        ("block_table", lambda t: t[:1], "block_table has shape"),
        ("block_table", lambda t: t.float(), "block_table has dtype"),
        ("seq_lens", lambda t: t.tolist(), "seq_lens is a list"),
        ("seq_lens", lambda t: t.to("meta"), "seq_lens has device"),
        ("scale", lambda scale: 0.0, "scale is 0.0"),
    ],
)
def test_a_bad_argument_is_named(device, name, spoil, message):
    case = decode_case([5, 9], 3, 16, 8, 4, device, torch.bfloat16)
    with pytest.raises((TypeError, ValueError), match=message):
        mla_decode(**case | {name: spoil(case[name])})


def test_backward_raises(device):
    case = decode_case([5], 3, 16, 8, 4, device, torch.float32)
    case["q_latent"].requires_grad_()
    with pytest.raises(RuntimeError, match="mla_decode"):
        mla_decode(**case)[0].sum().backward()


def test_the_mla_kernels_build_for_an_h100_in_few_variants_whatever_the_lengths():
    report = json.loads(output_of("tests.kernels.attention.build_mla"))
    assert report["variants"].pop("_reduce_kernel") <= 3
    assert report["variants"] == {
        "_hopper_decode_kernel": 1,
        "_hopper_prefill_kernel": 1,
        "_store_kernel": 2,
        "_merge_kernel": 1,
    }
    assert report["new_in_second_sweep"] == 0
    assert report["most_shared_bytes"] <= 227 * 1024
