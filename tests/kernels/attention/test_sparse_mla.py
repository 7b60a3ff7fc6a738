"""`sparse_mla` against known answers and an fp64 oracle."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ep_moe.kernels import QuantizedWeight, quantized_linear, sparse_mla
from tests.attention.oracles import FP8, assert_attention, attention
from tests.attention.sparse_oracles import sparse, sparse_case
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")


def test_a_zero_query_averages_the_selected_rows(any_device):
    cache = torch.tensor([[1.0], [3], [5]], device=any_device).expand(3, 32)
    slots = torch.tensor([[0, 1]], device=any_device)
    out, _ = sparse_mla(torch.zeros(1, 1, 32, device=any_device), None, cache, None, slots, 1.0)
    block = torch.cat([torch.ones(1).half().view(torch.uint8), torch.ones(32, dtype=torch.uint8)])  # d and the codes
    w_uv = QuantizedWeight.from_gguf(block[None].to(any_device), "Q8_0")
    assert quantized_linear(out, w_uv).item() == pytest.approx(64, abs=1e-4)


def test_a_causal_selection_from_an_fp16_compact_cache(device):
    cache = (0.004 * (torch.arange(384 * 512, device=device) % 101 - 50)).view(384, 512).half()
    q = (0.003 * (torch.arange(256 * 8 * 512, device=device) % 127 - 63)).view(256, 8, 512)
    slots = (torch.arange(384, device=device) + 1).expand(256, -1).tril(128) - 1
    out, _ = sparse_mla(q, None, cache, None, slots, 512**-0.5)
    assert out.flatten()[[0, -1]].tolist() == pytest.approx([-0.0023765, -0.0017533], abs=1e-6)
    expected, _ = attention(q, cache[:, None], cache[:, None], 512**-0.5)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("rank", "dtype"), [(16, torch.float32), pytest.param(512, torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_leading_padding_and_an_empty_row(any_device, rank, dtype):
    torch.manual_seed(0)
    q, cache = (torch.randn(shape, device=any_device).to(dtype) for shape in ((2, 3, rank), (4, rank)))
    slots = torch.tensor([[-1] * 128 + [0, 3], [-1] * 130], device=any_device)
    out, lse = sparse_mla(q, None, cache, None, slots, rank**-0.5)
    keys = cache[[0, 3]].double()
    assert_near(out[0], (q[0].double() @ keys.T * rank**-0.5).softmax(1) @ keys)
    assert (out[1] == 0).all()
    assert (lse[1] == -torch.inf).all()


@pytest.mark.parametrize(("tokens", "rope_dim", "block_size"), [(3, 6, 5), (1, 0, None)], ids=["paged", "compact"])
def test_random_selections(any_device, dtype, tokens, rope_dim, block_size):
    case = sparse_case(tokens, 50, 3, 24, rope_dim, block_size, any_device, dtype)
    assert_attention(sparse_mla(**case), sparse(**case))


def test_strided_blocks_long_rows_and_slots_outside_the_cache(any_device):
    case = sparse_case(2, 20, 3, 24, 6, 4, any_device, torch.float32)
    case["latent_cache"] = torch.stack([case["latent_cache"]] * 2, 1)[:, 1]
    slots = torch.tensor([-7, 88, 2**32 + 1], device=any_device).repeat(2, 400)
    slots[:, ::60] = case["slots"]
    assert_attention(sparse_mla(**case | {"slots": slots}), sparse(**case))


@pytest.mark.parametrize("block_size", [4, None])
def test_fp8_latents(device, block_size):
    case = sparse_case(3, 20, 3, 32, 8, block_size, device, torch.float32)
    latents = case["latent_cache"].to(FP8)
    scales = torch.rand(latents.shape[: 2 if block_size else 1], device=device) + 0.5
    expected = sparse(**case | {"latent_cache": latents.double() * scales.view(*latents.shape[:-1], 1)})
    assert_attention(sparse_mla(**case | {"latent_cache": latents}, latent_scales=scales), expected)


@pytest.mark.parametrize(("tokens", "selected"), [(0, 5), (2, 0)])
def test_no_queries_or_no_slots(any_device, tokens, selected):
    out, lse = sparse_mla(**sparse_case(tokens, selected, 3, 16, 4, 4, any_device, torch.float32))
    assert out.shape == (tokens, 3, 16)
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("slots", lambda slots: slots[:1]),
        ("slots", lambda slots: slots.float()),
        ("q_latent", lambda q: q[None]),
        ("rope_cache", lambda cache: None),
        ("latent_cache", lambda cache: cache[..., :8]),
        ("scale", lambda scale: 0.0),
    ],
)
def test_bad_arguments_are_named(name, spoil):
    case = sparse_case(2, 5, 3, 16, 4, 4, "cpu", torch.float32)
    with pytest.raises((ValueError, TypeError), match=name):
        sparse_mla(**case | {name: spoil(case[name])})


@pytest.mark.parametrize("mode", ["count", pytest.param("build", marks=pytest.mark.slow)])
def test_the_sparse_kernels_build_for_an_h100_once_whatever_the_lengths(mode):
    # In a process of its own, where the kernels are not interpreted.
    command = [sys.executable, "-m", "tests.kernels.attention.build_sparse", mode]
    report = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[3]))
    assert report["variants"].pop("_reduce_kernel") <= 3
    assert report["variants"].pop("_score_kernel") == 2  # for decodes and for prefills
    assert report["variants"] == {
        f"_{name}_kernel": 1 for name in ("pool", "tail", "select", "expand", "pack", "hopper_decode")
    }
    assert report["new_in_second_sweep"] == 0
    assert len(report["shared_bytes"]) >= (9 if mode == "build" else 0)
    assert all(size <= 227 * 1024 for size in report["shared_bytes"])
