"""transformers' models with their experts split across ranks, against the same models whole and eager."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import ep_moe
from ep_moe import shard_experts
from ep_moe.hf.experts import is_experts
from tests.hf.experts_classes import CLASSES, EXPERTS, assert_same, build, routed_tokens
from tests.marks import slow_on_cpu
from tests.tiny_models import FAMILIES, VOCAB, tiny_model
from tests.training.models import assert_match, gradients_of, mean_loss, own_loss


def _experts_held(model):
    return {module.down_proj.shape[0] for module in model.modules() if is_experts(module)}.pop()


def _own_tokens(device):
    rank = dist.get_rank()
    return torch.randint(VOCAB, (1 + rank, 7 - 3 * rank), generator=torch.Generator().manual_seed(rank)).to(device)


@torch.no_grad()
def _check_logits(device, family):
    sharded = shard_experts(tiny_model(family)).to(device)
    actual, expected = (model(_own_tokens(device)).logits for model in (sharded, tiny_model(family).to(device)))
    assert_same({"logits": actual}, {"logits": expected})
    return _experts_held(sharded)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("world", [2, 3])
def test_logits_match_the_whole_model(run_ranks, world, family):
    assert sorted(run_ranks(world, _check_logits, family)) == {2: [4, 4], 3: [2, 3, 3]}[world]


def _generate(device):
    ids, length = _own_tokens(device), 2 + 3 * dist.get_rank()
    actual = shard_experts(tiny_model("granitemoe")).to(device).generate(ids, max_new_tokens=length, synced_gpus=True)
    return actual.tolist(), tiny_model("granitemoe").to(device).generate(ids, max_new_tokens=length).tolist()


def test_ranks_generate_answers_of_different_lengths(run_ranks):
    for actual, expected in run_ranks(3, _generate):
        assert actual == expected


@torch.no_grad()
def _check_layer(device, name):
    rank = dist.get_rank()
    inputs = routed_tokens(11 * rank, device, seed=rank)  # rank 0 has none
    sharded = shard_experts(torch.nn.ModuleList([build(name)])).to(device)
    out = sharded[0](*inputs)
    assert_same({"out": out}, {"out": build(name).to(device)(*inputs) if rank else inputs[0]})
    return _experts_held(sharded)


@pytest.mark.parametrize("name", [n for n in ("NemotronHExperts", "MuseSparkExperts", "ErgoExperts") if n in CLASSES])
def test_ungated_and_normed_experts(run_ranks, name):
    assert sum(run_ranks(3, _check_layer, name)) == EXPERTS


@torch.no_grad()
def _check_cast(device, name, weight_dtype):
    """The residual stream is fp32, and the experts compute in bf16: by their own dtype, or else by autocast."""
    whole = build(name).bfloat16().float().to(device)
    hidden, ids, weights = routed_tokens(11, device, seed=dist.get_rank())
    hidden = hidden.bfloat16().float()
    (split,) = shard_experts(torch.nn.ModuleList([build(name).bfloat16()])).to(device, weight_dtype)
    with (
        mock.patch.object(split.dispatcher, "run", wraps=split.dispatcher.run) as run,
        torch.autocast(device.type, torch.bfloat16, enabled=weight_dtype == torch.float32),
    ):
        out = split(hidden, ids, weights)
    assert run.call_args.args[1].dtype == torch.bfloat16
    assert out.dtype == torch.float32
    assert_same({"out": out}, {"out": whole(hidden, ids, weights)}, tolerance=2e-2)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", [n for n in ("MixtralExperts", "GptOssExperts", "ErgoExperts") if n in CLASSES])
def test_tokens_are_cast_before_they_are_dispatched(run_ranks, name, weight_dtype):
    run_ranks(2, _check_cast, name, weight_dtype)


@torch.no_grad()
def _check_compiled(device):
    inputs = routed_tokens(11, device, seed=dist.get_rank())
    (split,) = shard_experts(torch.nn.ModuleList([build("GptOssExperts")])).to(device)
    out = torch.compile(split, backend="eager")(*inputs)
    assert_same({"out": out}, {"out": build("GptOssExperts").to(device)(*inputs)})


def test_split_experts_compile(run_ranks):
    run_ranks(2, _check_compiled)


def _under_transformers_own_parallelism(device, folder, ep_size):
    ep_moe.integrations.transformers.register()
    layout = transformers.DistributedConfig(
        fsdp_size=dist.get_world_size(), ep_size=ep_size, ep_implementation="ep_moe"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=layout).train()
    first, second = (layer.mlp.experts.dispatcher for layer in model.model.layers)
    assert first is second and first.world == ep_size
    own_loss(model, device).backward()
    return gradients_of(model)


@pytest.mark.skipif(not find_spec("transformers.distributed.expert_parallel"), reason="transformers has no such choice")
@pytest.mark.parametrize(("family", "world", "ep_size"), [("qwen3_moe", 2, 2), slow_on_cpu("gpt_oss", 4, 2)])
def test_our_dispatch_in_transformers_own_expert_parallelism(run_ranks, tmp_path, family, world, ep_size):
    (stock := tiny_model(family)).save_pretrained(tmp_path)
    mean_loss(stock, world).backward()
    for gradients in run_ranks(world, _under_transformers_own_parallelism, tmp_path, ep_size):
        assert_match(gradients, gradients_of(stock), 1e-4)
