"""`sleep` and `wake`."""

from unittest import mock

import pytest
import torch

from ep_moe import Engine
from ep_moe._utils.virtual_memory import has_virtual_memory
from tests.engine.trained import (
    SHORT,
    assert_runs_as,
    assert_unchanged,
    by_expert,
    engine_for,
    merged,
    snapshot,
    train,
    with_lora,
)
from tests.marks import slow_on_cpu
from tests.models.quantized_files import write_fp8
from tests.models.tiny import engine_of, model_of, shared_model

FAMILY = "qwen3_moe"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def cache_of(engine):
    caches = engine._runner._caches
    return [each for recurrent in (False, True) for each in engine._model.cache_tensors(caches, recurrent=recurrent)]


def bytes_behind(tensors):
    return sum({each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}.values())


@pytest.mark.parametrize("family", [FAMILY, slow_on_cpu("kimi_linear"), slow_on_cpu("gemma4_text")])
def test_the_cache_goes_and_comes_back_empty(folder_of, device, family):
    engine = engine_of(folder_of(family), device)
    for _ in range(2):
        engine.wake()
        assert_runs_as(engine, shared_model(family))  # the same prompts, whose cached prefixes are gone
        engine.sleep()
        engine.sleep()
        assert bytes_behind(cache_of(engine)) <= 8


def test_a_step_while_asleep_changes_nothing(folder_of, device):
    engine = engine_of(folder_of(FAMILY), device)
    (expected,) = engine.generate([[1, 2]], SHORT)
    engine.sleep()
    for call in (lambda: engine.generate([[1]]), lambda: engine.stream([[1]])):
        with pytest.raises(RuntimeError, match="asleep"):
            call()
    request = engine.add_request([1, 2], SHORT)
    with pytest.raises(RuntimeError, match="asleep"):
        engine.step()
    engine.wake()
    tokens = engine.step()
    with pytest.raises(RuntimeError, match=f"request {request} has not ended"):
        engine.sleep()
    while engine.has_work():
        tokens += engine.step()
    assert [token.token_id for token in tokens] == expected.token_ids


def test_it_runs_only_once_all_weights_are_back(folder_of, device):
    engine, stock = engine_of(folder_of(FAMILY), device), shared_model(FAMILY)
    assert_runs_as(engine, stock)
    engine.sleep(weights=True)
    assert bytes_behind(engine._model.parameters()) <= 8
    engine.wake()
    pairs = list(by_expert(stock.state_dict()))
    last = pairs.pop(next(index for index, (name, _) in enumerate(pairs) if name.endswith("experts.3.up_proj.weight")))
    for some in (pairs, [last]):
        for call in (lambda: engine.generate([[1]]), engine.step, engine.rebalance):
            with pytest.raises(RuntimeError, match="has given up the values"):
                call()
        engine.update_weights(some)
    assert_runs_as(engine, stock)


def test_shared_weights_stay_and_an_update_may_come_before_the_wake(device):
    model = with_lora(FAMILY, device)
    engine = engine_for(model)
    for seed in (2, 3):
        before = snapshot(model)
        engine.sleep(weights=True)
        assert_unchanged(model, before)
        engine.update_weights(train(model, seed))
        engine.wake()
        assert_runs_as(engine, merged(model, shared_model(FAMILY)))


@pytest.mark.slow_on_cpu
def test_packed_weights_wait_on_the_host(tmp_path, device):
    engine = engine_of(write_fp8(stock := model_of(FAMILY), tmp_path, (16, 32)), device)
    engine.sleep(weights=True)
    assert bytes_behind(engine._model.buffers()) <= 8
    engine.wake()
    assert_runs_as(engine, stock)


def test_a_wake_without_memory_can_be_repeated(folder_of, device):
    engine = engine_of(folder_of(FAMILY), device)
    engine.sleep(weights=True)
    with (
        mock.patch.object(engine._runner, "acquire_cache", side_effect=torch.OutOfMemoryError),
        pytest.raises(torch.OutOfMemoryError),
    ):
        engine.wake()
    assert bytes_behind(engine._model.parameters()) <= 8
    with pytest.raises(RuntimeError, match="asleep"):
        engine.step()
    engine.wake()
    engine.update_weights(shared_model(FAMILY))
    assert_runs_as(engine, shared_model(FAMILY))


def test_it_follows_a_trainer_that_offloads_a_shared_weight(device):
    model = with_lora(FAMILY, device)
    engine, weight = engine_for(model), model.model.layers[0].self_attn.o_proj.weight
    assert_runs_as(engine, stock := merged(model, shared_model(FAMILY)))
    engine.sleep()
    values = weight.clone()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has freed"):
        engine.wake()
    litter = torch.full_like(values, torch.nan)
    weight.untyped_storage().resize_(values.nbytes)
    weight.copy_(values)
    engine.wake()
    assert_runs_as(engine, stock)
    assert litter.isnan().all()


@needs_gpu
def test_the_graphs_outlast_sleeps_and_updates(device, monkeypatch):
    assert has_virtual_memory(torch.device("cuda", 0))
    model = with_lora(FAMILY, device)
    engine = Engine.from_model(model, max_batch_size=2, max_step_tokens=16, cache_tokens=2**18, warm_up=True)
    engine.sleep(weights=True)  # the first one moves the Engine's own weights
    engine.wake()
    engine.update_weights(model)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", None)
    for weights in (False, True):
        engine.sleep(weights)
        litter = torch.full((2**26,), torch.nan, device=device)  # in the memory that the Engine gave up
        engine.wake()
        engine.update_weights(train(model, seed=2 + weights))
        assert_runs_as(engine, merged(model, shared_model(FAMILY)))
        assert litter.isnan().all()
