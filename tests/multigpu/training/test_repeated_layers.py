"""Gradients of layers that run, or are recomputed, more than once under one loss."""

import copy

import pytest

import ep_moe
from ep_moe import parallelize
from tests.multigpu.training.branching_models import Looped, full_gradients
from tests.training.models import (
    Net,
    assert_match,
    batch,
    loss_of,
    mean_loss,
    own_loss,
    sgd,
)


def _layer_twice(device, ep_size):
    looped, unrolled = Looped(), Looped()
    looped.order, unrolled.order = (0, 1, 0), (0, 1, 2)
    unrolled.blocks.append(copy.deepcopy(unrolled.blocks[0]))
    for mine, theirs in zip(unrolled.blocks[2].modules(), unrolled.blocks[0].modules(), strict=True):
        mine._parameters.update(theirs._parameters)
    parallelize(looped, ep_size=ep_size)
    for step in range(2):
        (own_loss(looped, device, step) + ep_moe.aux_loss(looped)).backward()
        for rank in range(2):
            ((loss_of(unrolled, batch(rank, step, 0)) + ep_moe.aux_loss(unrolled)) / 2).backward()
    assert_match(full_gradients(looped), full_gradients(unrolled))


@pytest.mark.parametrize("ep_size", [1, 2])
def test_a_layer_that_runs_twice(run_ranks, ep_size):
    run_ranks(2, _layer_twice, ep_size)


def _recomputed_twice(device, ep_size, reentrant):
    stock, model = Net(), parallelize(Net(reentrant=reentrant), ep_size=ep_size)
    optimizers = [sgd(each.parameters()) for each in (model, stock)]
    for step in range(2):
        model.zero_grad(), stock.zero_grad()
        (sum(own_loss(model, device, step, micro) for micro in range(2)) / 2).backward()
        mean_loss(stock, 2, step, micro_batches=2).backward()
        assert_match(full_gradients(model), full_gradients(stock))
        for optimizer in optimizers:
            optimizer.step()


@pytest.mark.parametrize(("ep_size", "reentrant"), [(1, True), (2, True), (1, False)])
def test_two_checkpointed_forward_passes_under_one_loss(run_ranks, ep_size, reentrant):
    run_ranks(2, _recomputed_twice, ep_size, reentrant)
