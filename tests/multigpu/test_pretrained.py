"""From transformers' folders to a split model and back."""

import json

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

import ep_moe
from ep_moe.training import pretrained
from tests.marks import slow_on_cpu
from tests.tiny_models import FAMILIES, tiny_config, tiny_model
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


def _stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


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
        *((4, 2, True, family) for family in FAMILIES),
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
    assert_equal(_stored(tmp_path / "out"), _stored(tmp_path / "in"))
    assert json.loads((tmp_path / "out/config.json").read_text()) == json.loads(
        (tmp_path / "in/config.json").read_text()
    )


def _export_fresh(device, folder):
    ep_moe.export_pretrained(ep_moe.parallelize(tiny_model("deepseek_v4", **V4)), folder)


def test_a_family_that_renames_tensors_outside_its_layers(run_ranks, tmp_path):
    tiny_model("deepseek_v4", **V4).save_pretrained(tmp_path / "stock")
    run_ranks(2, _export_fresh, tmp_path / "ours")
    assert_equal(_stored(tmp_path / "ours"), _stored(tmp_path / "stock"))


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
    ("world", "family", "before"), [(2, "qwen3_moe", False), (4, "gpt_oss", False), (4, "granitemoe", True)]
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


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_fresh_weights_are_the_same_at_every_world_size(run_ranks, family):
    assert run_ranks(1, _fresh, family, 1)[0] == run_ranks(4, _fresh, family, 2)[3]


def _refused(device, folder, error, message, options):
    with pytest.raises(error, match=message):
        ep_moe.from_pretrained(folder, **options)


def test_a_broken_folder_is_refused_by_name(run_ranks, tmp_path):
    def refused(message, error=ValueError, **options):
        run_ranks(2, _refused, tmp_path, error, message, options)

    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    file, good = tmp_path / "model.safetensors", {key: tensor.clone() for key, tensor in _stored(tmp_path).items()}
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
