"""`module._ep_moe`, under copying, pickling and wrappers."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import ep_moe
from ep_moe.moe.module_state import own_state, state_of, states_in, trackers_of
from tests.moe.layers import random_tokens, small_moe
from tests.tiny_models import tiny_model
from tests.training.models import batch


def test_a_transformers_model_gains_no_other_attribute():
    """`_weight_conversions` is transformers' own, which a model has once it was loaded."""
    model = tiny_model("qwen3_moe").train()
    model(batch(0))
    before = {module: set(vars(module)) for module in model.modules()}
    ep_moe.add_lora(ep_moe.track_routing(model), 2)(batch(0))
    added = set().union(*(vars(module).keys() - names for module, names in before.items()))
    assert added - {"_weight_conversions"} == {"_ep_moe", "dispatcher", "forward", "save_pretrained"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("ours", [True, False])
def test_a_copy_counts_its_own_load(duplicate, ours):
    model = small_moe("cpu") if ours else ep_moe.track_routing(tiny_model("qwen3_moe").train())
    inputs = random_tokens(8, "cpu") if ours else batch(0)
    model(inputs)
    load, copied = ep_moe.expert_load(model), duplicate(model)
    copied(inputs)
    assert load.any() and torch.equal(ep_moe.expert_load(model), load)
    assert torch.equal(ep_moe.expert_load(copied), 2 * load)


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, lambda module: torch.compile(module, backend="eager")])
def test_a_wrapper_shows_the_state_inside_it_and_does_not_repeat_it(wrap):
    model = ep_moe.track_routing(tiny_model("qwen3_moe"))
    block, trackers = model.model.layers[0].mlp, trackers_of(model)
    inner, block.gate = block.gate, wrap(block.gate)
    assert state_of(block.gate) is own_state(inner)
    assert trackers_of(ep_moe.track_routing(model)) == trackers
    assert own_state(block.gate) is not own_state(inner)


def test_reading_attaches_nothing():
    model = tiny_model("qwen3_moe")
    assert state_of(model).origin is None and not states_in(model)


def test_the_state_is_freed_with_its_model():
    model = ep_moe.track_routing(tiny_model("qwen3_moe").train())
    model(batch(0))
    alive = [weakref.ref(each) for each in (model, *model.parameters(), *states_in(model), *trackers_of(model))]
    del model
    gc.collect(), gc.collect()
    assert not any(each() is not None for each in alive)
