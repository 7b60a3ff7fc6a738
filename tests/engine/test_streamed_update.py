"""`update_weights` from an iterator of (name, tensor)."""

import copy

import pytest
import torch

from tests.engine.trained import (
    assert_runs_as,
    assert_unchanged,
    by_expert,
    engine_for,
    merged,
    one_at_a_time,
    shares_experts,
    snapshot,
    train,
    with_lora,
)
from tests.marks import slow_on_cpu
from tests.models.tiny import engine_of, model_of, shared_model
from tests.tiny_models import randomize

FAMILY = "qwen3_moe"


def test_some_weights_under_either_name(folder_of, device):
    engine, stock = engine_of(folder_of(FAMILY), device), model_of(FAMILY)
    assert_runs_as(engine, stock)  # which fills the prefix cache
    new = randomize(model_of(FAMILY), seed=1).state_dict()
    for wanted, spelt in ((("k_proj", "experts.down"), dict.items), (("experts.gate_up", "norm"), by_expert)):
        some = {name: tensor for name, tensor in new.items() if any(part in name for part in wanted)}
        engine.update_weights(one_at_a_time({name: tensor.to(device) for name, tensor in spelt(some)}))
        stock.load_state_dict(some, strict=False)
        assert_runs_as(engine, stock)


def test_equal_values_make_no_copy_of_a_shared_weight(device):
    model = model_of(FAMILY).requires_grad_(False).to(device)
    engine, state = engine_for(model), model.state_dict()
    for source in (state, one_at_a_time(dict(by_expert(state)))):
        engine.update_weights(source)
        assert shares_experts(engine, model)
    assert_runs_as(engine, shared_model(FAMILY))


def test_a_bad_last_pair_changes_nothing(device):
    stock = model_of("granitemoe", tie_word_embeddings=True)
    engine, new = engine_for(stock, device=device), list(randomize(copy.deepcopy(stock), seed=1).named_parameters())

    def failing():
        yield from new
        raise OSError("the sender died")

    for source, cause in [
        ([*new, ("model.layers.9.input_layernorm.weight", torch.ones(48))], "layers.9.*does not have"),
        ([*new[:-1], (new[-1][0], torch.ones(1))], r"has shape \[1\]"),
        ([*new[:-1], (new[-1][0], torch.ones(48, dtype=torch.int64))], "is not a bf16"),
        ([*new, ("lm_head.weight", stock.lm_head.weight)], "ties them"),
        ([*new, new[0]], "twice"),
        ([*new, torch.ones(2)], "expected pairs"),
        ([*new, ("model.layers.0.self_attn.q_proj.lora_A.weight", torch.ones(2, 48))], "pass the model itself"),
        (failing(), "died"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=cause):
            engine.update_weights(iter(source))
    assert_runs_as(engine, stock)


@pytest.mark.parametrize("family", [FAMILY, slow_on_cpu("gpt_oss")])
def test_adapters_alone_and_merged_matrices(device, family):
    model, base = with_lora(family, device), shared_model(family)
    engine = engine_for(model)
    engine.update_weights(pair for pair in train(model, seed=2).named_parameters() if pair[1].requires_grad)
    assert_runs_as(engine, merged(model, base))
    engine.update_weights(train(model, seed=3).named_parameters())
    assert shares_experts(engine, model)
    assert_runs_as(engine, stock := merged(model, base))

    before = snapshot(model)  # a merged matrix must not get its adapter again, and the others must keep theirs
    engine.update_weights(pair for pair in stock.named_parameters() if pair[0].endswith(("v_proj.weight", "down_proj")))
    assert_runs_as(engine, stock)
    assert_unchanged(model, before)


@pytest.mark.slow_on_cpu
def test_what_peft_saves_of_its_adapters_and_then_its_base(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]
    )
    model = peft.get_peft_model(model_of(FAMILY), config).to(device)
    engine = engine_for(model)
    engine.update_weights(peft.get_peft_model_state_dict(train(model)).items())
    engine.update_weights(pair for pair in model.named_parameters() if "lora" not in pair[0])
    assert_runs_as(engine, copy.deepcopy(model).cpu().merge_and_unload())


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("form", ["iterator", "state dict", "model"])
def test_peft_may_unmerge_what_it_has_sent(device, form):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(model_of(FAMILY), config).to(device)
    engine = engine_for(model)
    stock = copy.deepcopy(train(model)).cpu().merge_and_unload()
    model.merge_adapter()
    state = model.get_base_model().state_dict()
    state = {name.replace(".base_layer", ""): tensor for name, tensor in state.items() if "lora" not in name}
    engine.update_weights({"iterator": state.items(), "state dict": state, "model": model}[form])
    model.unmerge_adapter()
    assert_runs_as(engine, stock)
    engine.update_weights(model)
    assert shares_experts(engine, model)


@pytest.mark.slow_on_cpu
def test_a_base_cannot_replace_a_matrix_whose_adapter_runs_merged(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["k_proj"], use_dora=True)
    model = train(peft.get_peft_model(model_of(FAMILY), config)).to(device)
    engine = engine_for(model)
    with pytest.raises(ValueError, match=r"has merged an adapter into .*k_proj"):
        engine.update_weights(pair for pair in model.named_parameters() if "lora" not in pair[0])
    assert_runs_as(engine, copy.deepcopy(model).cpu().merge_and_unload())
