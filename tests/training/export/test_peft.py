"""Exports of models that PEFT has wrapped, against those models' own logits."""

import pytest
import torch
import transformers

from ep_moe import export_pretrained
from tests.tiny_models import tiny_model
from tests.training.export.folders import share_kept, stored
from tests.training.models import assert_match, batch, weights_of

peft = pytest.importorskip("peft")

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def wrapped(model, size=0.1, **options):
    """With values in everything that trains."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "target_modules": ["q_proj", "o_proj"]} | options))
    return moved(model, size)


def moved(model, size=0.1):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)
    return model


def assert_exports(model, folder):
    export_pretrained(model, folder)
    stock, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] | report["unexpected_keys"]
    assert_match({"logits": stock(batch(0)).logits}, {"logits": model.eval()(batch(0)).logits})
    return stock


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("qwen3_moe", {"use_rslora": True, "rank_pattern": {"o_proj": 5}}),
        ("qwen3_moe", {"use_dora": True}),
        ("qwen3_moe", {"init_lora_weights": "pissa"}),
        ("qwen3_moe", EXPERTS),
        ("qwen3_moe", {"target_parameters": ["gate.weight"]}),
        ("qwen3_moe", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head", "input_layernorm"]}),
        ("gpt_oss", EXPERTS),
        ("gpt_oss", {"lora_bias": True}),
        ("gpt_oss", {"bias": "all"}),
    ],
    ids=str,
)
def test_adapters_are_merged_under_the_familys_names(tmp_path, family, options):
    tiny_model(family).save_pretrained(tmp_path / "in")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in", experts_implementation="eager")
    assert_exports(wrapped(model, **options), tmp_path / "out")
    assert stored(tmp_path / "out").keys() == stored(tmp_path / "in").keys()


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"trainable_token_indices": batch(0)[0, :2].tolist()}, False),
    ],
    ids=str,
)
def test_a_tied_head(tmp_path, options, stays_tied):
    stock = assert_exports(wrapped(tiny_model("qwen3_moe", tie_word_embeddings=True), **options), tmp_path)
    assert stock.config.tie_word_embeddings == stays_tied


def test_only_active_adapters_count_and_only_once(tmp_path):
    model = wrapped(tiny_model("qwen3_moe"))
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    assert_exports(model, tmp_path)
    model.base_model.set_adapter(["default", "other"])
    assert_exports(model, tmp_path)
    model.merge_adapter()
    assert_exports(model, tmp_path)


def test_merging_into_bf16_keeps_a_small_update(tmp_path):
    before = weights_of(tiny_model("qwen3_moe").bfloat16())
    model = wrapped(tiny_model("qwen3_moe").bfloat16(), size=2e-4, **EXPERTS)
    export_pretrained(model, tmp_path)
    exact = weights_of(model.double().merge_and_unload())
    after = weights_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert share_kept(before, exact, after) == pytest.approx(1, abs=0.05)
    assert share_kept(before, exact, {name: weight.bfloat16() for name, weight in exact.items()}) < 0.6


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "of type IA3"),
        (lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "prompt_encoder"),
        (
            lambda: peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], alora_invocation_tokens=[1]),
            r"ALoraLinearVariant changes model\.layers\.1\.self_attn\.q_proj",
        ),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        export_pretrained(peft.get_peft_model(tiny_model("qwen3_moe"), config()), tmp_path / "out")
    assert not (tmp_path / "out").exists()
