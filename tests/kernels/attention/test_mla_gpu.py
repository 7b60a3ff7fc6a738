"""What only a GPU can show of the MLA kernels: the Hopper path, graphs, repeatability and large offsets."""

import random

import pytest
import torch

from ep_moe.kernels import mla_decode
from ep_moe.kernels.attention.mla.prefill import mla_prefill
from ep_moe.kernels.common.runtime import gpu_of
from tests.attention.oracles import FP8, assert_attention, attention, decode, decode_case
from tests.kernels.test_gpu import BF16, capture, no_host_sync

pytestmark = pytest.mark.gpu
RAGGED = [5000, 0, 1, 2, 63, 64, 65, 127, 128, 129, 0, 0, 700]


@pytest.fixture(params=["tma", "gathered", "portable"])
def block_size(request, monkeypatch):
    """Runs the test on each way of loading keys."""
    if request.param != "portable" and not gpu_of(torch.device("cuda")).runs_hopper_kernels:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(
        "ep_moe.kernels.attention.mla.decode._suits_hopper", lambda *operands: request.param != "portable"
    )
    return 64 if request.param == "tma" else 16


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("heads", "tokens", "rank", "rope_dim", "block_size"),
    [
        (16, (), 512, 64, 64),
        (128, (), 512, 64, 64),
        (24, (3,), 512, 64, 192),
        (64, (2,), 512, 0, 128),
        (3, (70,), 512, 64, 64),
        (128, (), 512, 64, 16),
        (16, (2,), 512, 64, 1),
        (16, (), 512, 64, 16),
        (40, (), 256, 32, 16),
        (5, (), 1024, 256, 32),
    ],
)
@pytest.mark.parametrize("lengths", [RAGGED, [20001], random.Random(0).choices(range(300), k=300)], ids=len)
def test_decode_at_full_widths(lengths, heads, tokens, rank, rope_dim, block_size):
    case = decode_case(lengths, heads, rank, rope_dim, block_size, **BF16, tokens=tokens)
    assert_attention(mla_decode(**case), decode(**case))


@pytest.mark.parametrize(
    ("heads", "rope_dim", "block_size"), [(16, 64, 64), (128, 64, 128), (64, 0, 64), (128, 64, 16)]
)
def test_fp8_decode_at_full_widths(heads, rope_dim, block_size):
    case = decode_case(RAGGED, heads, 512, rope_dim, block_size, **BF16)
    latents = (64 * case["latent_cache"]).to(FP8)
    scales = 2.0 ** torch.randint(-8, -4, latents.shape[:2], device="cuda") + 0 * case["latent_cache"][:, :, 0, 0]
    expected = decode(**case | {"latent_cache": (latents.float() * scales[..., None, None]).bfloat16()})
    assert_attention(mla_decode(**case | {"latent_cache": latents}, latent_scales=scales), expected)


def test_int64_indices(block_size):
    case = decode_case(RAGGED, 16, 512, 64, block_size, **BF16)
    case |= {name: case[name].long() for name in ("block_table", "seq_lens")}
    assert_attention(mla_decode(**case), decode(**case))


@pytest.mark.parametrize("fp8", [False, True])
def test_a_compact_cache_of_any_capacity(fp8):
    latents, q = torch.randn(1000, 512, **BF16).to(FP8), torch.randn(1, 5, 64, 512, **BF16)
    values = latents.bfloat16() / 2
    cache, scales = (latents, torch.full((1000,), 0.5, device="cuda")) if fp8 else (values, None)
    out, lse = mla_decode(q, None, cache, None, None, torch.tensor([999], device="cuda"), 0.1, latent_scales=scales)
    assert_attention((out[0], lse[0]), attention(q[0], values[:999, None], values[:999, None], 0.1))


def test_a_graph_follows_new_lengths_and_survives_larger_calls(block_size):
    def case_of(lengths, seed):
        return decode_case(lengths, 16, 512, 64, block_size, **BF16, tokens=(2,), longest=9000, seed=seed)

    static = case_of([2, 2, 2, 2], 0)
    graph, results = capture(lambda: mla_decode(**static))
    mla_decode(**decode_case([3000] * 40, 128, 512, 64, block_size, **BF16))
    sentinels = [torch.full((2**power,), 7.0, device="cuda") for power in range(4, 24)]
    for seed, lengths in enumerate([[9000, 0, 70, 4097], [0, 0, 0, 0], [64, 65, 2, 1]]):
        case = case_of(lengths, seed)
        for name in case.keys() - {"scale"}:
            static[name].copy_(case[name])
        graph.replay()
        assert_attention(results, decode(**case))
    assert all((sentinel == 7).all() for sentinel in sentinels)


def test_decode_repeats_bit_for_bit_and_never_waits(block_size):
    case = decode_case([3000, 9000, 70] * 20, 128, 512, 64, block_size, **BF16)
    with no_host_sync():
        first, *others = [mla_decode(**case) for _ in range(20)]
    assert all(torch.equal(out, first[0]) and torch.equal(lse, first[1]) for out, lse in others)


def test_decode_reads_past_offset_2_to_the_31(block_size):
    case = decode_case([200], 16, 512, 64, block_size, **BF16)
    expected, skipped = decode(**case), 2**31 // (512 * block_size)
    for name in ("latent_cache", "rope_cache"):
        case[name] = torch.cat([case[name].new_zeros(1).expand(skipped, *case[name].shape[1:]), case[name]])
    case["block_table"] += skipped
    assert_attention(mla_decode(**case), expected)


def test_more_requests_than_a_grid_axis_holds(block_size):
    case = decode_case([3, 32], 64, 512, 64, block_size, **BF16)
    expected, copies = decode(**case), 32770  # the output too passes 2³¹ elements
    for name in ("q_latent", "q_rope", "block_table", "seq_lens"):
        case[name] = case[name].repeat(copies, *[1] * (case[name].ndim - 1))
    out, lse = mla_decode(**case)
    assert_attention((out[-2:], lse[-2:]), expected)
    assert (out.view(copies, -1) == out[-2:].flatten()).all()


@pytest.mark.parametrize("value_dim", [128, 64], ids=["hopper", "portable"])
def test_prefill_repeats_bit_for_bit_past_offset_2_to_the_31(value_dim):
    tokens, length = 90000, 300
    q, kv, k_rope = (torch.randn(tokens, *shape, **BF16) for shape in ((128, 192), (128, 128 + value_dim), (64,)))
    starts = torch.arange(0, tokens + 1, length, dtype=torch.int32, device="cuda")
    out, lse = mla_prefill(q, kv, k_rope, starts, None, 0.1)
    assert all(torch.equal(mla_prefill(q, kv, k_rope, starts, None, 0.1)[0], out) for _ in range(5))
    q, kv, k_rope, out, lse = (tensor[-length:] for tensor in (q, kv, k_rope, out, lse))
    keys = torch.cat([kv[..., :128], k_rope[:, None].expand(-1, 128, -1)], 2)
    assert_attention((out, lse), attention(q, keys, kv[..., 128:], 0.1))
