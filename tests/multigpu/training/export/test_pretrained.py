"""Exports and adapter files of models that are split over ranks, by `parallelize` or under DeepSpeed."""

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import ep_moe
from ep_moe.integrations.deepspeed import initialize
from tests.faults import flip
from tests.marks import slow_on_cpu
from tests.tiny_models import tiny_model
from tests.training.export.folders import assert_same_bits, save_multimodal, settings, share_kept, stored
from tests.training.models import adamw, assert_match, fill_adapters, own_loss, weights_of

load = transformers.AutoModelForCausalLM.from_pretrained


def _engine(model, stage=2, lr=1e-2):
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}, "bf16": {"enabled": True}}
    return initialize(model, ep_size=2, config=config, optimizer=lambda groups: torch.optim.AdamW(groups, lr))[0]


def _carry_over(device, how, folder):
    if how == "from_pretrained":
        model = ep_moe.from_pretrained(folder / "in")
    elif how == "in fp32":
        model = ep_moe.from_pretrained(folder / "in", dtype=torch.float32)
    else:
        model = (_engine if how == "deepspeed" else ep_moe.parallelize)(load(folder / "in"))
    ep_moe.export_pretrained(model, folder / "out", dtype=torch.bfloat16 if how == "in fp32" else None)


@pytest.mark.parametrize("how", ["from_pretrained", slow_on_cpu("in fp32"), slow_on_cpu("parallelize"), "deepspeed"])
def test_a_multimodal_checkpoint_comes_back_whole(run_ranks, tmp_path, how):
    if how == "deepspeed":
        pytest.importorskip("deepspeed")
    source = save_multimodal(tmp_path / "in")
    run_ranks(2, _carry_over, how, tmp_path)
    assert_same_bits(stored(tmp_path / "out"), stored(source))
    for name in ("config.json", "preprocessor_config.json"):
        assert settings(tmp_path / "out", name) == settings(source, name)


def _rounded(device, ep_size, folder):
    model = fill_adapters(ep_moe.add_lora(ep_moe.parallelize(tiny_model("gpt_oss"), ep_size=ep_size), 2))
    torch.manual_seed(dist.get_world_size())
    ep_moe.export_pretrained(model, folder, dtype=torch.bfloat16)


def test_rounding_is_the_same_at_every_world_size(run_ranks, tmp_path):
    run_ranks(2, _rounded, 2, tmp_path / "two")
    run_ranks(4, _rounded, 2, tmp_path / "four")
    assert_same_bits(stored(tmp_path / "four"), stored(tmp_path / "two"))
    assert not torch.equal(stored(tmp_path / "two")["lm_head.weight"], tiny_model("gpt_oss").lm_head.weight.bfloat16())


def _small_step(device, stage, folder):
    engine = _engine(tiny_model("qwen3_moe").bfloat16().train(), stage, lr=1e-4)
    engine.backward(own_loss(engine, device))
    engine.step()
    engine.module.model.norm.weight.data.fill_(3)
    ep_moe.export_pretrained(engine, folder / "narrow")
    ep_moe.export_pretrained(engine.module, folder / "exact", dtype=torch.float32)
    with pytest.raises(RuntimeError, match="export_pretrained"):
        engine.save_16bit_model(folder / "half")


@pytest.mark.parametrize("stage", [0, slow_on_cpu(1), 2])
def test_deepspeeds_fp32_weights_are_exported(run_ranks, tmp_path, stage):
    pytest.importorskip("deepspeed")
    run_ranks(4 if stage else 2, _small_step, stage, tmp_path)
    before = weights_of(tiny_model("qwen3_moe").bfloat16())
    exact, narrow = (weights_of(load(tmp_path / name)) for name in ("exact", "narrow"))
    assert (exact.pop("model.norm.weight") == 3).all()
    for name in ("lm_head.weight", "model.layers.1.mlp.experts.down_proj"):
        # Adam's first step is the learning rate, which most of these weights are too coarse to show. Without ZeRO,
        # DeepSpeed has already taken one with no gradient.
        expected = 1e-4 if stage else 1e-4 * (1 + 0.999) ** 0.5 / (1 + 0.9)
        steps = (exact[name] - before[name]).abs().flatten(1).median(1).values
        assert steps.tolist() == pytest.approx([expected] * len(steps), rel=0.05)
    assert share_kept(before, exact, narrow) == pytest.approx(1, abs=0.05)
    assert not (tmp_path / "half").exists()


def _peft(device, before, folder):
    from tests.training.export.test_peft import wrapped

    if before:
        options = {"use_rslora": True, "modules_to_save": ["lm_head"]}
        model = ep_moe.parallelize(wrapped(load(folder / "in"), **options))
        expected = wrapped(load(folder / "in"), **options)
    else:
        model, expected = wrapped(ep_moe.from_pretrained(folder / "in"), size=0), wrapped(load(folder / "in"))
        for ours, theirs in zip(model.parameters(), expected.parameters(), strict=True):
            if theirs.requires_grad:
                ours.data.copy_(theirs)
    ep_moe.export_pretrained(torch.compile(model), folder / "out")
    assert_match(weights_of(load(folder / "out")), weights_of(expected.merge_and_unload()), 1e-6)


@pytest.mark.parametrize("before", [True, False], ids=["before the split", "after it"])
def test_a_split_model_that_peft_wrapped(run_ranks, tmp_path, before):
    pytest.importorskip("peft")
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "in")
    run_ranks(2, _peft, before, tmp_path)


def _train_more_than_adapters(device, backend, folder):
    model = tiny_model("deepseek_v3").bfloat16().train()
    model = ep_moe.add_lora(ep_moe.parallelize(model) if backend == "fsdp" else model, 2)
    model.lm_head.requires_grad_()
    if backend == "fsdp":
        own_loss(model, device).backward()
        adamw(model.parameters()).step()
    else:
        model = _engine(model)
        model.backward(own_loss(model, device))
        model.step()
    ep_moe.update_balance(model)
    ep_moe.save_adapters(folder / "adapters", model.requires_grad_(False))
    ep_moe.export_pretrained(model, folder / "trained", dtype=torch.float32)


@pytest.mark.parametrize("backend", ["fsdp", "deepspeed"])
def test_adapter_files_hold_whatever_else_was_trained(run_ranks, tmp_path, backend):
    if backend == "deepspeed":
        pytest.importorskip("deepspeed")
    run_ranks(2, _train_more_than_adapters, backend, tmp_path)
    base = tiny_model("deepseek_v3").bfloat16().float()
    trained = load(tmp_path / "trained").state_dict()
    for name in ("lm_head.weight", "model.layers.1.mlp.gate.e_score_correction_bias"):
        assert not torch.equal(trained[name], base.state_dict()[name])
    assert not any("self_attn" in name for name in load_file(tmp_path / "adapters"))
    ep_moe.export_pretrained(ep_moe.load_adapters(tmp_path / "adapters", base), tmp_path / "loaded")
    assert_match(load(tmp_path / "loaded").state_dict(), trained, 1e-7)


def _failures(device, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ep_moe.hf.origin._MAX_KEPT", 0)  # as if its other tensors were too large to keep
        model = ep_moe.from_pretrained(folder / "in")
    ep_moe.export_pretrained(model, folder / "out")
    if dist.get_rank() == 0:
        for file in (folder / "out/model-00002-of-00007.safetensors", folder / "in/model.safetensors"):
            flip(file, 8 * file.stat().st_size - 3)
    dist.barrier()
    with pytest.raises(ValueError, match=r"model-00002-of-00007\.safetensors' has changed"):
        ep_moe.from_pretrained(folder / "out")
    with pytest.raises(FileNotFoundError, match=r"mtp\.layers\.0.* is not as it was.*again/trained-only"):
        ep_moe.export_pretrained(model, folder / "again")
    model.model.layers[1].mlp.gate.weight.to_local().data.fill_(torch.nan)
    with pytest.raises(ValueError, match="holds NaN"):
        ep_moe.export_pretrained(model, folder / "again", carry_over=False)


def test_damage_is_named_on_every_rank(run_ranks, tmp_path):
    save_multimodal(tmp_path / "in")
    run_ranks(2, _failures, tmp_path)
