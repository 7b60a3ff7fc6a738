"""An Engine beside a model that is split for training."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import ep_moe
from ep_moe.parallel import Placements
from tests.engine.test_from_model import packed
from tests.engine.trained import (
    assert_runs_as,
    assert_unchanged,
    by_expert,
    engine_for,
    merged,
    shares_experts,
    snapshot,
    train,
    whole,
    with_lora,
)
from tests.marks import slow_on_cpu
from tests.models.tiny import model_of, shared_model
from tests.tiny_models import randomize

FAMILY = "qwen3_moe"


def _assert_follows(engine, model, base=None, seed=2):
    engine.update_weights(train(model, seed))
    assert_runs_as(engine, merged(model, base or shared_model(FAMILY)), dist.get_rank())


def _gathered_by(update):
    with mock.patch.object(DTensor, "full_tensor", autospec=True, side_effect=DTensor.full_tensor) as gather:
        update()
    return [call.args[0] for call in gather.call_args_list]


def _lora(device):
    rank, model = dist.get_rank(), ep_moe.parallelize(with_lora(FAMILY, "cpu"))
    engine = engine_for(model)
    assert shares_experts(engine, model)
    _assert_follows(engine, model)
    gathered = _gathered_by(lambda: engine.update_weights(model))
    assert gathered
    assert all(2 in tensor.shape and tensor.ndim == 2 for tensor in gathered)  # the dense adapters alone
    if rank:
        model.model.layers[0].self_attn.o_proj.weight.to_local().data.neg_()
    _assert_follows(engine, model)

    before, layers = snapshot(model), len(engine.placements.layers)
    engine.rebalance(Placements(8, [[[7, 1, 2, 4], [3, 5, 6, 0]]] * layers))
    assert_unchanged(model, before)
    assert_runs_as(engine, merged(model, shared_model(FAMILY)), rank)
    _assert_follows(engine, model, seed=3)

    engine.sleep(weights=True)
    with pytest.raises(RuntimeError, match="asleep"):
        engine.step()
    failure = torch.OutOfMemoryError("no memory") if rank else engine._runner.acquire_cache
    with (
        mock.patch.object(engine._runner, "acquire_cache", side_effect=failure),
        pytest.raises(RuntimeError, match="no memory"),
    ):
        engine.wake()
    engine.wake()
    stock = randomize(model_of(FAMILY), seed=4)
    pairs = dict(by_expert(stock.state_dict()))
    name = next(name for name in pairs if name.endswith("experts.7.down_proj.weight"))  # which rank 0 alone holds
    last = pairs.pop(name)
    engine.update_weights(pairs.items())
    with pytest.raises(RuntimeError, match="has given up the values"):
        engine.step()
    engine.update_weights([(name, last)])

    def gathering():  # the wrong name comes first on one rank, which must still join the later gathers
        for index, (name, tensor) in enumerate(model.state_dict().items()):
            if ".lora." not in name:
                yield "wrong" if rank and not index else name, whole(tensor)

    with pytest.raises(ValueError, match="hold wrong"):
        engine.update_weights(gathering())
    with pytest.raises(ValueError, match="number of new tensors"):
        engine.update_weights([(name, last)] * rank)
    assert_runs_as(engine, stock, rank)


@pytest.mark.slow_on_cpu
def test_lora_with_rebalancing_sleep_and_iterators(run_ranks):
    run_ranks(2, _lora)


def _in_layout(device, layout):
    model, base, options = with_lora(FAMILY, "cpu"), None, {}
    if layout.startswith("packed"):
        model, base = packed("gpt_oss", "mxfp4", "cpu")
    elif layout == "full":
        model = model_of(FAMILY)
    options = {
        "spare slots": {"spare_slots": 1, "rebalance_every": 2},
        "packed, uneven": {
            "placements": Placements(8, [[list(range(8)), []]] * (base or model).config.num_hidden_layers)
        },
        "alone": {
            "group": [dist.new_group([rank]) for rank in range(2)][dist.get_rank()] if layout == "alone" else None
        },
    }.get(layout, {})
    model = ep_moe.parallelize(model, ep_size=1 if layout == "fsdp" else 2)
    engine = engine_for(model, **options)
    assert shares_experts(engine, model) == (layout in ("fsdp", "packed"))
    _assert_follows(engine, model, base)
    engine.update_weights(pair for pair in train(model, 3).named_parameters() if pair[1].requires_grad)
    assert_runs_as(engine, merged(model, base or shared_model(FAMILY)), dist.get_rank())


@pytest.mark.parametrize(
    "layout",
    [slow_on_cpu("packed"), slow_on_cpu("spare slots")]
    + [pytest.param(each, marks=pytest.mark.slow) for each in ("full", "fsdp", "alone", "packed, uneven")],
)
def test_other_layouts(run_ranks, layout):
    run_ranks(2, _in_layout, layout)


def _peft_in_mixed_precision(device):
    import peft

    def adapted():
        torch.manual_seed(0)
        return train(peft.get_peft_model(model_of(FAMILY), peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"])))

    model = ep_moe.parallelize(adapted(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    assert engine_for(model)._model.norm.weight.dtype == torch.bfloat16
    engine = engine_for(model, dtype=torch.float32)
    assert shares_experts(engine, model)
    assert_runs_as(engine, adapted().merge_and_unload(), dist.get_rank())


@pytest.mark.slow
def test_peft_in_mixed_precision(run_ranks):
    pytest.importorskip("peft")
    run_ranks(2, _peft_in_mixed_precision)


def _one_engine_cannot(device):
    rank, model = dist.get_rank(), ep_moe.parallelize(with_lora(FAMILY, "cpu"))
    engine = engine_for(model, group=[dist.new_group([rank]) for rank in range(2)][rank])
    request = engine.add_request([1, 2], ep_moe.SamplingParams()) if rank else None
    with pytest.raises(RuntimeError, match="has not ended"):
        engine.update_weights(model)
    if rank:
        engine.abort(request)
        engine.step()
    failure = torch.OutOfMemoryError("no memory") if rank else None
    with (
        mock.patch.object(engine._weights, "acquire", side_effect=failure),
        pytest.raises(RuntimeError, match="no memory"),
    ):
        engine.update_weights(model)
    _assert_follows(engine, model)


@pytest.mark.slow_on_cpu
def test_an_update_fails_on_all_ranks_of_the_model_though_each_has_its_own_engine(run_ranks):
    run_ranks(2, _one_engine_cannot)
