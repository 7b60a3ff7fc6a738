"""A parallelized model is freed once the user drops it."""

import gc
import weakref

import pytest

import ep_moe
from ep_moe import parallelize
from ep_moe.hf.compat import enable_activation_checkpointing
from tests.training.models import (
    adamw,
    batch,
    build,
    own_loss,
)


def _dropped_after_a_failure(device):
    model, ids = parallelize(build("qwen3_moe")), batch(0, device=device)
    enable_activation_checkpointing(model, use_reentrant=False)
    with pytest.raises(ValueError, match="batch_size"):
        model(ids, labels=ids[:, :2])
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect(), gc.collect()
    return weight() is None


def test_a_model_is_freed_after_a_forward_pass_that_failed(run_ranks):
    assert run_ranks(2, _dropped_after_a_failure) == [True, True]


def _dropped(device, name, options, backward, ep_size):
    model = parallelize(build(name, **options), ep_size=ep_size)
    if name != "ours" and backward:
        enable_activation_checkpointing(model, use_reentrant=False)
    optimizer, loss = adamw(model.parameters()), own_loss(model, device)
    if backward:
        (loss if options else loss + ep_moe.aux_loss(model)).backward()
        optimizer.step()
    held = [model, *model.parameters(), *(p.grad for p in model.parameters() if p.grad is not None)]
    alive = [weakref.ref(each) for each in held]
    del model, optimizer, loss, held
    gc.collect(), gc.collect()
    return sum(each() is not None for each in alive)


@pytest.mark.parametrize(
    ("name", "options", "backward", "ep_size"),
    [
        ("ours", {}, True, 2),
        ("ours", {"reentrant": True}, True, 1),
        ("qwen3_moe", {}, True, 2),
        ("qwen3_moe", {}, False, 1),
    ],
)
def test_a_dropped_model_is_freed(run_ranks, name, options, backward, ep_size):
    assert run_ranks(2, _dropped, name, options, backward, ep_size) == [0, 0]
