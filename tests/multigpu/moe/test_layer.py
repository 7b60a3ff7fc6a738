"""An `MoE` whose experts are split over the ranks, against one per-expert loop over all ranks' tokens."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from ep_moe.parallel import Dispatcher
from ep_moe.sharding.inference import keep_local_experts
from ep_moe.sharding.split import plan_splits
from tests.moe.layers import expected_of, random_tokens, results_of, small_moe
from tests.oracles import assert_all_near, assert_near, experts_loop

WORLDS = [1, 2, 3, 4]
TOKENS = {"even": [9, 9, 9, 9], "uneven": [1, 300, 0, 17], "first_empty": [0, 5, 3, 0], "none": [0, 0, 0, 0]}


def _split_layer(device, dtype=torch.float32, *, favourites=None, **options):
    """The whole layer and its split reference. With `favourites`, every token takes just those experts."""
    layers = [small_moe(device, dtype, selection_bias=True, **options) for _ in range(2)]
    for layer in layers:
        layer.router.bias[favourites or []] = 10
    keep_local_experts(plan_splits(layers[1], Dispatcher))
    return layers


def expected_here(whole, split, counts, device, dtype=torch.float32):
    """This rank's own results, except that an expert's gradient sums over the tokens of all ranks."""
    world = range(dist.get_world_size())
    by_rank = [expected_of(whole, random_tokens(counts[rank], device, dtype, seed=rank), seed=rank) for rank in world]
    held = split.experts.dispatcher.local_experts
    return {
        name: sum(results[name] for results in by_rank)[held] if name.startswith("experts.") else own
        for name, own in by_rank[dist.get_rank()].items()
    }


def _check(device, counts, dtype, options, recompute=False):
    rank = dist.get_rank()
    whole, split = _split_layer(device, dtype, **options)
    call = functools.partial(checkpoint, split, use_reentrant=False) if recompute else split
    actual = results_of(split, random_tokens(counts[rank], device, dtype, seed=rank), call, seed=rank)
    assert set(actual) >= {"out", "x", "router.weight", "experts.gate_up_proj", "experts.down_proj"}
    assert_all_near(actual, expected_here(whole, split, counts, device, dtype), dtype)
    return len(split.experts.down_proj)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("world", WORLDS)
def test_output_and_every_gradient(run_ranks, world, tokens):
    held = run_ranks(world, _check, TOKENS[tokens], torch.float32, {"normalize": False})
    assert held == {1: [8], 2: [4, 4], 3: [3, 3, 2], 4: [2, 2, 2, 2]}[world]


@pytest.mark.parametrize("world", WORLDS)
def test_in_bf16(run_ranks, world):
    run_ranks(world, _check, [900, 300, 0, 170], torch.bfloat16, {})


@pytest.mark.parametrize("world", WORLDS)
def test_ranks_and_experts_that_receive_nothing(run_ranks, world):
    run_ranks(world, _check, TOKENS["uneven"], torch.float32, {"favourites": [0, 1]})


def test_twelve_experts_and_top_seven(run_ranks):
    assert run_ranks(2, _check, [13, 13], torch.float32, {"experts": 12, "top_k": 7, "score": "sigmoid"}) == [6, 6]


def test_activation_checkpointing(run_ranks):
    run_ranks(2, _check, TOKENS["first_empty"], torch.float32, {}, True)


def _train_on_one_expert(device):
    rank = dist.get_rank()
    whole, split = _split_layer(device, experts=4, top_k=1, normalize=False, favourites=[0])
    x = random_tokens(4, device, seed=rank)
    assert_all_near(results_of(split, x, seed=rank), expected_here(whole, split, [4, 4], device), torch.float32)
    optimizer = torch.optim.SGD(split.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        split(split(x)).square().sum().backward()
        optimizer.step()
    return [[bool(expert.any()) for expert in matrix.grad] for matrix in split.experts.parameters()]


def test_a_rank_that_receives_nothing_trains_on_with_zero_gradients(run_ranks):
    assert run_ranks(2, _train_on_one_expert) == [[[True, False]] * 2, [[False, False]] * 2]


def _given_routing(device):
    """Rank 0's inputs need no gradient, yet it has to send back those of the others."""
    rank = dist.get_rank()
    whole, split = _split_layer(device, torch.float32)
    x = random_tokens(7, device, seed=rank).requires_grad_(rank > 0)
    ids, weights = torch.randint(-1, 9, (7, 3)).to(device), torch.rand(7, 3).to(device).requires_grad_(rank > 0)
    split.experts(x, ids, weights).square().sum().backward()
    if rank > 0:
        exact = [tensor.detach().double().requires_grad_() for tensor in (x, *whole.experts.parameters(), weights)]
        experts_loop(*exact[:3], ids, exact[3]).square().sum().backward()
        assert_near(x.grad, exact[0].grad)
        assert_near(weights.grad, exact[3].grad)


@pytest.mark.parametrize("world", [2, 3, 4])
def test_the_gradient_of_the_routing_weights(run_ranks, world):
    run_ranks(world, _given_routing)


def _dispatcher_on_whole_weights(device):
    layer = small_moe(device)
    layer.experts.dispatcher = Dispatcher(8)
    with pytest.raises(ValueError, match="the weights hold 8 experts, expected this rank's 4"):
        layer(random_tokens(4, device))


def test_weights_that_were_not_split_are_refused(run_ranks):
    run_ranks(2, _dispatcher_on_whole_weights)
