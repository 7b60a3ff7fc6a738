"""What an export holds, in one process."""

import shutil

import pytest
import torch
import transformers

import ep_moe
from ep_moe import add_lora, export_pretrained
from ep_moe._utils.rounding import round_stochastically
from ep_moe.hf import origin
from tests.stand_in_hub import NAME
from tests.tiny_models import END, VOCAB, byte_tokenizer, tiny_model
from tests.training.export.folders import (
    PROCESSOR,
    assert_same_bits,
    rewrite,
    save_multimodal,
    settings,
    share_kept,
    stored,
)
from tests.training.models import assert_match, batch, fill_adapters, loss_of, weights_of

load = transformers.AutoModelForCausalLM.from_pretrained


def test_merging_into_bf16_keeps_twenty_small_steps(tmp_path):
    model = tiny_model("qwen3_moe", moe_intermediate_size=128).bfloat16()
    before = weights_of(model)
    optimizer = torch.optim.AdamW([p for p in add_lora(model, 4).parameters() if p.requires_grad], lr=5e-5)
    for _ in range(20):
        loss_of(model, batch(30)).backward()
        optimizer.step()
        optimizer.zero_grad()
    export_pretrained(model, tmp_path)
    trained, after, exact = weights_of(model), weights_of(load(tmp_path)), {}
    for name in before:
        if ".experts." in name:
            adapter = name.replace("experts.", "experts.lora.").removesuffix("_proj")
            exact[name] = before[name].double() + trained[f"{adapter}_b"].double() @ trained[f"{adapter}_a"].double()
        else:
            assert_same_bits({name: after[name]}, {name: before[name]})
    assert share_kept(before, exact, after) == pytest.approx(1, abs=0.05)
    assert share_kept(before, exact, {name: weight.bfloat16() for name, weight in exact.items()}) < 0.6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrowing_keeps_a_small_update_and_all_else(tmp_path, dtype):
    model = tiny_model("qwen3_moe").to(dtype).float()
    model.lm_head.weight.data[0, :3] = torch.tensor([-0.0, torch.finfo(dtype).max, torch.finfo(dtype).tiny / 4])
    before, generator = weights_of(model), torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data *= 1 + torch.finfo(dtype).eps / 16 * torch.randn(parameter.shape, generator=generator)
    export_pretrained(model, tmp_path, dtype=dtype)
    exact, after = weights_of(model), weights_of(load(tmp_path))
    assert share_kept(before, exact, after) == pytest.approx(1, abs=0.05)
    for name, weight in exact.items():
        gap = torch.finfo(dtype).eps * weight.abs().clamp(min=torch.finfo(dtype).tiny)
        assert ((after[name] - weight).abs() <= gap).all()
        if ".experts." not in name:
            assert_same_bits({name: after[name]}, {name: before[name].to(dtype)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_has_the_right_chances_and_keeps_nan(dtype):
    gap, generator = torch.finfo(dtype).eps, torch.Generator().manual_seed(0)
    exact = torch.tensor([1 + gap / 8, -1 - gap / 8, 2 - gap / 4]).repeat(40_001, 1)
    means = round_stochastically(exact, dtype, generator).double().mean(0)
    assert means.tolist() == pytest.approx(exact[0].tolist(), abs=gap / 100)
    nans = torch.tensor([-1, 2**31 - 1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert round_stochastically(nans.repeat(100), dtype, generator).isnan().all()
    infinite = torch.tensor([torch.inf, -torch.inf]).repeat(100)
    assert torch.equal(round_stochastically(infinite, dtype, generator).float(), infinite)


def test_fresh_adapters_change_no_bit(tmp_path):
    model = tiny_model("gpt_oss").bfloat16()
    model.model.layers[0].mlp.experts.down_proj.data[0] = -0.0
    model.save_pretrained(tmp_path / "in")
    export_pretrained(add_lora(model, 2), tmp_path / "out")
    assert_same_bits(stored(tmp_path / "out"), stored(tmp_path / "in"))


@pytest.mark.parametrize(("value", "message"), [(1e6, "too large for torch.float16"), (torch.nan, "holds NaN")])
def test_weights_that_cannot_be_stored_leave_the_older_export(tmp_path, value, message):
    model = tiny_model("qwen3_moe")
    export_pretrained(model, tmp_path)
    older, model.model.layers[1].mlp.gate.weight.data[0, 0] = stored(tmp_path), value
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.gate\.weight .*{message}"):
        export_pretrained(model, tmp_path, dtype=torch.float16)
    assert_same_bits(stored(tmp_path), older)


def test_the_model_stops_at_the_new_tokens(tmp_path):
    model, prompt = tiny_model("qwen3_moe", eos_token_id=7), [1, 2, 3]
    answer = model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, 3:].tolist()
    expected = answer[: answer.index(answer[3]) + 1]
    export_pretrained(model, tmp_path, tokenizer=byte_tokenizer(), stop_token_ids=[answer[3]])
    assert settings(tmp_path, "generation_config.json")["eos_token_id"] == [7, answer[3], END]
    assert model.generation_config.eos_token_id == 7
    assert load(tmp_path).generate(torch.tensor([prompt]), max_new_tokens=8)[0, 3:].tolist() == expected
    engine = ep_moe.Engine.from_pretrained(tmp_path, device="cpu")
    (completion,) = engine.generate([prompt], ep_moe.SamplingParams(max_tokens=8, temperature=0))
    assert completion.token_ids == expected
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token_id == END
    with pytest.raises(ValueError, match=f"stop token's id is {VOCAB}"):
        export_pretrained(model, tmp_path, stop_token_ids=[VOCAB])


@pytest.fixture
def source(tmp_path):
    return save_multimodal(tmp_path / "source")


def test_what_training_never_loaded_is_carried_over(source, tmp_path):
    model = fill_adapters(add_lora(load(source), 2))
    export_pretrained(model, out := tmp_path / "out")
    before, after = stored(source), stored(out)
    tuned = {key for key in before if key.startswith("model.language_model.") and ".experts." in key}
    assert not any(torch.equal(after.pop(key), before.pop(key)) for key in tuned)
    assert_same_bits(after, before)
    assert settings(out) == settings(source)
    assert (out / "preprocessor_config.json").read_text() == PROCESSOR

    export_pretrained(model, out, dtype=torch.float32)
    whole, report = transformers.AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert (whole.dtype, set(report["missing_keys"])) == (torch.float32, set())
    assert_match({"logits": whole(batch(0)).logits}, {"logits": model.float()(batch(0)).logits}, 1e-2)


def test_a_layer_that_transformers_ignores_is_carried_over(tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path / "in")
    rewrite(tmp_path / "in", {f"model.layers.61.mlp.experts.{n}.up_proj.weight": torch.rand(2, 2) for n in range(2)})
    export_pretrained(load(tmp_path / "in"), tmp_path / "out")
    assert_same_bits(stored(tmp_path / "out"), stored(tmp_path / "in"))


def test_layers_that_were_cut_stay_out(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "in")
    export_pretrained(load(tmp_path / "in", num_hidden_layers=1), tmp_path / "out")
    assert stored(tmp_path / "out").keys() == {key for key in stored(tmp_path / "in") if ".layers.1." not in key}
    assert settings(tmp_path / "out")["num_hidden_layers"] == 1


def test_fresh_weights_take_nothing_from_the_folder_of_their_config(source, tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(source))
    export_pretrained(model, tmp_path / "out")
    assert not [key for key in stored(tmp_path / "out") if "visual" in key or "mtp" in key]
    assert_same_bits(weights_of(load(tmp_path / "out")), weights_of(model))


def test_a_temporary_source_may_go(source, tmp_path):
    copy = shutil.copytree(source, tmp_path / "copy")
    seen, unseen = add_lora(load(copy), 2), load(copy)
    shutil.rmtree(copy)
    export_pretrained(seen, tmp_path / "seen")
    assert_same_bits(stored(tmp_path / "seen"), stored(source))
    with pytest.raises(FileNotFoundError, match="unseen/trained-only"):
        export_pretrained(unseen, tmp_path / "unseen")
    assert_same_bits(weights_of(load(tmp_path / "unseen/trained-only")), weights_of(unseen))


@pytest.mark.parametrize("seen_in_time", [True, False], ids=["adapters first", "source lost first"])
def test_a_large_source_that_has_gone_or_changed(source, tmp_path, seen_in_time, monkeypatch):
    monkeypatch.setattr(origin, "_MAX_KEPT", 0)
    model, out = load(shutil.copytree(source, tmp_path / "copy")), tmp_path / "out"
    if seen_in_time:
        add_lora(model, 2)
    shutil.rmtree(tmp_path / "copy")
    save_multimodal(tmp_path / "copy", seed=1)
    for _ in ("changed", "gone"):
        with pytest.raises(FileNotFoundError, match=r"pass source=.* or carry_over=False.*out/trained-only"):
            export_pretrained(model, out)
        assert [path.name for path in out.iterdir()] == ["trained-only"]
        assert_same_bits(weights_of(load(out / "trained-only")), weights_of(load(source)))
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
    export_pretrained(model, out, source=source)
    assert_same_bits(stored(out), stored(source))
    export_pretrained(model, out, carry_over=False)
    assert settings(out)["architectures"] == ["Qwen3_5MoeForCausalLM"]
    assert not (out / "preprocessor_config.json").exists()
    assert_same_bits(weights_of(load(out)), weights_of(load(source)))


def test_a_source_that_training_loaded_whole_is_not_needed(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "in")
    model, before = load(tmp_path / "in"), stored(tmp_path / "in")
    shutil.rmtree(tmp_path / "in")
    export_pretrained(model, tmp_path / "out")
    assert_same_bits(stored(tmp_path / "out"), before)


def test_exporting_onto_the_source(source):
    byte_tokenizer().save_pretrained(source)
    model, expected = load(source), stored(source)
    for _ in range(2):
        model.lm_head.weight.data = model.lm_head.weight.data * 2
        expected["lm_head.weight"] *= 2
        export_pretrained(model, source)
        assert_same_bits(stored(source), expected)
    assert transformers.AutoTokenizer.from_pretrained(source).eos_token_id == END
    for options in ({"carry_over": False}, {}):
        with pytest.raises(ValueError, match="would lose the base model"):
            export_pretrained(model if options else add_lora(model, 2), source, **options)


def test_the_source_is_the_commit_that_was_loaded(source, tmp_path, hub):
    hub.push(source)
    model = load(NAME)
    hub.push(save_multimodal(tmp_path / "newer", seed=1))
    load(NAME)
    export_pretrained(model, tmp_path / "out")
    assert_same_bits(stored(tmp_path / "out"), stored(source))
    assert (tmp_path / "out/preprocessor_config.json").read_text() == PROCESSOR


def test_a_source_that_was_dequantised(tmp_path):
    pytest.importorskip("accelerate")
    tiny_model("qwen3_moe").bfloat16().save_pretrained(source := tmp_path / "in")
    plain = stored(source)
    packed = {key: (4 * tensor).to(torch.float8_e4m3fn) for key, tensor in plain.items() if ".experts." in key}
    scales = {f"{key}_scale_inv": torch.full([size // 16 for size in t.shape], 0.25) for key, t in packed.items()}
    rewrite(source, packed | scales)
    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    config.save_pretrained(source)
    model = load(source, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    for carry_over in (True, False):
        export_pretrained(model, tmp_path / "out", carry_over=carry_over)
        assert_same_bits(stored(tmp_path / "out"), plain | {key: t.bfloat16() / 4 for key, t in packed.items()})
        assert "quantization_config" not in settings(tmp_path / "out")


def test_a_source_in_mxfp4_that_was_dequantised(tmp_path):
    pytest.importorskip("accelerate")
    tiny_model("gpt_oss", hidden_size=64, intermediate_size=32).bfloat16().save_pretrained(source := tmp_path / "in")
    plain, packed = stored(source), {}
    for key in [key for key in plain if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = plain.pop(key).shape
        packed[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        packed[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)
    (source / "model.safetensors").unlink()
    rewrite(source, plain | packed)
    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(source)
    model = load(source, quantization_config=transformers.Mxfp4Config(dequantize=True))
    export_pretrained(model, tmp_path / "out")
    assert_same_bits(stored(tmp_path / "out"), weights_of(model))
    assert_same_bits(weights_of(load(tmp_path / "out")), weights_of(model))


def test_a_source_is_recognised_after_training_in_plain_transformers(source, tmp_path):
    model, generator = load(source), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data *= 1 + 0.1 * torch.randn(parameter.shape, generator=generator)
    export_pretrained(model, tmp_path / "out")
    before, after = stored(source), stored(tmp_path / "out")
    assert_same_bits(*({key: t for key, t in found.items() if "visual" in key} for found in (after, before)))


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForSequenceClassification"])
def test_a_source_without_a_language_head_does_not_name_the_architecture(tmp_path, auto):
    config = tiny_model("qwen3_moe", tie_word_embeddings=True).config
    getattr(transformers, auto).from_config(config).save_pretrained(tmp_path / "in")
    export_pretrained(model := load(tmp_path / "in"), tmp_path / "out")
    assert settings(tmp_path / "out")["architectures"] == ["Qwen3MoeForCausalLM"]
    assert_same_bits(weights_of(load(tmp_path / "out")), weights_of(model))
