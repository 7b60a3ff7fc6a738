"""What travels, `shard_experts` on our layers, and how the ranks fail together."""

import copy
import time

import pytest
import torch
import torch.distributed as dist

from ep_moe import shard_experts
from ep_moe.parallel import Dispatcher
from tests.moe.layers import expected_of, random_tokens, small_moe
from tests.multigpu.transports import split_for_training
from tests.oracles import assert_near


def _what_arrives(device):
    rank, dispatcher = dist.get_rank(), Dispatcher(4, peer_memory=False)
    x = torch.tensor([[1.0], [2.0], [3.0]], device=device) + 10 * rank
    ids = torch.tensor([[0, 1, 3], [3, -1, 2], [-1, 4, -1]], device=device)
    here = dispatcher.dispatch(x, ids, x.expand(3, 3) / 4).wait()
    assert torch.equal(here.weights, here.x.expand(-1, 3) / 4)
    back = dispatcher.combine(here.x, here.handle).wait()
    return here.x.flatten().tolist(), here.ids.tolist(), here.max_pairs, back.flatten().tolist()


def test_a_token_goes_once_to_each_rank_that_it_needs(run_ranks):
    assert run_ranks(2, _what_arrives) == [
        ([1, 11], [[0, 1, -1]] * 2, 4, [2, 2, 0]),
        ([1, 2, 11, 12], [[-1, -1, 1], [1, -1, 0]] * 2, 6, [22, 12, 0]),
    ]


def _check_sharded(device, placement=None, group=None):
    x = random_tokens(5 + 6 * dist.get_rank(), device, seed=dist.get_rank())
    layer, expected = small_moe(device), expected_of(small_moe(device), x)["out"]
    assert shard_experts(layer, group, placement=placement) is layer
    with torch.inference_mode():
        assert_near(layer(x), expected)
        with torch.autocast(device.type, torch.bfloat16):
            assert_near(copy.deepcopy(layer)(x), expected, torch.bfloat16)
    with pytest.raises(RuntimeError, match="shard_experts is for inference"):
        layer(x).sum().backward()
    return len(layer.experts.down_proj)


@pytest.mark.parametrize(
    "placement",
    [
        [[7, 6, 5, 4, 3, 2, 1, 0]],
        [[1, 3, 5, 7], [0, 2, 4, 6]],
        [[5, 0], [], [7, 6, 4, 3, 2, 1]],
        [[0, 1, 2], [0, 3, 3], [0, 4, 5], [7, 6, 1]],
    ],
    ids=["reversed", "round_robin", "uneven", "replicas"],
)
def test_placements(run_ranks, placement):
    assert run_ranks(len(placement), _check_sharded, placement) == list(map(len, placement))


def _rows_for_each_replica(device):
    x, ids = torch.ones(6, 1, device=device), torch.zeros(6, 1, dtype=torch.int32, device=device)
    return int((Dispatcher(1, placement=[[0], [0]]).dispatch(x, ids, x).wait().ids >= 0).sum())


def test_replicas_share_an_experts_tokens(run_ranks):
    assert run_ranks(2, _rows_for_each_replica) == [6, 6]


def _in_two_groups(device):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    with pytest.raises(ValueError, match="not a member"):
        shard_experts(small_moe(device), groups[1 - dist.get_rank() % 2])
    return _check_sharded(device, group=groups[dist.get_rank() % 2])


def test_groups_within_the_world(run_ranks):
    assert run_ranks(4, _in_two_groups) == [4, 4, 4, 4]


def _spoil_rank_1(device, fault):
    def here(name):
        return fault == name and dist.get_rank() == 1

    dtype = torch.bfloat16 if here("model dtype") else torch.float32
    layer = small_moe(device, dtype, top_k=3 if here("top_k") else 2)
    split_for_training(
        layer, "variable", peer_memory=None, placement=[range(4, 8), range(4)] if here("placement") else None
    )
    x = random_tokens(5, device, torch.float16 if here("input dtype") else dtype)
    with pytest.raises((ValueError, RuntimeError)) as error:
        layer(x[:, 1:] if here("shape") else x)
    _check_sharded(device)  # the group is still in step
    return str(error.value)


@pytest.mark.parametrize(
    ("fault", "on_rank_0", "on_rank_1"),
    [
        ("shape", "rank 1 of the expert group refused its input", "x has shape [5, 31], expected [..., 32]"),
        ("input dtype", "rank 1 of the expert group refused its input", "x has dtype torch.float16"),
        ("model dtype", *["dtype is torch.float32 on rank 0 but torch.bfloat16 on rank 1"] * 2),
        ("top_k", *["top_k is 2 on rank 0 but 3 on rank 1"] * 2),
        ("placement", *["ranks 0 and 1 disagree"] * 2),
    ],
)
def test_a_fault_on_one_rank_raises_on_all(run_ranks, fault, on_rank_0, on_rank_1):
    first, second = run_ranks(2, _spoil_rank_1, fault)
    assert on_rank_0 in first
    assert on_rank_1 in second


def _misplace_on_rank_1(device):
    for placement, message in (([range(4, 8), range(4)], "placement is .* on rank 0 but"), ([[0], [1]], "leaves out")):
        layer = small_moe(device)
        with pytest.raises(ValueError, match=message):
            shard_experts(layer, placement=placement if dist.get_rank() else None)
        assert layer.experts.dispatcher is None


def test_one_ranks_bad_placement_leaves_every_model_whole(run_ranks):
    run_ranks(2, _misplace_on_rank_1)


def _no_grad_on_rank_1(device):
    x, ids = torch.ones(2, 1, device=device, requires_grad=True), torch.tensor([[0], [1]], device=device)
    with torch.set_grad_enabled(dist.get_rank() == 0), pytest.raises(ValueError, match="would miss backward"):
        Dispatcher(2).dispatch(x, ids, x)


def test_a_rank_that_would_miss_backward_is_refused(run_ranks):
    run_ranks(2, _no_grad_on_rank_1)


def _in_different_layers(device):
    layers = shard_experts(torch.nn.ModuleList([small_moe(device), small_moe(device)]))
    with pytest.raises(ValueError, match="ranks 0 and 1 are in different layers"):
        layers[dist.get_rank()](random_tokens(5, device))


def test_ranks_in_different_layers_are_refused(run_ranks):
    run_ranks(2, _in_different_layers)


def _only_rank_0_trains(device):
    scale = torch.ones((), device=device, requires_grad=dist.get_rank() == 0)
    x, ids = torch.full((3, 1), 1.0 + dist.get_rank(), device=device), torch.zeros(3, 1, device=device).int()
    Dispatcher(1, placement=[[0], []]).run(lambda here: scale * here.x, x, ids, x).sum().backward()
    return None if scale.grad is None else scale.grad.item()


def test_a_rank_with_nothing_to_train_still_sends_its_gradients(run_ranks):
    assert run_ranks(2, _only_rank_0_trains) == [3 * 1 + 3 * 2, None]


def _hang(device):
    time.sleep(600)


def test_a_hang_fails_by_timeout(run_ranks):
    with pytest.raises(pytest.fail.Exception, match=r"ranks \[0\] hang"):
        run_ranks(1, _hang, timeout=0.5)
