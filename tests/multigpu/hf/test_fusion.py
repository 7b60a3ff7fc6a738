"""The fused loss under FSDP2 and DeepSpeed, which free or move the head's weight around it."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.hf.fusion.logits import DeferredLogits
from ep_moe.integrations import deepspeed
from tests.marks import slow_on_cpu
from tests.tiny_models import tiny_model
from tests.training.models import assert_match, batch, build, gradients_of, moved, weights_of


def _own_loss(model, ids):
    output = model(ids, labels=ids)
    assert getattr(output.logits, "computed", None) is None
    return output.loss


def _logits_alone(model, ids):
    return model(ids, labels=ids).logits.square().mean()


def _weighted_logprobs(model, ids):
    if ep_moe.fused_parts(model):
        with mock.patch.object(DeferredLogits, "_values", side_effect=AssertionError("the logits were computed")):
            logprobs = ep_moe.token_logprobs(model, ids)
    else:
        logprobs = model(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    return (logprobs * (ids[:, 1:] % 3 - 1)).mean()


def _one_process(loss_of, family="granitemoe", **settings):
    stock, world = build(family, **settings).double(), dist.get_world_size()
    (sum(loss_of(stock, batch(rank)) for rank in range(world)) / world).backward()
    return gradients_of(stock)


def _under_fsdp(device, loss_of, tied):
    model = ep_moe.parallelize(build("granitemoe", tie_word_embeddings=tied))
    loss_of(model, batch(dist.get_rank(), device=device)).backward()
    assert_match(gradients_of(model), _one_process(loss_of, tie_word_embeddings=tied))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("loss_of", [_own_loss, _logits_alone, _weighted_logprobs])
def test_gradients_under_fsdp(run_ranks, loss_of, tied):
    run_ranks(2, _under_fsdp, loss_of, tied)


def _selectively_checkpointed(device, ep_size):
    model = ep_moe.parallelize(build("granitemoe"), ep_size=ep_size)
    enable_activation_checkpointing(model, use_reentrant=False, context_fn=ep_moe.selective_checkpoint_contexts)
    _own_loss(model, batch(dist.get_rank(), device=device)).backward()
    assert_match(gradients_of(model), _one_process(_own_loss))


@pytest.mark.parametrize("ep_size", [1, 2])
def test_selective_checkpointing_under_fsdp(run_ranks, ep_size):
    run_ranks(2, _selectively_checkpointed, ep_size)


def _saved_on_the_cpu(device, family):
    model = ep_moe.parallelize(build(family))
    with torch.autograd.graph.save_on_cpu(pin_memory=True):  # which gives every tensor back contiguous
        loss = _own_loss(model, batch(dist.get_rank(), device=device))
    loss.backward()
    assert_match(gradients_of(model), _one_process(_own_loss, family))


@pytest.mark.parametrize("family", ["gpt_oss", *map(slow_on_cpu, ["granitemoe", "qwen3_moe", "deepseek_v3"])])
def test_activations_saved_on_the_cpu(run_ranks, family):
    run_ranks(2, _saved_on_the_cpu, family)


def _under_deepspeed(device, loss_of):
    model = build("granitemoe")
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 2},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }
    before = {"lm_head": weights_of(model)["lm_head.weight"]}
    engine = deepspeed.initialize(model, ep_size=2, config=config, optimizer=torch.optim.SGD(model.parameters(), 1.0))[
        0
    ]
    engine.backward(loss_of(engine, batch(dist.get_rank(), device=device)))
    engine.step()
    change = moved(before, {"lm_head": model.lm_head.weight.detach().cpu()})
    assert_match(change, {"lm_head": -_one_process(loss_of)["lm_head.weight"]}, 1e-4)


@pytest.mark.parametrize("loss_of", [_own_loss, _weighted_logprobs])
def test_a_step_under_deepspeed(run_ranks, loss_of):
    run_ranks(2, _under_deepspeed, loss_of)


def _read_late_on_one_rank(device):
    model, ids = ep_moe.parallelize(build("granitemoe")), batch(dist.get_rank())
    output = model(ids.to(device), labels=ids.to(device))
    (output.loss + ep_moe.aux_loss(model)).backward()
    torch.optim.SGD(model.parameters(), 10.0).step()
    if dist.get_rank() == 0:
        assert_match({"logits": output.logits.cpu()}, {"logits": build("granitemoe")(ids).logits})
    dist.barrier()


def test_one_rank_reads_the_logits_after_the_step(run_ranks):
    run_ranks(2, _read_late_on_one_rank)


def _options(device):
    ids, policy = (
        batch(dist.get_rank(), device=device),
        MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.bfloat16),
    )
    model = ep_moe.parallelize(tiny_model("qwen3_moe"), mp_policy=policy)
    assert ep_moe.token_logprobs(model, ids).dtype == torch.float32
    assert model(ids, labels=ids).logits.dtype == torch.bfloat16
    model = ep_moe.parallelize(tiny_model("qwen3_moe"), fuse=False)
    assert not ep_moe.fused_parts(model) and model.config._attn_implementation == "sdpa"
    assert type(model(ids, labels=ids).logits) is torch.Tensor


def test_mixed_precision_and_fuse_false(run_ranks):
    run_ranks(2, _options)


def _checkpointed_layers(device, before_split):
    model, calls, ids = build("granitemoe"), [], batch(dist.get_rank(), device=device)
    if before_split:
        enable_activation_checkpointing(model, use_reentrant=False)
    ep_moe.parallelize(model)
    if not before_split:
        enable_activation_checkpointing(model, use_reentrant=False)
    layers = model.model.layers
    assert ep_moe.fused_parts(model)["residual with RMSNorm"] == len(layers)
    layers[0].self_attn.register_forward_hook(lambda *_: calls.append("attention"))
    # The fused layer skips this norm's call. Unlike a hook, this patch does not stop it.
    norm = layers[0].post_attention_layernorm
    with mock.patch.object(norm, "_call_impl", side_effect=AssertionError("the layer is not fused")):
        _own_loss(model, ids).backward()
    assert len(calls) == 2
    assert_match(gradients_of(model), _one_process(_own_loss))


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("before_split", [False, True])
def test_a_checkpointed_layer_is_fused_and_recomputed(run_ranks, world, before_split):
    run_ranks(world, _checkpointed_layers, before_split)
