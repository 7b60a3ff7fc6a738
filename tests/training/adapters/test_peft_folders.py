"""`export_adapters` and `load_adapters` against stock PEFT, and PEFT's own adapters beside ours."""

import copy
import functools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from ep_moe import add_lora, export_adapters, export_pretrained, load_adapters, save_adapters
from tests.families import tiny_family, tiny_family_config
from tests.faults import Touches, at_each_file_operation, contents, flip
from tests.processes import run_processes
from tests.tiny_models import randomize, tiny_model
from tests.training.adapters.oracle import IDS, assert_same_logits, logits_of, peft_loads, with_peft
from tests.training.models import FIXTURES, Net, assert_equal, assert_match, fill_adapters, fixture_layer, weights_of

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")  # PEFT only warns of tensors that it does not load

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def _ours(family="qwen3_moe", rank=2, targets="all"):
    return fill_adapters(add_lora(tiny_model(family), rank, alpha=1, targets=targets))


def _edit(folder, **settings):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | settings))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {"target_modules": "all-linear"}),  # with the routers, and twice the rank for gate and up
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": [f"1.mlp.{EXPERTS[0]}"], "use_rslora": True}),
        ("gpt_oss", {"target_modules": ["q_proj"], "bias": "all"}),
        ("gpt_oss", {"target_modules": r".*\.[qk]_proj", "exclude_modules": ["0.self_attn.k_proj"]}),
        ("qwen3_moe", {"layers_to_transform": [1], "layers_pattern": "layers", "target_modules": ["q_proj"]}),
        ("qwen3_moe", {"layers_to_transform": 0, "target_modules": ["q_proj", "lm_head"]}),
        ("qwen3_moe", {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.1}),
        ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
        (
            "qwen3_moe",
            {
                "target_modules": ["q_proj", "v_proj"],
                "target_parameters": EXPERTS,
                "rank_pattern": {"down_proj": 1, "1.self_attn.q_proj": 5},
                "alpha_pattern": {"v_proj": 7},
                "use_rslora": True,
            },
        ),
    ],
)
def test_pefts_settings_are_applied_and_kept(tmp_path, family, options):
    (stock := with_peft(tiny_model(family), **options)).save_pretrained(tmp_path / "theirs")
    assert not torch.allclose(logits_of(stock), logits_of(tiny_model(family)), atol=1e-3)
    model = load_adapters(tmp_path / "theirs", tiny_model(family))
    assert_same_logits(model, stock)
    export_adapters(model, tmp_path / "ours")
    assert_same_logits(peft_loads(tmp_path / "ours", tiny_model(family)), stock)
    save_adapters(tmp_path / "file", model)
    for saved in ("ours", "file"):
        assert_same_logits(load_adapters(tmp_path / saved, tiny_model(family)), stock)


def test_dropout_acts_in_training(tmp_path):
    stock = with_peft(tiny_model("qwen3_moe"), target_modules=["q_proj"], lora_dropout=0.5)
    stock.save_pretrained(tmp_path)
    logits = []
    for model in (load_adapters(tmp_path, tiny_model("qwen3_moe")), stock):
        torch.manual_seed(0)
        logits.append({"logits": model.train()(IDS).logits})
    assert_match(*logits)
    assert not torch.allclose(logits[0]["logits"], logits_of(stock), atol=1e-3)


def test_adapters_of_a_multimodal_model_load_into_its_language_model(tmp_path):
    text = tiny_family_config("qwen3_5_moe").get_text_config().to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision | {"num_position_embeddings": 4})
    whole, alone = randomize(transformers.AutoModelForImageTextToText.from_config(config)), tiny_family("qwen3_5_moe")
    alone.load_state_dict({k.replace("language_model.", ""): v for k, v in whole.state_dict().items()}, strict=False)
    whole = with_peft(whole, target_modules=["q_proj"], target_parameters=EXPERTS)
    whole.save_pretrained(tmp_path)
    assert_same_logits(load_adapters(tmp_path, alone), whole, tolerance=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"lora_bias": True}, "lora_bias is True"),
        ({"fan_in_fan_out": True}, "fan_in_fan_out is True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication is"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices is"),
        ({"a_later_variant": {"size": 1}}, "a_later_variant is"),
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"r": "2"}, "r is '2'"),
        ({"rank_pattern": {"q_proj": 0}}, "rank_pattern is 0"),
        ({"lora_dropout": 0.1}, "lora_dropout is 0.1, which cannot be applied to .*experts"),
        ({"r": 3}, r"lora_A.weight has shape \[16, 48\] in .* but \[24, 48\]"),
        ({"target_modules": "("}, "target_modules in .* is no regular expression"),
        ({"target_modules": ["q_proj"]}, r"holds .*k_proj\.lora_A"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens cannot have an adapter"),
        ({"target_parameters": ["q_norm.weight"]}, "q_norm cannot have an adapter"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head.weight"),
    ],
)
def test_what_we_would_not_compute_is_refused_by_name(tmp_path, settings, message):
    export_adapters(_ours(), tmp_path)
    _edit(tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        load_adapters(tmp_path, model := tiny_model("qwen3_moe"))
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_equal(weights_of(model), weights_of(tiny_model("qwen3_moe")))


def test_adapters_for_another_model_are_refused(tmp_path):
    with_peft(tiny_model("qwen3_moe"), target_modules=["q_proj"], target_parameters=EXPERTS).save_pretrained(tmp_path)
    for model, message in [
        (tiny_model("qwen3_moe", num_hidden_layers=3), r"lacks .*layers\.2\."),
        (tiny_model("qwen3_moe", num_hidden_layers=1), r"holds .*layers\.1\."),
        (tiny_model("qwen3_moe", num_experts=4), "experts.base_layer.lora_A.weight has shape"),
        (add_lora(tiny_model("qwen3_moe"), 2), "has rank 2 and alpha 3.0"),
        (add_lora(tiny_model("qwen3_moe"), 2, alpha=3, targets="all"), r"lacks .*k_proj\.lora\.a"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_adapters(tmp_path, model)


def test_a_copy_of_a_tied_weight_must_stay_tied(tmp_path):
    tied = functools.partial(tiny_model, "granitemoe", tie_word_embeddings=True)
    with_peft(tied(), target_modules=["q_proj"], modules_to_save=["lm_head"]).save_pretrained(tmp_path / "apart")
    with pytest.raises(ValueError, match=r"a new lm_head\.weight, which the model ties to model\.embed_tokens"):
        load_adapters(tmp_path / "apart", tied())
    stock = with_peft(tied(), target_modules=["q_proj"], modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    stock.save_pretrained(tmp_path / "tied")
    assert_same_logits(model := load_adapters(tmp_path / "tied", tied()), stock)
    export_adapters(model, tmp_path / "ours")
    assert_same_logits(peft_loads(tmp_path / "ours", tied()), stock)
    assert_same_logits(load_adapters(tmp_path / "ours", tied()), stock)


def _with_head(folder):
    stock = with_peft(tiny_model("qwen3_moe"), target_modules=["q_proj"], modules_to_save=["lm_head"])
    stock.save_pretrained(folder)
    return stock


def test_a_copy_of_the_model_exports_the_weights_that_were_loaded(tmp_path):
    stock = _with_head(tmp_path / "theirs")
    export_adapters(copy.deepcopy(load_adapters(tmp_path / "theirs", tiny_model("qwen3_moe"))), tmp_path / "ours")
    assert_same_logits(peft_loads(tmp_path / "ours", tiny_model("qwen3_moe")), stock)


def test_adapters_are_refused_on_the_weights_that_others_brought(tmp_path):
    stock = _with_head(tmp_path / "first")
    with_peft(tiny_model("qwen3_moe"), target_modules=["q_proj"]).save_pretrained(tmp_path / "second")
    model = load_adapters(tmp_path / "first", tiny_model("qwen3_moe"))
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight, which adapters that were loaded earlier replaced"):
        load_adapters(tmp_path / "second", model)
    assert_same_logits(load_adapters(tmp_path / "first", model), stock)


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_a_tied_weight_that_was_loaded_as_the_head_is_exported(tmp_path):
    tied = functools.partial(tiny_model, "granitemoe", tie_word_embeddings=True)
    stock = with_peft(tied(), target_modules=["lm_head"])
    stock.get_input_embeddings().weight.data.mul_(2)
    stock.save_pretrained(tmp_path / "theirs")
    export_adapters(load_adapters(tmp_path / "theirs", tied()), tmp_path / "ours")
    assert_same_logits(peft_loads(tmp_path / "ours", tied()), stock)


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_a_config_that_still_says_all_linear(tmp_path, family):
    with_peft(tiny_model(family), target_modules="all-linear").save_pretrained(tmp_path)
    _edit(tmp_path, target_modules="all-linear")
    assert_same_logits(load_adapters(tmp_path, tiny_model(family)), peft_loads(tmp_path, tiny_model(family)))


def test_all_linear_that_stands_for_experts_is_refused_by_name(tmp_path):
    with_peft(tiny_model("qwen3_moe"), target_modules="all-linear").save_pretrained(tmp_path)
    _edit(tmp_path, target_modules="all-linear", target_parameters=None, rank_pattern={}, alpha_pattern={})
    with pytest.raises(ValueError, match=r"'all-linear' .* load it with PEFT"):
        load_adapters(tmp_path, tiny_model("qwen3_moe"))


def test_bad_folders_are_named(tmp_path):
    load = functools.partial(load_adapters, tmp_path, tiny_model("qwen3_moe"))
    with pytest.raises(FileNotFoundError, match=f"has no {CONFIG}"):
        load()
    export_adapters(_ours(), tmp_path)
    file = tmp_path / WEIGHTS
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    flip(file, 8 * (file.stat().st_size - 4))
    with pytest.raises(ValueError, match="is damaged"):
        load()
    for changed, header, message in [
        ({min(tensors): tensors[min(tensors)] * torch.nan}, {}, "does not hold finite floats"),
        ({"base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight": torch.ones(2, 32)}, {}, "converts"),
        ({}, {"ep_moe_version": "2"}, "format version 2"),
    ]:
        save_file(tensors | changed, file, header)
        with pytest.raises(ValueError, match=message):
            load()
    file.unlink()
    torch.save(Touches(tmp_path / "ran"), file.with_suffix(".bin"))
    with pytest.raises(ValueError, match="is a pickle"):
        load()
    assert not (tmp_path / "ran").exists()


def test_what_else_was_trained_is_exported(tmp_path):
    model = _ours("deepseek_v3")
    export_adapters(model, tmp_path)
    assert all(".lora_" in key for key in load_file(tmp_path / WEIGHTS))
    layer = model.model.layers[-1]
    for parameter in (model.lm_head.weight, layer.self_attn.o_proj.weight, layer.mlp.experts.down_proj):
        parameter.requires_grad_().data *= 1.5
    layer.mlp.gate.e_score_correction_bias += torch.linspace(0, 1, 8)
    export_adapters(model, tmp_path)
    assert json.loads((tmp_path / CONFIG).read_text())["modules_to_save"] == ["lm_head"]
    assert_same_logits(peft_loads(tmp_path, tiny_model("deepseek_v3")), model)
    assert_equal(load_adapters(tmp_path, tiny_model("deepseek_v3")).state_dict(), model.state_dict())


def test_the_folder_names_its_base_model(tmp_path):
    tiny_model("granitemoe").save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    export_adapters(fill_adapters(add_lora(model, 2, targets="all")), tmp_path / "adapters")
    for auto in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert_same_logits(auto.from_pretrained(tmp_path / "adapters"), model)


def test_transformers_loads_a_tied_weight_that_was_trained(tmp_path):
    tiny_model("granitemoe", tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    model = add_lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), 2, targets="all")
    model.get_input_embeddings().weight.requires_grad_().data *= 2
    export_adapters(fill_adapters(model), tmp_path / "adapters")
    for auto in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert_same_logits(auto.from_pretrained(tmp_path / "adapters"), model)


def test_a_model_of_our_own_layers(tmp_path):
    export_adapters(model := fill_adapters(add_lora(Net(), 2, targets="all")), tmp_path)
    assert_equal(weights_of(load_adapters(tmp_path, Net())), weights_of(model))


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize("targets", ["experts", "all"])
def test_pefts_adapters_beside_ours(tmp_path, ours_first, targets):
    ours = functools.partial(add_lora, rank=3, targets=targets)
    theirs = functools.partial(with_peft, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    model = fill_adapters(
        theirs(ours(tiny_model("qwen3_moe"))) if ours_first else ours(theirs(tiny_model("qwen3_moe")))
    )
    model(IDS, labels=IDS).loss.backward()
    trained = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert trained == {name for name, _ in model.named_parameters() if "lora" in name or "modules_to_save" in name}
    assert len(trained) == 2 * (4 + 4 + 8 * (targets == "all")) + 1
    export_adapters(model, tmp_path / "adapters")
    assert_same_logits(peft_loads(tmp_path / "adapters", tiny_model("qwen3_moe")), model)
    export_pretrained(model, tmp_path / "merged")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), model)
    save_adapters(tmp_path / "file", model)
    assert_same_logits(load_adapters(tmp_path / "file", theirs(tiny_model("qwen3_moe"))), model)


def test_ours_still_train_after_transformers_add_adapter():
    model = _ours(targets="experts")
    model.model.layers[0].mlp.experts.requires_grad_(False)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert [layer.mlp.experts.lora.down_b.requires_grad for layer in model.model.layers] == [False, True]


def test_what_cannot_be_exported_is_refused(tmp_path):
    broken = _ours()
    broken.model.layers[0].self_attn.q_proj.lora.b.data[0] = torch.nan
    dora = with_peft(_ours(), target_modules=["q_proj"], use_dora=True)
    prompted = peft.get_peft_model(_ours(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    export_adapters(_ours(), tmp_path)
    before = contents(tmp_path)
    for model, message in [
        (tiny_model("qwen3_moe"), "has no adapters"),
        (broken, r"q_proj\.lora\.b holds NaN"),
        (dora, "DoRA is one of several"),
        (with_peft(_ours(targets="experts"), target_modules=["q_proj"], use_dora=True), "no plain LoRA"),
        (prompted, "prompt_encoder.* has no place"),
    ]:
        with pytest.raises(ValueError, match=message):
            export_adapters(model, tmp_path)
    assert contents(tmp_path) == before
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="holds a model"):
        export_adapters(_ours(), tmp_path / "model")


def test_the_users_files_stay(tmp_path):
    with_peft(tiny_model("qwen3_moe"), target_modules=["q_proj"]).save_pretrained(tmp_path)
    theirs = contents(tmp_path)
    for rank in (1, 2):
        export_adapters(_ours(rank=rank), tmp_path)
    assert [contents(path) for path in tmp_path.glob("replaced-*")] == [{key: theirs[key] for key in (CONFIG, WEIGHTS)}]
    assert (tmp_path / "README.md").read_bytes() == theirs["README.md"]
    assert_same_logits(load_adapters(tmp_path, tiny_model("qwen3_moe")), _ours())


def _copy_at_each_operation(root):
    model, copies, busy = add_lora(Net(), 3), [], []

    def copy(needs_room):
        if not busy:
            busy.append(True)
            copies.append(shutil.copytree(root / "out", root / f"killed-{len(copies):03}", symlinks=True))
            busy.clear()

    at_each_file_operation(copy)
    export_adapters(model, root / "out")


def test_at_every_moment_the_folder_holds_whole_adapters(tmp_path):
    export_adapters(old := add_lora(Net(), 2), tmp_path / "out")
    (result,) = run_processes([functools.partial(_copy_at_each_operation, tmp_path)], as_ranks=False)
    assert result.returncode == 0, result.stderr
    ranks = []
    for folder in sorted(tmp_path.glob("killed-*")):
        ranks.append(load_adapters(folder, Net()).blocks[0].moe.experts.lora.rank)
        export_adapters(old, folder)
        assert sorted(path.name for path in folder.iterdir() if not path.is_symlink()) == [CONFIG, WEIGHTS]
    assert ranks == sorted(ranks) and set(ranks) == {2, 3}


def test_version_1_opens():
    moe = fixture_layer()
    moe.shared = nn.Linear(2, 2)
    load_adapters(FIXTURES / "adapter-export-v1", moe)
    assert (moe.experts.lora.down_b.flatten().tolist(), moe.shared.lora.b.tolist()) == ([*range(8)], [[5], [6]])
    assert moe.shared.lora.scale == 2
