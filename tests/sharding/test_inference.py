"""`shard_experts` without a process group. tests/multigpu runs it on several ranks."""

import pytest
import torch
from torch import nn

from ep_moe import shard_experts
from ep_moe.parallel import Placements
from tests.moe.layers import expected_of, random_tokens, small_moe
from tests.oracles import assert_near
from tests.tiny_models import tiny_model


def test_alone_it_keeps_every_expert(device):
    x = random_tokens(5, device)
    assert_near(shard_experts(small_moe(device))(x), expected_of(small_moe(device), x)["out"])


def test_max_tokens_binds_one_rank_too():
    with pytest.raises(ValueError, match=r"the number of tokens is 5, expected 0 to 4 \(max_tokens\)"):
        shard_experts(small_moe("cpu"), max_tokens=4)(random_tokens(5, "cpu"))


def test_backward_raises_in_a_transformers_model():
    ids = torch.tensor([[1, 2, 3]])
    with pytest.raises(RuntimeError, match="shard_experts is for inference"):
        shard_experts(tiny_model("granitemoe"))(ids, labels=ids).loss.backward()


def test_a_state_dict_of_moved_experts_is_refused():
    whole, moved = small_moe("cpu"), shard_experts(small_moe("cpu"), placement=[range(7, -1, -1)])
    for call in (moved.state_dict, lambda: moved.load_state_dict(whole.state_dict())):
        with pytest.raises(RuntimeError, match="save and load before shard_experts"):
            call()


def test_a_head_can_train_on_a_frozen_model():
    head = nn.Linear(32, 1)
    head(shard_experts(small_moe("cpu").requires_grad_(False))(torch.randn(5, 32))).sum().backward()
    assert head.weight.grad.any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"placement": [range(7)]}, ValueError, r"placement leaves out experts \[7\]"),
        ({"placement": [range(9)]}, ValueError, r"an expert in placement\[0\] is 8, expected 0 to 7"),
        ({"placement": [range(4), range(4, 8)]}, ValueError, "placement lists 2 ranks, expected the group's 1"),
        ({"placement": [0, 1]}, TypeError, "a list of expert ids for each rank"),
        ({"max_tokens": 0}, ValueError, "max_tokens is 0, expected 1 to"),
        (
            {"dispatch_dtype": torch.int8},
            ValueError,
            "dispatch_dtype is torch.int8, expected one of None",
        ),
        ({"micro_batches": 0}, ValueError, "micro_batches is 0, expected 1 to 8"),
        ({"timeout": 0}, ValueError, "timeout is 0, expected a positive number"),
        ({"placement": Placements(8, [[range(8)]] * 2)}, ValueError, "for 2 layers, but the model routes in 1"),
        ({"placement": Placements(9, [[range(9)]])}, ValueError, "for 9 experts, but the model has 8"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        shard_experts(small_moe("cpu"), **options)


def test_a_model_that_cannot_be_split_is_left_whole():
    model = nn.Sequential(small_moe("cpu"), small_moe("cpu", experts=9))
    with pytest.raises(ValueError, match="leaves out"):
        shard_experts(model, placement=[range(7, -1, -1)])
    assert model[0].experts.dispatcher is None
    with pytest.raises(ValueError, match=r"the experts in 0\.experts are already split"):
        shard_experts(shard_experts(model))
    with pytest.raises(ValueError, match="Linear has no experts"):
        shard_experts(nn.Linear(2, 2))
