"""From transformers' folders to a split model and back."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh

import ep_moe
from ep_moe.training import pretrained
from tests.marks import slow_on_cpu
from tests.stand_in_hub import NAME, connect
from tests.tiny_models import FAMILIES, randomize, tiny_config, tiny_model
from tests.training.export.folders import rewrite, save_multimodal, settings, stored
from tests.training.models import (
    adamw,
    assert_equal,
    assert_match,
    batch,
    fill_adapters,
    gradients_of,
    mean_loss,
    own_loss,
    weights_of,
)

V4 = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 8,
    "head_dim": 64,
    "q_lora_rank": 8,
    "o_lora_rank": 8,
    "o_groups": 2,
}


def _round_trip(device, family, ep_size, tied, folder):
    stock = tiny_model(family, tie_word_embeddings=tied).train()
    model = ep_moe.from_pretrained(folder / "in", ep_size=ep_size)
    assert_equal(weights_of(model), weights_of(stock))
    own_loss(model, device).backward()
    mean_loss(stock, dist.get_world_size()).backward()
    assert_match(gradients_of(model), gradients_of(stock))
    ep_moe.export_pretrained(model, folder / "out")


@pytest.mark.parametrize(
    ("world", "ep_size", "tied", "family"),
    [
        (4, 2, True, "gpt_oss"),
        *(slow_on_cpu(4, 2, True, family) for family in FAMILIES if family != "gpt_oss"),
        (2, 2, False, "qwen3_moe"),
        *(slow_on_cpu(2, 2, False, family) for family in FAMILIES if family != "qwen3_moe"),
    ],
)
def test_load_train_and_export(run_ranks, tmp_path, family, world, ep_size, tied):
    tiny_model(family, tie_word_embeddings=tied).save_pretrained(
        tmp_path / "in", max_shard_size="200KB" if tied else "1GB"
    )
    tiny_model("granitemoe").save_pretrained(tmp_path / "out")  # an older export, which must not survive
    run_ranks(world, _round_trip, family, ep_size, tied, tmp_path)
    assert_equal(stored(tmp_path / "out"), stored(tmp_path / "in"))
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads(
        (tmp_path / "in/config.json").read_text()
    )


def _export_fresh(device, folder):
    ep_moe.export_pretrained(ep_moe.parallelize(tiny_model("deepseek_v4", **V4)), folder)


def test_a_family_that_renames_tensors_outside_its_layers(run_ranks, tmp_path):
    tiny_model("deepseek_v4", **V4).save_pretrained(tmp_path / "stock")
    run_ranks(2, _export_fresh, tmp_path / "ours")
    assert_equal(stored(tmp_path / "ours"), stored(tmp_path / "stock"))


def _values_read(device, folder):
    read, real = [], pretrained.match_sources

    class Counting:
        def __init__(self, part):
            self.part, self.get_shape, self.get_dtype = part, part.get_shape, part.get_dtype

        def __getitem__(self, index):
            read.append(self.part[index].numel())
            return self.part[index]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            pretrained, "match_sources", lambda m, stored: real(m, {k: Counting(v) for k, v in stored.items()})
        )
        model = ep_moe.from_pretrained(folder, ep_size=2)
    assert sum(read) == sum(parameter.to_local().numel() for parameter in model.parameters())


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])  # experts stored one by one, and fused
def test_each_rank_reads_only_its_own_shard(run_ranks, tmp_path, family):
    tiny_model(family).save_pretrained(tmp_path)
    run_ranks(4, _values_read, tmp_path)


def _in_bf16(device, folder):
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    model = ep_moe.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
    assert {key: t.dtype for key, t in model.state_dict().items()} == {
        key: t.dtype for key, t in stock.state_dict().items()
    }
    assert model.config._attn_implementation == "eager"
    loss = own_loss(model, device)
    loss.backward()
    adamw(model.parameters(), foreach=True).step()
    assert loss.item() == pytest.approx(own_loss(stock, "cpu").item(), rel=2e-2)


def test_tensors_that_a_family_keeps_in_fp32(run_ranks, tmp_path):
    tiny_model("deepseek_v3").save_pretrained(tmp_path)
    run_ranks(2, _in_bf16, tmp_path)


def _lora(device, family, before, folder):
    whole = fill_adapters(ep_moe.add_lora(tiny_model(family).train(), 3, alpha=5))
    if before:
        model = ep_moe.parallelize(ep_moe.add_lora(tiny_model(family).train(), 3, alpha=5), ep_size=2)
    else:
        model = ep_moe.add_lora(ep_moe.parallelize(tiny_model(family).train(), ep_size=2), 3, alpha=5)
    own_loss(fill_adapters(model), device).backward()
    mean_loss(whole, dist.get_world_size()).backward()
    assert_match(gradients_of(model), gradients_of(whole))
    ep_moe.save_adapters(folder / "adapters", model)
    assert_equal(
        weights_of(ep_moe.load_adapters(folder / "adapters", ep_moe.parallelize(tiny_model(family)))), weights_of(whole)
    )
    ep_moe.export_pretrained(model, folder)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    assert_match({"logits": stock(batch(0)).logits}, {"logits": whole(batch(0)).logits})


@pytest.mark.parametrize(
    ("world", "family", "before"), [(2, "qwen3_moe", False), (4, "gpt_oss", False), slow_on_cpu(4, "granitemoe", True)]
)
def test_adapters_train_save_and_merge(run_ranks, tmp_path, world, family, before):
    run_ranks(world, _lora, family, before, tmp_path)


def _fresh(device, family, ep_size):
    torch.manual_seed(dist.get_rank())
    model = ep_moe.from_config(tiny_config(family, tie_word_embeddings=True, pad_token_id=3), ep_size=ep_size)
    weights, stock = weights_of(model), transformers.AutoModelForCausalLM.from_config(model.config)
    for name, expected in stock.named_parameters():
        if expected.numel() > 100 or expected.std() == 0:
            assert weights[name].norm().item() == pytest.approx(expected.norm().item(), rel=0.2), name
        expected.data.copy_(weights[name])
    assert not weights["model.embed_tokens.weight"][3].any()
    assert own_loss(model, device).item() == pytest.approx(own_loss(stock, "cpu").item(), rel=1e-5)
    return {name: weight.flatten()[-50:].tolist() for name, weight in weights.items()}


@pytest.mark.parametrize("family", ["deepseek_v3", slow_on_cpu("gpt_oss")])
def test_fresh_weights_are_the_same_at_every_world_size(run_ranks, family):
    assert run_ranks(1, _fresh, family, 1)[0] == run_ranks(4, _fresh, family, 2)[3]


def _refused(device, folder, error, message, options):
    with pytest.raises(error, match=message):
        ep_moe.from_pretrained(folder, **options)


def test_a_broken_folder_is_refused_by_name(run_ranks, tmp_path):
    def refused(message, error=ValueError, **options):
        run_ranks(2, _refused, tmp_path, error, message, options)

    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    file, good = tmp_path / "model.safetensors", stored(tmp_path)
    refused("no setting 'typo'", TypeError, typo=1)
    expert = "model.layers.1.mlp.experts.5.down_proj.weight"
    for changes, message in [
        ({"model.norm.weight": None}, r"lacks model\.norm\.weight"),
        ({expert.replace("5", "7"): None}, r"layers\.1\.mlp\.experts\.down_proj has shape \[7, 48, 32\]"),
        ({expert: None}, r"experts\.6\.down_proj\.weight where expert 5 should be"),
        ({expert: torch.zeros(2, 2)}, r"parts of model\.layers\.1\.mlp\.experts\.down_proj do not fit"),
        ({expert: good[expert].to(torch.float8_e4m3fn)}, "quantised"),
    ]:
        save_file({key: tensor for key, tensor in (good | changes).items() if tensor is not None}, file)
        refused(message)
    file.write_bytes(file.read_bytes()[:-9])
    refused(r"model\.safetensors' is truncated")
    file.unlink()
    refused("has neither", FileNotFoundError)


def _stored_head(device, differs, folder):
    stock, model = transformers.AutoModelForCausalLM.from_pretrained(folder), ep_moe.from_pretrained(folder)
    assert ("lm_head.weight" in weights_of(stock)) == differs
    assert_equal(weights_of(model), weights_of(stock))
    assert own_loss(model, device).item() == pytest.approx(own_loss(stock, "cpu").item(), rel=1e-5)
    for name, each in (("ours", model), ("stock", ep_moe.parallelize(copy.deepcopy(stock)))):
        ep_moe.export_pretrained(each, folder / name)
        assert_equal(weights_of(transformers.AutoModelForCausalLM.from_pretrained(folder / name)), weights_of(stock))
        assert settings(folder / name)["tie_word_embeddings"] != differs


@pytest.mark.parametrize("differs", [True, False])
def test_a_config_that_ties_a_head_which_is_stored_too(run_ranks, tmp_path, differs):
    tiny_model("qwen3_moe", tie_word_embeddings=True).save_pretrained(tmp_path)
    head = stored(tmp_path)["model.embed_tokens.weight"]
    rewrite(tmp_path, {"lm_head.weight": head.flip(0) if differs else head})
    run_ranks(2, _stored_head, differs, tmp_path)


def _different_models(device, folder):
    rank = dist.get_rank()
    for call, message in [
        (lambda: ep_moe.from_pretrained(folder / "ac"[rank]), "on rank 1 differs from"),
        (lambda: ep_moe.from_pretrained(folder / "a", rms_norm_eps=1 + rank / 2), "rms_norm_eps is 1.0 on rank 0"),
        (lambda: ep_moe.from_config(tiny_config("mixtral", rms_norm_eps=1 + rank / 2)), "but 1.5 on rank 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_equal(weights_of(ep_moe.from_pretrained(folder / "ab"[rank])), weights_of(tiny_model("qwen3_moe")))
    own = init_device_mesh(device.type, (2, 1), mesh_dim_names=("model", "ep"))["ep"]
    expected = randomize(tiny_model("qwen3_moe"), seed=rank)
    assert_equal(weights_of(ep_moe.from_pretrained(folder / "ac"[rank], mesh=own)), weights_of(expected))


def test_ranks_that_share_a_model_must_name_the_same(run_ranks, tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        randomize(tiny_model("qwen3_moe"), seed).save_pretrained(tmp_path / name)
    run_ranks(2, _different_models, tmp_path)


def _settings(device, folder):
    for name in ("subfolder", "experts_implementation", "vision_config", "trust_remote_code"):
        with pytest.raises(TypeError, match=name):
            ep_moe.from_pretrained(folder, **{name: "eager"})
    with pytest.raises(TypeError, match="no setting 'typo'"):
        ep_moe.from_pretrained(folder, text_config={"typo": 1})
    with pytest.raises(ValueError, match="revision is 'v2'"):
        ep_moe.from_pretrained(folder, revision="v2")
    options = {"tie_word_embeddings": True, "eos_token_id": 5, "attn_implementation": "eager"}
    model = ep_moe.from_pretrained(folder, rms_norm_eps=0.5, text_config={"attention_dropout": 0.25}, **options)
    assert (model.model.norm.eps, model.config.attention_dropout, model.generation_config.eos_token_id) == (
        0.5,
        0.25,
        5,
    )
    assert (model.config._attn_implementation, model.lm_head.weight.dtype) == ("eager", torch.bfloat16)
    ep_moe.export_pretrained(model, folder / "out")


def test_settings_are_applied_or_refused(run_ranks, tmp_path):
    config = settings(save_multimodal(tmp_path))
    del config["dtype"]  # as published
    (tmp_path / "config.json").write_text(json.dumps(config))
    run_ranks(2, _settings, tmp_path)
    exported = settings(tmp_path / "out")
    assert (exported["text_config"]["rms_norm_eps"], exported["architectures"]) == (0.5, config["architectures"])


def _from_the_hub(device, url, cache, folder):
    with pytest.MonkeyPatch.context() as patch:
        connect(url, cache, patch.setattr)
        try:
            ep_moe.export_pretrained(ep_moe.from_pretrained(NAME), folder)
        except OSError as error:
            return str(error)


def test_one_commit_from_the_hub_or_its_real_error(run_ranks, tmp_path, hub):
    hub.push(save_multimodal(tmp_path / "first"))
    hub.failing["generation_config.json"] = 429
    assert all("429" in error for error in run_ranks(2, _from_the_hub, hub.url, hub.cache, tmp_path / "out"))
    hub.failing.clear()
    save_multimodal(tmp_path / "second", seed=1)
    hub.after_download = lambda *unused: hub.push(tmp_path / "second")
    assert run_ranks(2, _from_the_hub, hub.url, hub.cache, tmp_path / "out") == [None, None]
    assert_equal(stored(tmp_path / "out"), stored(tmp_path / "first"))
    assert (tmp_path / "out/preprocessor_config.json").exists()


def _with_hub_options(device, url, cache, folder):
    with pytest.MonkeyPatch.context() as patch:
        connect(url, cache, patch.setattr)
        for options in ({}, {"token": "secret", "local_files_only": True}):
            with pytest.raises(OSError, match="could not be downloaded"):
                ep_moe.from_pretrained(NAME, **options)
        ep_moe.from_pretrained(NAME, token="secret", cache_dir=folder / "cache")
        model = ep_moe.from_pretrained(NAME, cache_dir=folder / "cache", local_files_only=True)
        ep_moe.export_pretrained(model, folder / "out")


def test_a_private_model_in_a_cache_of_its_own(run_ranks, tmp_path, hub):
    hub.push(save_multimodal(tmp_path / "in"))
    hub.token = "secret"
    run_ranks(2, _with_hub_options, hub.url, hub.cache, tmp_path)
    assert_equal(stored(tmp_path / "out"), stored(tmp_path / "in"))
    assert not list(Path(hub.cache).rglob("*.safetensors"))
