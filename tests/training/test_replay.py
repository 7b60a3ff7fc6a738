"""Recording and replaying a routing, and repeating one under activation checkpointing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ep_moe import RoutingRecord, record_routing, replay_routing
from ep_moe.hf.compat import enable_activation_checkpointing
from tests.families import families, tiny_family
from tests.moe.layers import random_tokens, results_of, small_moe
from tests.oracles import assert_all_near, experts_loop, in_fp64, with_gradients
from tests.tiny_models import FAMILIES, randomize, tiny_model
from tests.training.models import FIXTURES, assert_match, batch, gradients_of


def _random_ids(*shape, experts=8, top_k=2, seed=0):
    return torch.rand(*shape, experts, generator=torch.Generator().manual_seed(seed)).topk(top_k).indices


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_given_experts_are_weighted_by_the_present_scores(any_device, score, normalize):
    moe = small_moe(any_device, shared=False, score=score, normalize=normalize, scale=2.5)
    x, record = random_tokens(7, any_device), _random_ids(1, 7)
    record[0, 3] = -1
    with replay_routing(moe, record):
        actual = results_of(moe, x)
    exact = in_fp64({"x": x, **dict(moe.named_parameters())})
    logits = exact["x"] @ exact["router.weight"].T
    ids = record[0].to(any_device).clone()
    ids[3] = logits[3].topk(2).indices
    weights = (logits.softmax(1) if score == "softmax" else logits.sigmoid()).gather(1, ids)
    weights = 2.5 * (weights / weights.sum(1, keepdim=True) if normalize else weights)
    out = experts_loop(exact["x"], exact["experts.gate_up_proj"], exact["experts.down_proj"], ids, weights)
    assert_all_near(actual, with_gradients(out, exact), torch.float32)


def _experts_taken(model):
    taken = []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args: taken.append(args[1].sort().values.tolist()))
    return taken


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trainer_takes_the_experts_of_a_rollout(family):
    rollout, trainer = tiny_model(family), randomize(tiny_model(family), seed=1).train()
    with record_routing(rollout) as record:
        tokens = rollout.generate(batch(0), max_new_tokens=4, do_sample=False)[:, :-1]
    expected, actual = _experts_taken(rollout), _experts_taken(trainer)
    logits = rollout(tokens).logits
    trainer(tokens)
    assert actual != expected
    with replay_routing(trainer, record):
        trainer(tokens)
    assert actual[2:] == expected
    with replay_routing(rollout, record):
        assert_match({"logits": rollout(tokens).logits}, {"logits": logits})


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe"])
def test_backward_after_the_block_repeats_each_forward_pass(family, reentrant):
    """One batch runs freely and replayed, and another beside it, all under one loss."""
    other = randomize(tiny_model(family), seed=1)
    with record_routing(other) as record:
        other(batch(0))
    plain, recomputing = tiny_model(family).train(), tiny_model(family).train()
    enable_activation_checkpointing(recomputing, use_reentrant=reentrant)
    for model in (plain, recomputing):
        with replay_routing(model, record):
            loss = model(batch(0), labels=batch(0)).loss
        for ids in (batch(0), batch(0, 1)):
            loss = loss + 2 * model(ids, labels=ids).loss
        loss.backward()
    assert_match(gradients_of(recomputing), gradients_of(plain))


def test_one_layer_twice_in_a_checkpoint(device):
    moe, x = small_moe(device), random_tokens(9, device)
    expected = results_of(moe, x, lambda x: moe(moe(x)))
    assert_match(results_of(moe, x, lambda x: checkpoint(lambda x: moe(moe(x)), x, use_reentrant=False)), expected)


def test_a_record_survives_a_file(tmp_path):
    moe = small_moe("cpu")
    with record_routing(moe) as record:
        moe(random_tokens(6, "cpu").view(2, 3, -1))
    record.save(tmp_path / "routing")
    assert record.ids.shape == (1, 2, 3, 2)
    assert torch.equal(RoutingRecord.load(tmp_path / "routing").ids, record.ids)
    (tmp_path / "cut").write_bytes((tmp_path / "routing").read_bytes()[:-4])
    with pytest.raises(ValueError, match="cut' is truncated"):
        RoutingRecord.load(tmp_path / "cut")
    with pytest.raises(ValueError, match="not an ep_moe routing record"):
        RoutingRecord.load(FIXTURES / "adapters-v1.safetensors")


def test_version_1_opens():
    assert RoutingRecord.load(FIXTURES / "routing-v1.safetensors").ids.tolist() == [[[3, 0], [1, 2], [-1, -1]]]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (_random_ids(2, 5), "the record has 2 layers"),
        (_random_ids(1, 4), r"shape \[5\], but what is left of the record has \[4\]"),
        (_random_ids(1, 6), "took 5 of the record's 6 tokens"),
        (_random_ids(1, 2, 5), r"shape \[5\], but .* \[2, 5\]"),
        (_random_ids(1, 5, top_k=3), r"replayed routing has shape \[5, 3\], expected \[5, 2\]"),
        (_random_ids(1, 5) + 8, "distinct ids from 0 to 7"),
        (torch.zeros(1, 5, 2, dtype=torch.int64), r"the experts \[0, 0\]"),
        (torch.zeros(1, 5, 2), "expected integers"),
        (RoutingRecord(), "the record is empty"),
    ],
)
def test_a_record_that_does_not_fit_is_refused(record, message):
    moe = small_moe("cpu")
    with pytest.raises(ValueError, match=message), replay_routing(moe, record):
        moe(random_tokens(5, "cpu"))


def test_experts_that_a_familys_groups_forbid_are_refused():
    model = tiny_model("deepseek_v3")
    with pytest.raises(ValueError, match="groups forbid"), replay_routing(model, torch.tensor([[[0, 2, 4]]] * 2)):
        model(torch.tensor([[1]]))


@pytest.mark.parametrize(("family", "choices"), [("longcat_flash", 12), ("zaya", 9)])
def test_a_choice_of_no_expert_is_replayed(family, choices):
    if family not in families():
        pytest.skip("it uses the experts interface only in a newer transformers")
    rollout, trainer, ids = tiny_family(family), tiny_family(family), torch.arange(1, 65).view(4, 16)
    with record_routing(rollout) as record:
        expected = rollout(ids, use_cache=False).logits
    assert record.ids.max() == choices - 1
    with replay_routing(trainer, record):
        assert torch.equal(trainer(ids, use_cache=False).logits, expected)
    moved = (record.ids + 1) % choices
    with replay_routing(trainer, moved), record_routing(trainer) as taken:
        trainer(ids, use_cache=False)
    assert torch.equal(taken.ids.sort().values, moved.sort().values)
    with pytest.raises(ValueError, match=f"from 0 to {choices - 1}"), replay_routing(trainer, record.ids + 1):
        pass
