"""Adapters on every layer of a split model, against stock PEFT in one process."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.integrations.deepspeed import initialize
from tests.families import VOCAB, families, inputs_for, tiny_family
from tests.marks import slow_on_cpu
from tests.multigpu.hf.test_families import _assert_same_gradients, _refusal
from tests.training.adapters.oracle import assert_same_logits, peft_loads, with_peft
from tests.training.models import (
    adamw,
    assert_equal,
    assert_match,
    batch,
    build,
    fill_adapters,
    gradients_of,
    mean_loss,
    moved,
    own_loss,
    sgd,
    weights_of,
)

pytest.importorskip("peft")

FP32, BF16 = MixedPrecisionPolicy(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
BF16_TOLERANCE = 0.1  # of one small tensor's gradient, against fp32


def _model():
    """Every token takes every expert, so that bf16 cannot change the routing."""
    return build("deepseek_v3", num_experts_per_tok=8, n_group=1, topk_group=1)


def _add(model, targets="all"):
    return ep_moe.add_lora(model, 2, alpha=1, targets=targets)


def _stock_gradients(model, folder, micro_batches=1):
    """PEFT's gradients for the model's adapters, under our names and in our shapes."""
    import peft

    ep_moe.export_adapters(model, folder)
    stock = peft.PeftModel.from_pretrained(_model(), folder, is_trainable=True).train()
    mean_loss(stock, dist.get_world_size(), micro_batches=micro_batches).backward()
    gradients = {}
    for name, gradient in gradients_of(stock).items():
        path, side = name.removeprefix("base_model.model.").removesuffix(".default.weight").split(".lora_")
        if ".experts" not in path:
            gradients[f"{path}.lora.{side.lower()}"] = gradient
            continue
        name = f"{path.removesuffix('.base_layer')}.lora.{'gate_up' if 'base_layer' in path else 'down'}_{side.lower()}"
        gradients[name] = gradient.view(8, 2, -1) if side == "A" else gradient.view(-1, 2, 8).permute(2, 0, 1)
    return gradients


def _gradients(device, folder, order, ep_size, policy, reentrant, targets):
    options = {"ep_size": ep_size, "mp_policy": policy}
    if order == "before":
        model = ep_moe.parallelize(_add(_model(), targets), **options)
    elif order == "after":
        model = _add(ep_moe.parallelize(_model(), **options), targets)
    else:
        model = _add(ep_moe.from_pretrained(folder / "base", **options), targets)
    if reentrant == "selective":
        enable_activation_checkpointing(model, use_reentrant=False, context_fn=ep_moe.selective_checkpoint_contexts)
    elif reentrant is not None:
        enable_activation_checkpointing(model, use_reentrant=reentrant)
    assert "gated MLP" in ep_moe.fused_parts(fill_adapters(model))
    for micro in range(2):
        ids = batch(dist.get_rank(), 0, micro, device=device)
        (model(ids, labels=ids).loss / 2).backward()
    actual, expected = gradients_of(model), _stock_gradients(model, folder / "adapters", micro_batches=2)
    assert_match(actual, expected, BF16_TOLERANCE if policy == BF16 else 1e-4)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    norm = torch.cat([gradient.flatten() for gradient in actual.values()]).norm().item()
    assert ep_moe.clip_grad_norm_(trained, 1e6).item() == pytest.approx(norm, rel=1e-5)
    for kind in ("foreach", "fused"):
        before, gradients = weights_of(model), gradients_of(model)
        adamw(trained, weight_decay=0, **{kind: True}).step()
        steps = moved({name: before[name] for name in gradients}, weights_of(model))
        assert_match(steps, {name: -1e-2 * grad / (grad.abs() + 1e-4) for name, grad in gradients.items()}, 1e-4)


ROUTERS_AND_HEAD = ("layers", "gate", "lm_head")


@pytest.mark.parametrize(
    ("world", "ep_size", "order", "policy", "reentrant", "targets"),
    [
        slow_on_cpu(1, 1, "before", None, None, "all"),
        (1, 1, "after", None, False, ROUTERS_AND_HEAD),
        (2, 2, "before", None, False, ROUTERS_AND_HEAD),
        slow_on_cpu(2, 2, "after", None, None, ROUTERS_AND_HEAD),
        (2, 1, "loaded", BF16, "selective", "all"),
        slow_on_cpu(2, 2, "loaded", None, True, "all"),
        *(
            slow_on_cpu(world, ep_size, order, policy, reentrant, "all")
            for world, ep_size in [(1, 1), (2, 1), (2, 2), (4, 2)]
            for order in ("before", "after")
            for policy, reentrant in [(FP32, None), (BF16, False), (None, True), (None, "selective")]
        ),
        *(slow_on_cpu(2, 2, order, None, None, ["self_attn"]) for order in ("before", "after")),
    ],
)
def test_gradients_and_steps(run_ranks, tmp_path, world, ep_size, order, policy, reentrant, targets):
    _model().save_pretrained(tmp_path / "base")
    run_ranks(world, _gradients, tmp_path, order, ep_size, policy, reentrant, targets)


def _bf16_base(device, folder, after):
    """The adapters stay in fp32, so a layer holds two dtypes. An evaluation may come before them."""
    model = ep_moe.parallelize(_model().bfloat16() if after else _add(_model().bfloat16()))
    with torch.no_grad():
        own_loss(model, device)
    own_loss(fill_adapters(_add(model) if after else model), device).backward()
    assert {gradient.dtype for gradient in gradients_of(model).values()} == {torch.float32}
    assert_match(gradients_of(model), _stock_gradients(model, folder), BF16_TOLERANCE)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("after", [False, True])
def test_a_bf16_base(run_ranks, tmp_path, after):
    run_ranks(2, _bf16_base, tmp_path, after)


def _start(device, after):
    model = ep_moe.parallelize(_model()) if after else _model()
    torch.manual_seed(0)
    return weights_of(_add(model) if after else ep_moe.parallelize(_add(model)))


def test_one_seed_gives_one_start(run_ranks):
    first, *others = [start for world in (1, 2) for after in (False, True) for start in run_ranks(world, _start, after)]
    for other in others:
        assert_equal(other, first)


def _ranks_differ(device):
    model = ep_moe.parallelize(_model())
    for targets, message in [("experts", "the checksum of the adapters"), (["qkv"], "no such module")]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            _add(model, targets if dist.get_rank() else "all")
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_ranks_that_ask_for_different_adapters_all_raise(run_ranks):
    run_ranks(2, _ranks_differ)


def _step(model, optimizer, device, step):
    optimizer.zero_grad()
    own_loss(model, device, step).backward()
    optimizer.step()


def _save_and_load(device, folder):
    """What was added after the split is replicated, and what was added before it is sharded."""
    first, second = fill_adapters(_add(ep_moe.parallelize(_model()))), ep_moe.parallelize(_add(_model()))
    optimizers = [adamw([p for p in model.parameters() if p.requires_grad]) for model in (first, second)]
    _step(first, optimizers[0], device, 0)
    ep_moe.save_checkpoint(folder / "checkpoint", first, optimizers[0], frozen=False)
    ep_moe.load_checkpoint(folder / "checkpoint", second, optimizers[1])
    assert_equal(weights_of(second), weights_of(first))
    for model, optimizer in zip((first, second), optimizers, strict=True):
        _step(model, optimizer, device, 1)
    assert_match(weights_of(second), weights_of(first))
    with pytest.raises(ValueError, match=r"holds .*lora\.a"):
        ep_moe.load_checkpoint(folder / "checkpoint", ep_moe.parallelize(_add(_model(), "experts")))

    ep_moe.save_adapters(folder / "file", first)
    ep_moe.export_adapters(first, folder / "peft")
    for saved in ("file", "peft"):
        loaded = ep_moe.load_adapters(folder / saved, ep_moe.parallelize(_model(), ep_size=1))
        assert_equal(weights_of(loaded), weights_of(first))
    ep_moe.export_pretrained(first, folder / "merged")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(folder / "merged"), first)


def test_checkpoints_files_and_exports(run_ranks, tmp_path):
    run_ranks(2, _save_and_load, tmp_path)


def _loaded_before_the_split(device, folder):
    stock = with_peft(_model(), target_modules=["o_proj"], modules_to_save=["lm_head"])
    stock.save_pretrained(theirs := folder / f"theirs-{dist.get_rank()}")
    model = ep_moe.parallelize(ep_moe.load_adapters(theirs, _model()))
    ep_moe.export_adapters(model, folder / "peft")
    ep_moe.save_adapters(folder / "file", model)
    assert_same_logits(peft_loads(folder / "peft", _model()), stock)
    assert_same_logits(ep_moe.load_adapters(folder / "file", _model()), stock)


def test_a_head_that_was_loaded_before_the_split_is_saved(run_ranks, tmp_path):
    run_ranks(2, _loaded_before_the_split, tmp_path)


def _linear_router(device):
    """As Jamba's is in transformers 5.17."""

    def adapted(model):
        return fill_adapters(_add(model, ["router"]))

    assert_same_logits(ep_moe.parallelize(adapted(tiny_family("jamba"))), adapted(tiny_family("jamba")), tolerance=1e-4)


def test_an_adapter_on_a_router_that_is_a_linear(run_ranks):
    run_ranks(1, _linear_router)


def _beside_peft(device, folder, order):
    steps = {"p": lambda m: with_peft(m, target_modules=["q_b_proj", "o_proj"]), "o": _add, "s": ep_moe.parallelize}
    model, whole = _model(), steps["o"](steps["p"](_model()))
    for step in order:
        model = steps[step](model)
    ep_moe.save_adapters(folder / "file", fill_adapters(model))
    ep_moe.load_adapters(folder / "file", whole)
    own_loss(model, device).backward()
    mean_loss(whole, 2).backward()
    assert_match(gradients_of(model), gradients_of(whole), 1e-4)
    assert {"a", "down_b", "weight"} <= {name.rpartition(".")[2] for name in gradients_of(model)}
    sgd([parameter for parameter in model.parameters() if parameter.requires_grad]).step()
    ep_moe.export_adapters(model, folder / "peft")
    assert_same_logits(peft_loads(folder / "peft", _model()), model, tolerance=1e-4)


@pytest.mark.parametrize("order", ["sop", *map(slow_on_cpu, ["pso", "spo", "osp", "ops", "pos"])])
def test_beside_pefts_adapters_in_any_order(run_ranks, tmp_path, order):
    """Of the split, ours and PEFT's."""
    run_ranks(2, _beside_peft, tmp_path, order)


def _under_deepspeed(device, folder, stage):
    from deepspeed.utils import safe_get_full_grad

    def start(model):
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
        return initialize(model, ep_size=2, config=config | {"zero_allow_untested_optimizer": True}, optimizer=adamw)[0]

    engine = start(model := fill_adapters(_add(_model())))
    expected, held = _stock_gradients(engine, folder / "peft"), model.model.layers[-1].mlp.experts.dispatcher
    engine.backward(own_loss(engine, device))
    actual = {name: safe_get_full_grad(p).cpu() for name, p in model.named_parameters() if p.requires_grad}
    assert_match(actual, {k: g[held.local_experts] if ".experts." in k else g for k, g in expected.items()}, 1e-4)
    engine.step()
    engine.save_checkpoint(folder / "checkpoint")
    (second := start(_add(_model()))).load_checkpoint(folder / "checkpoint")
    assert_equal(weights_of(second), weights_of(engine))
    ep_moe.save_adapters(folder / "file", engine)
    ep_moe.export_pretrained(engine, folder / "merged")
    assert_same_logits(ep_moe.load_adapters(folder / "file", _model()), model)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(folder / "merged"), model)


@pytest.mark.parametrize("stage", [slow_on_cpu(0), slow_on_cpu(1), 2])
def test_under_deepspeed(run_ranks, tmp_path, stage):
    run_ranks(2, _under_deepspeed, tmp_path, stage)


def _family(device, family):
    """Against the whole model with the same adapters, which tests/training/adapters compares with merged weights."""

    def loss_of(model, rank):
        ids = batch(rank, device=device) % (VOCAB - 1) + 1
        torch.manual_seed(rank)  # some routers draw numbers in training
        logits = model(**inputs_for(family, ids), use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), ids.flatten().roll(1) % logits.shape[-1])

    def adapted(model):  # larger adapters make MiniMax's gradients sensitive to the last bit of its input
        return fill_adapters(ep_moe.add_lora(model, 2, alpha=0.25, targets="all"))

    whole, model = adapted(tiny_family(family).train().to(device)), tiny_family(family).train()
    if refusal := _refusal(model):
        return refusal
    loss_of(adapted(model), dist.get_rank()).backward()
    ((loss_of(whole, 0) + loss_of(whole, 1)) / 2).backward()
    _assert_same_gradients(model, whole)
    return [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None]


@pytest.mark.slow
@pytest.mark.parametrize("family", families())
def test_the_fused_layers_of_every_family_call_their_adapters(run_ranks, family):
    unused, _ = run_ranks(2, _family, family)
    if isinstance(unused, str):
        pytest.skip(unused)
    assert [name for name in unused if "vision" not in name] == []
