"""An Engine beside a model that is being trained: what the two share, and its adapters."""

import copy

import pytest
import torch

import ep_moe
from ep_moe import Engine
from ep_moe.hf.packed_experts import pack_experts
from ep_moe.models.settings import UnsupportedModelError
from tests.engine.trained import (
    SHORT,
    addresses,
    assert_runs_as,
    assert_unchanged,
    engine_for,
    merged,
    own_tensors,
    shares_experts,
    snapshot,
    train,
    with_lora,
)
from tests.marks import slow_on_cpu
from tests.models.quantized_files import write_fp8
from tests.models.tiny import FAMILIES, engine_of, model_of, shared_model
from tests.tiny_models import byte_tokenizer, randomize, tiny_model

FAMILY = "qwen3_moe"
QUICK = FAMILY, "gpt_oss", "deepseek_v3"


@pytest.mark.parametrize(
    "family", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in FAMILIES]
)
def test_it_shares_the_base_and_follows_the_adapters(device, family):
    model = with_lora(family, device)
    engine = engine_for(model)
    assert shares_experts(engine, model)
    assert_runs_as(engine, before := merged(model, shared_model(family)))
    train(model, seed=2)
    assert_runs_as(engine, before)
    places, graphs = addresses(engine), dict(engine._runner._graphs)
    engine.update_weights(model)
    assert (addresses(engine), engine._runner._graphs) == (places, graphs)
    assert_runs_as(engine, merged(model, shared_model(family)))


def test_only_what_is_fused_or_trains_is_copied(device):
    model = with_lora(FAMILY, device, targets="experts")
    model.model.norm.weight.requires_grad_()
    engine = engine_for(model)
    fused = ("qkv_proj.weight", "qkv_proj.bias", "mlp.gate_up_proj.weight")
    assert [n for n in own_tensors(engine, model) if ".lora." not in n and not n.endswith(fused)] == ["norm.weight"]
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(2)  # frozen, and unseen by its version counter
    engine.update_weights(train(model, seed=2))
    assert_runs_as(engine, merged(model, shared_model(FAMILY)))


@pytest.mark.parametrize("family", [FAMILY, slow_on_cpu("gpt_oss")])
def test_no_update_writes_into_the_trainer(device, family):
    model, other = with_lora(family, device), randomize(model_of(family), seed=5)
    before = snapshot(model)
    engine = engine_for(model)
    for source in (other, other.state_dict(), other.state_dict().items()):
        engine.update_weights(source)
        assert_runs_as(engine, other)
        assert_unchanged(model, before)
        assert not any("lora" in name or "adapters" in name for name in own_tensors(engine, model))
        engine.update_weights(model)
        assert shares_experts(engine, model)
    assert_runs_as(engine, merged(model, shared_model(family)))


def test_adapters_come_and_change_their_rank(folder_of, device):
    engine = engine_of(folder_of(FAMILY), device)
    assert_runs_as(engine, shared_model(FAMILY))
    for rank, targets in ((2, ["q_proj", "gate", "lm_head"]), (17, "all"), (3, "experts")):
        model = randomize(with_lora(FAMILY, "cpu", rank, targets), seed=rank)  # on another base
        state = torch.get_rng_state()
        engine.update_weights(model)
        assert torch.equal(state, torch.get_rng_state())
        assert_runs_as(engine, merged(model, shared_model(FAMILY), 3 / rank))


def packed(family, format, device):
    """A model with packed experts and adapters, and a stock one whose experts are what those bytes stand for."""
    sizes = {"hidden_size": 64, "moe_intermediate_size" if family == FAMILY else "intermediate_size": 64}
    base = model_of(family, **sizes)
    model = copy.deepcopy(base)
    for layer, stock in zip(model.model.layers, base.model.layers, strict=True):
        if (experts := getattr(layer.mlp, "experts", None)) is not None:
            pack_experts(experts, format)
            for name, (kind, block, _) in experts._ep_moe.packing.items():
                values, scales = getattr(experts, name), getattr(experts, f"{name}_scales")
                wide = ep_moe.kernels.QuantizedWeight(kind, values, scales, block).dequantize(torch.float32)
                getattr(stock.mlp.experts, name).data.copy_(wide.mT if experts.is_transposed else wide)
    return train(ep_moe.add_lora(model, 2, alpha=3, targets="all")).to(device), base


@pytest.mark.parametrize(("family", "format"), [(FAMILY, "nf4"), slow_on_cpu(FAMILY, "fp8"), ("gpt_oss", "mxfp4")])
def test_packed_experts_are_shared_too(device, family, format):
    model, base = packed(family, format, device)
    engine = engine_for(model)
    assert shares_experts(engine, model)
    assert engine._model.routed_experts[0].down_proj.format == format.upper()
    engine.update_weights(train(model, seed=2))
    assert_runs_as(engine, merged(model, base))
    with pytest.raises(ValueError, match="experts is quantised"):
        engine.update_weights(base)


@pytest.mark.parametrize("stored", ["fp8", slow_on_cpu("plain")])
def test_a_loaded_engine_takes_a_packed_model(tmp_path, device, stored):
    model, base = packed(FAMILY, "nf4", "cpu")
    other = randomize(copy.deepcopy(base), seed=7)
    write_fp8(other, tmp_path, (32, 32)) if stored == "fp8" else other.save_pretrained(tmp_path)
    engine = engine_of(tmp_path, device)
    engine.generate([[1]], SHORT)
    engine.update_weights(model)
    assert_runs_as(engine, merged(model, base))


_ON_EXPERTS = {"target_modules": ["v_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (FAMILY, _ON_EXPERTS | {"rank_pattern": {"down_proj": 3}, "modules_to_save": ["lm_head"]}),
        slow_on_cpu("gpt_oss", _ON_EXPERTS),
        slow_on_cpu(FAMILY, {"target_modules": [], "target_parameters": ["experts.down_proj", "gate.weight"]}),
        slow_on_cpu(FAMILY, {"target_modules": ["q_proj", "o_proj"], "use_dora": True}),
        slow_on_cpu(FAMILY, {"target_modules": ["embed_tokens", "k_proj"], "use_rslora": True}),
    ],
)
def test_pefts_adapters(folder_of, device, family, options):
    peft = pytest.importorskip("peft")
    model = train(peft.get_peft_model(model_of(family), peft.LoraConfig(r=2, lora_alpha=3, **options))).to(device)
    sharing, loaded = engine_for(model), engine_of(folder_of(family), device)
    assert shares_experts(sharing, model)
    before = snapshot(train(model, seed=2))
    for engine in (sharing, loaded):
        engine.update_weights(model)
        assert_runs_as(engine, copy.deepcopy(model).cpu().merge_and_unload())
    assert_unchanged(model, before)


def test_what_it_takes_from_the_model(device):
    model = ep_moe.add_lora(model_of("granitemoe", tie_word_embeddings=True), 2, alpha=3, targets=["lm_head"])
    untied = model_of("granitemoe", tie_word_embeddings=False)
    stock = merged(train(model), untied)
    engine = engine_for(model.to(device), tokenizer=byte_tokenizer())
    assert_runs_as(engine, stock)
    (done,) = engine.generate(["Hi"], SHORT)
    model.generation_config.eos_token_id = done.token_ids[0]
    assert engine_for(model).generate([done.prompt_token_ids], SHORT)[0].finish_reason == "stop"


def test_what_it_refuses():
    with pytest.raises(TypeError, match="model is a str"):
        Engine.from_model("folder")
    with pytest.raises(TypeError, match="revision"):
        Engine.from_model(shared_model(FAMILY), revision="main")
    with pytest.raises(ValueError, match="with values"):
        Engine.from_model(model_of(FAMILY).to("meta"))
    model = tiny_model(FAMILY)
    model.config.model_type = "jamba"
    with pytest.raises(UnsupportedModelError, match="jamba"):
        Engine.from_model(model)
    peft = pytest.importorskip("peft")
    prompted = peft.get_peft_model(
        model_of(FAMILY), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="learns a prompt"):
        Engine.from_model(prompted)
