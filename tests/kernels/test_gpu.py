"""What only a GPU can show: graphs, host syncs, repeatability and offsets past 2³¹."""

from contextlib import contextmanager

import pytest
import torch

from ep_moe import kernels
from tests.kernels.cases import check_experts, experts_case
from tests.moe.layers import expected_of, random_tokens, results_of, small_moe
from tests.oracles import assert_all_near, assert_near, experts_loop, in_fp64, with_gradients

pytestmark = pytest.mark.gpu
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


@contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.parametrize("tokens", [4, 4096])
def test_the_layer_never_waits_for_the_gpu(tokens):
    layer, x = small_moe(**BF16), random_tokens(tokens, **BF16)
    mask = torch.ones(tokens, dtype=torch.bool, device="cuda")
    with no_host_sync():
        out = layer(x, mask)
        out.sum().backward()
    assert_near(out, expected_of(layer, x)["out"])


@pytest.mark.parametrize("tokens", [4, 4096])
@torch.no_grad()
def test_a_graph_follows_new_routing_and_survives_larger_calls(tokens):
    layer, x = small_moe(**BF16), random_tokens(tokens, **BF16)
    graph, out = capture(lambda: layer(x))
    layer(random_tokens(9000, **BF16))
    sentinels = [torch.full((2**power,), 7.0, device="cuda") for power in range(4, 22)]
    for seed in range(2, 5):
        before = layer.router(x).ids
        x.copy_(random_tokens(tokens, **BF16, seed=seed))
        assert not torch.equal(layer.router(x).ids, before)
        graph.replay()
        assert torch.equal(out, layer(x))
    assert all((sentinel == 7).all() for sentinel in sentinels)


def test_forward_and_backward_replay_in_graphs():
    layer, x = small_moe(**BF16), random_tokens(4096, **BF16, seed=2)
    expected = expected_of(layer, x)
    graphed = torch.cuda.make_graphed_callables(layer, (random_tokens(4096, **BF16),))
    assert_all_near(results_of(graphed, x), expected, torch.bfloat16)


@pytest.mark.parametrize("tokens", [5, 3000])
def test_permute_with_scratch_replays(tokens):
    scratch = kernels.MoEPermuteScratch(3000, 2, 8, 4, "cuda", 64, torch.bfloat16)
    expert_map = kernels.determine_expert_map(2, 1, 8)[1].cuda()
    x, out = torch.zeros(2, tokens, 64, **BF16)
    ids, weights = torch.zeros(tokens, 2, dtype=torch.int32, device="cuda"), torch.rand(tokens, 2, device="cuda")

    def round_trip():
        rows, _, offsets, inverse, _ = kernels.moe_permute(x, None, ids, 8, 4, expert_map, scratch=scratch)
        kernels.moe_unpermute(out, rows, weights, inverse, offsets)

    graph, _ = capture(round_trip)
    for _ in range(3):
        x.normal_()
        ids.random_(-1, 8)
        graph.replay()
        assert_near(out, x.double() * (weights * (ids >= 4)).sum(1, keepdim=True))


@pytest.mark.parametrize("shape", [(256, 128, 64, 16, 8), (4096, 1024, 512, 32, 8)], ids=str)
def test_twenty_runs_are_bit_identical(shape):
    case = experts_case(*shape, **BF16)
    first = check_experts(case)
    for _ in range(19):
        again = with_gradients(kernels.fused_experts(**case), case)
        assert all(torch.equal(again[name], first[name]) for name in first)


@pytest.mark.parametrize("tokens", [4, 40000])
def test_an_expert_past_two_to_the_31(tokens):
    small = experts_case(tokens, 4096, 1024, 1, 1, **BF16)
    large = small | {"ids": small["ids"] + 256}
    for name in ("gate_up_proj", "down_proj"):
        large[name] = torch.nn.functional.pad(small[name].detach(), (0, 0, 0, 0, 256, 0)).requires_grad_()
    assert large["gate_up_proj"][:256].numel() == 2**31
    actual, exact = with_gradients(kernels.fused_experts(**large), large), in_fp64(small)
    for name in ("gate_up_proj", "down_proj"):
        assert not any(expert.any() for expert in actual[name][:256])
        actual[name] = actual[name][256:]
    assert_all_near(actual, with_gradients(experts_loop(**exact), exact), torch.bfloat16)


def test_rows_past_two_to_the_31():
    x = torch.randn(65537, 4096, **BF16)
    ids, weights = torch.arange(8, device="cuda").expand(65537, 8), torch.full((65537, 8), 1 / 8, device="cuda")
    rows, _, offsets, inverse, _ = kernels.moe_permute(x, None, ids, 8)
    assert rows.numel() > 2**31
    assert torch.equal(rows[-65537:], x)
    out = torch.empty_like(x)
    kernels.moe_unpermute(out, rows, weights, inverse, offsets)
    assert torch.equal(out, x)


@pytest.mark.usefixtures("gpu_path")
def test_expert_rows_past_two_to_the_31():
    case = experts_case(8, 4096, 64, 8, 8, **BF16)
    case["ids"] = torch.arange(8, device="cuda").expand(8, 8)
    copies = 8193  # of the same 8 tokens, so that the loop stays small
    large = case | {name: case[name].repeat(copies, 1) for name in ("x", "ids", "weights")}
    out = kernels.fused_experts(**large).view(copies, 8, 4096)
    assert torch.equal(out[0], out[-1])
    exact = in_fp64(case)
    assert_all_near(with_gradients(out[-1], case), with_gradients(experts_loop(**exact), exact), torch.bfloat16)
