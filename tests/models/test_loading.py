"""The forms that weights come in, from files and from a model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import ep_moe
from ep_moe import Engine
from tests.marks import slow_on_cpu
from tests.models.tiny import FAMILIES, GREEDY, SIMILAR, assert_greedy, engine_of, model_of, prompts_of, shared_model
from tests.tiny_models import randomize

pytestmark = pytest.mark.usefixtures("poisoned")


def assert_runs_as(engine, model):
    assert_greedy(model, prompts_of(2), engine.generate(prompts_of(2), GREEDY))


def rewritten(folder, target, change):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, target / "model.safetensors")
    return target


@pytest.mark.parametrize("family", ["granitemoe", "mixtral", "deepseek_v3"])
def test_shards_with_fused_experts(tmp_path, device, family):
    shared_model(family).save_pretrained(tmp_path, max_shard_size="60KB", save_original_format=False)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 2
    assert any(name.endswith("experts.gate_up_proj") for name in files)
    assert_runs_as(engine_of(tmp_path, device), shared_model(family))


def test_the_checkpoints_dtype_is_the_default_but_the_selection_bias_stays_exact(tmp_path):
    model = model_of("deepseek_v3")
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    model.bfloat16().model.layers[1].mlp.gate.e_score_correction_bias = bias
    model.save_pretrained(tmp_path)
    gate = Engine.from_pretrained(tmp_path)._model.layers[1].mlp.gate
    assert gate.weight.dtype == torch.bfloat16
    assert torch.equal(gate.e_score_correction_bias.cpu(), bias)


def test_a_draft_layer_and_stored_rope_tables_are_skipped(folder_of, tmp_path, device):
    extra = {
        "model.layers.3.eh_proj.weight": torch.ones(2),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2),
    }
    folder = rewritten(folder_of("deepseek_v3"), tmp_path, lambda tensors: tensors.update(extra))
    assert_runs_as(engine_of(folder, device), shared_model("deepseek_v3"))


def test_a_stored_head_wins_over_a_config_that_ties_it(folder_of, tmp_path, device):
    model = model_of("granitemoe")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))
    head = {"lm_head.weight": model.lm_head.weight.detach()}
    assert_runs_as(engine_of(rewritten(folder_of("granitemoe"), tmp_path, lambda t: t.update(head)), device), model)


EXPERT = "model.layers.1.block_sparse_moe.experts.7.w3.weight"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        (EXPERT, None, "lacks"),
        ("model.layers.0.self_attn.k_proj.weight", None, "lacks"),
        ("lm_head.weight", None, "lacks"),
        (EXPERT, torch.ones(1, 48), r"has shape \[1, 48\]"),
        (EXPERT, torch.ones(40, 48).to(torch.float8_e4m3fn), "has dtype F8_E4M3"),
        (EXPERT.replace("7", "8"), torch.ones(40, 48), "does not have"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(48), "does not have"),
        ("model.layers.2.input_layernorm.weight", torch.ones(48), "does not have"),
        ("model.layers.0.mlp.gate.weight", torch.ones(8, 48), "twice"),
    ],
)
def test_a_wrong_tensor_is_named(folder_of, tmp_path, name, value, cause):
    def change(tensors):
        return tensors.pop(name) if value is None else tensors.update({name: value})

    with pytest.raises(ValueError, match=cause) as raised:
        Engine.from_pretrained(rewritten(folder_of("mixtral"), tmp_path, change))
    assert name in str(raised.value)


def test_an_export_with_a_flipped_bit_is_refused(tmp_path):
    ep_moe.export_pretrained(shared_model("olmoe"), tmp_path)
    shard = min(tmp_path.glob("*.safetensors"))
    content = shard.read_bytes()
    shard.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    with pytest.raises(ValueError, match=f"{shard.name}' has changed"):
        Engine.from_pretrained(tmp_path)


def test_files_that_cannot_be_read(folder_of, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        Engine.from_pretrained(tmp_path)
    weights = shutil.copytree(folder_of("olmoe"), tmp_path, dirs_exist_ok=True) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"model\.safetensors' is truncated.*ends inside model\.norm\.weight"):
        Engine.from_pretrained(tmp_path)
    weights.unlink()
    torch.save(shared_model("olmoe").state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickled weights are not read"):
        Engine.from_pretrained(tmp_path)


@pytest.mark.parametrize("family", [slow_on_cpu(family) if family in SIMILAR else family for family in FAMILIES])
def test_update_weights_forgets_the_old_prefixes(folder_of, device, family):
    engine, model = engine_of(folder_of(family), device), randomize(model_of(family), seed=1)
    engine.generate(prompts_of(2), GREEDY)
    addresses = [weight.data_ptr() for weight in engine._model.parameters()]
    engine.update_weights(model)
    assert addresses == [weight.data_ptr() for weight in engine._model.parameters()]
    assert_runs_as(engine, model)


def test_update_weights_takes_adapters(folder_of, device):
    engine, model = engine_of(folder_of("olmoe"), device), randomize(ep_moe.add_lora(model_of("olmoe"), 2, alpha=9))
    engine.update_weights(torch.compile(model))
    assert_runs_as(engine, model)


def test_a_merge_keeps_an_update_that_is_small_for_16_bits(folder_of, device):
    engine, model = (
        engine_of(folder_of("deepseek_v3"), device, dtype=torch.bfloat16),
        model_of("deepseek_v3").bfloat16(),
    )
    layers = ep_moe.add_lora(model, 2, alpha=2, targets=["kv_b_proj"]).model.layers
    for adapter in (each for each in model.parameters() if each.requires_grad):
        adapter.data.fill_(2**-7)  # adds 2^-13 to weights of about 2^-3, which lie 2^-10 apart
    engine.update_weights(model)
    ours, theirs = ([layer.self_attn.kv_b_proj.weight for layer in each] for each in (engine._model.layers, layers))
    assert (torch.cat(ours).cpu().double() - torch.cat(theirs)).mean().item() == pytest.approx(2**-13, rel=0.1)


def test_a_refused_update_changes_nothing(folder_of, device):
    engine = engine_of(folder_of("granitemoe"), device)
    weights = randomize(model_of("granitemoe"), seed=1).state_dict()
    for changes, cause in [
        ({"model.norm.weight": torch.ones(1)}, "model.norm.weight has shape"),
        ({"model.norm.weight": torch.ones(48, device="meta")}, "model.norm.weight"),
        ({"lm_head.weight": weights["lm_head.weight"] + 1}, "ties them"),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.update_weights(weights | changes)
    with pytest.raises(TypeError, match="expected a model"):
        engine.update_weights("folder")
    assert_runs_as(engine, shared_model("granitemoe"))
