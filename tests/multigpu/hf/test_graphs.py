"""Layers as CUDA graphs on one rank. Stock transformers, on the CPU, takes the same steps with the same changes."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

import ep_moe
from ep_moe._utils.cuda_graphs import GraphedFunction, GraphPool
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.hf.documents import keeps_documents_apart
from ep_moe.hf.fusion.graphs.layer import GRAPHED, graph_layers
from tests.families import VOCAB as FAMILY_VOCAB
from tests.families import families, inputs_for, tiny_family
from tests.recorded_graphs import RecordedPool
from tests.tiny_models import VOCAB, tiny_config
from tests.training.models import assert_match, batch, build, fill_adapters, gathered

EAGER_STEPS = 2


def graphed(model, device, **options):
    ep_moe.parallelize(model, **options)
    if device.type == "cpu":
        graph_layers(model, RecordedPool(device), casts="mp_policy" in options)
    return model


def _with_room(device, test, *args):
    """Other tests may be filling the card."""
    with mock.patch.object(GraphPool, "has_room", return_value=True):
        test(device, *args)


@pytest.fixture
def run(run_ranks):
    return lambda test, *args: run_ranks(1, _with_room, test, *args)


def graphed_layers(model):
    return ep_moe.fused_parts(model).get(GRAPHED, 0)


def gradients(model):
    return {name: gathered(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def lm_loss(model, step, **inputs):
    ids = batch(0, step, device=model.device)
    return model(ids, labels=ids, **inputs).loss


def take_steps(models, loss_of=lm_loss, steps=range(EAGER_STEPS + 2), tolerance=1e-5, learns=True):
    """The first model is the oracle. Returns how many graphs ran in the last step."""
    for step in steps:
        results = []
        for model in models:
            model.zero_grad()
            with mock.patch.object(GraphedFunction, "_forward", autospec=True, side_effect=_FORWARD) as replays:
                (loss := loss_of(model, step)).backward()
            results.append(gradients(model) | {"loss": gathered(loss)})
        assert_match(results[1], results[0], tolerance)
        with torch.no_grad():  # both by the oracle's gradients, so that rounding does not add up
            for model in models if learns else ():
                for name, parameter in model.named_parameters():
                    if parameter.grad is not None:
                        local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
                        local.sub_(0.05 * results[0][name].to(local))
    return replays.call_count


_FORWARD = GraphedFunction._forward


def pair(device, family="qwen3_moe", **settings):
    return build(family, **settings), graphed(build(family, **settings), device)


def _steps(device, family, checkpointed):
    # Granite's default of 1 saturates attention, which leaves only rounding in the gradients of q and k.
    models = pair(device, family, **({"attention_multiplier": 0.2} if family == "granitemoe" else {}))
    if checkpointed:
        enable_activation_checkpointing(models[1], use_reentrant=False)
    layers = len(models[1].model.layers)
    assert take_steps(models, steps=range(EAGER_STEPS)) == 0
    # The last layer still has its activations when the backward pass begins.
    assert take_steps(models, steps=range(EAGER_STEPS, EAGER_STEPS + 2)) == layers + checkpointed * (layers - 1)
    assert graphed_layers(models[1]) == layers


@pytest.mark.parametrize(
    ("family", "checkpointed"),
    [("qwen3_moe", False), ("qwen3_moe", True), ("granitemoe", True), ("deepseek_v3", False), ("gpt_oss", False)],
)
def test_steps_equal_stock_transformers(run, family, checkpointed):
    run(_steps, family, checkpointed)


def _family(device, family):
    models = (
        ep_moe.parallelize(tiny_family(family).train(), cuda_graphs=False),
        graphed(tiny_family(family).train(), device),
    )

    def loss_of(model, step):
        ids = torch.randint(1, FAMILY_VOCAB, (2, 12), generator=torch.Generator().manual_seed(step)).to(device)
        torch.manual_seed(step)  # some routers draw numbers in training
        return model(**inputs_for(family, ids)).logits.square().mean()

    take_steps(models, loss_of, learns=False)


@pytest.mark.slow
@pytest.mark.parametrize("family", [name for name in families() if name != "diffusion_gemma"])  # which is refused
def test_every_family_gives_its_eager_gradients(run, family):
    run(_family, family)


def _two_passes(model, step):
    return lm_loss(model, step) - 0.5 * lm_loss(model, step + 100)


def _two_shapes(model, step):
    ids = batch(3, step, device=model.device)
    return model(ids, labels=ids).loss + lm_loss(model, step)


def _accumulated(model, step):
    lm_loss(model, step + 100).backward()
    return lm_loss(model, step)


def _backward_twice(model, step):
    (loss := lm_loss(model, step)).backward(retain_graph=True)
    return 2 * loss


def _interleaved(model, step):
    first, second = lm_loss(model, step), lm_loss(model, step + 100)
    first.backward()
    return second + lm_loss(model, step + 200)


def _with_padding(model, step):
    mask = torch.ones_like(batch(0, step, device=model.device))
    mask[0, 2 + step % 3 :] = 0
    return lm_loss(model, step, attention_mask=mask, num_items_in_batch=7 + step)


def _from_the_cache(model, step):
    ids = batch(0, step, device=model.device)
    output = model(ids, use_cache=True)
    cache = next(value for value in output.values() if hasattr(value, "get_seq_length"))
    return model(ids[:, :2], past_key_values=cache, labels=ids[:, :2]).loss


def _with_outputs(model, step):
    ids = batch(0, step, device=model.device)
    output = model(ids, labels=ids, output_router_logits=step != 3, output_hidden_states=True)
    assert len(output.router_logits or ()) == 2 * (step != 3)
    return output.loss + output.hidden_states[1].square().mean() + (output.aux_loss or 0)


def _schedule(device, loss_of):
    assert take_steps(pair(device), loss_of, range(EAGER_STEPS + 3)) > 0


@pytest.mark.parametrize(
    "loss_of",
    [
        _two_passes,
        _two_shapes,
        _accumulated,
        _backward_twice,
        _interleaved,
        _with_padding,
        _from_the_cache,
        _with_outputs,
    ],
)
def test_any_order_of_passes(run, loss_of):
    run(_schedule, loss_of)


def _balancing(device):
    """Stock transformers has none of these, so the oracle is the same model without graphs."""
    models = ep_moe.parallelize(build("deepseek_v3"), cuda_graphs=False), graphed(build("deepseek_v3"), device)
    for model in models:
        enable_activation_checkpointing(model, use_reentrant=False)
    seen = {model: [] for model in models}

    def loss_of(model, step):
        loss = _with_padding(model, step)
        loss = (0 if step == 4 else loss) + ep_moe.aux_loss(model) + ep_moe.router_z_loss(model)
        seen[model].append(ep_moe.expert_load(model))
        ep_moe.update_balance(model, rate=0.3)  # before the backward pass, which must keep its routing
        return loss

    assert take_steps(models, loss_of, range(5)) > 0  # in the last, some parameters get no gradient
    assert torch.equal(*(torch.stack(loads) for loads in seen.values()))
    assert graphed_layers(models[0]) == 0


def test_balancing(run):
    run(_balancing)


def _adapters(device):
    models = ep_moe.parallelize(build("qwen3_moe"), cuda_graphs=False), graphed(build("qwen3_moe"), device)
    take_steps(models)
    for model in models:
        fill_adapters(ep_moe.add_lora(model, 4, targets="all"))
        enable_activation_checkpointing(model, use_reentrant=False)
    assert take_steps(models) == 3


@pytest.mark.slow_on_cpu
def test_adapters_added_later(run):
    run(_adapters)


def _mixed_precision(device, family, checkpointed):
    """The oracle has FSDP2 on its layers."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    models = [ep_moe.parallelize(build(family), mp_policy=policy, cuda_graphs=False)]
    models.append(graphed(build(family), device, mp_policy=policy))
    assert [isinstance(model.model.layers[0], FSDPModule) for model in models] == [True, False]
    for model in models if checkpointed else ():
        enable_activation_checkpointing(model, use_reentrant=False)
    assert take_steps(models, _accumulated) > 0
    assert graphed_layers(models[1]) == len(models[1].model.layers)


@pytest.mark.parametrize(("family", "checkpointed"), [("qwen3_moe", False), ("deepseek_v3", True)])
@pytest.mark.slow_on_cpu
def test_mixed_precision(run, family, checkpointed):
    run(_mixed_precision, family, checkpointed)


def _set_top_k(model):
    for layer in model.model.layers:
        layer.mlp.gate.top_k = 2


def _set_eps(model):
    model.model.layers[1].self_attn.q_norm.variance_epsilon = 0.3


def _freeze(model):
    model.model.layers[0].self_attn.requires_grad_(False)


def _replace_a_module(model):
    model.model.layers[0].self_attn.q_norm = torch.nn.Identity()


def _move_a_weight(model):
    weight = model.model.layers[1].self_attn.o_proj.weight
    local = getattr(weight, "_local_tensor", weight)
    local.data = 2 * local.data


def _hook(model):
    factors = iter(range(1, 100))
    model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda _, args, out: out / next(factors))


def _patch(model):
    linear, factors = model.model.layers[0].self_attn.o_proj, iter(range(1, 100))
    linear.forward = lambda x: F.linear(x, linear.weight) / next(factors)


class _Penalty(torch.nn.Module):
    def forward(self, layer, args, output):
        return output * output.square().mean()


def _hook_on_a_checkpointed_layer(model):
    enable_activation_checkpointing(model, use_reentrant=False)
    model.model.layers[0].register_forward_hook(_Penalty())


def _change(device, change, replays):
    models = pair(device)
    assert take_steps(models, steps=range(EAGER_STEPS + 1)) == 2
    for model in models:
        model.zero_grad()
        change(model)
    assert take_steps(models, steps=range(EAGER_STEPS + 2)) == replays
    assert graphed_layers(models[1]) == replays


@pytest.mark.parametrize(
    ("change", "replays"),
    [
        (_set_top_k, 2),
        (_set_eps, 2),
        (_freeze, 2),
        (_replace_a_module, 2),
        (_move_a_weight, 2),
        (_hook, 1),
        (_patch, 1),
        (_hook_on_a_checkpointed_layer, 1),
    ],
)
def test_changes_after_the_capture(run, change, replays):
    run(_change, change, replays)


def _patched_function(device, name):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.models.qwen3_moe import modeling_qwen3_moe

    models, factor = pair(device), [1]
    take_steps(models)
    scope = vars(modeling_qwen3_moe) if name == "apply_rotary_pos_emb" else ALL_ATTENTION_FUNCTIONS._global_mapping
    stock = scope[name]

    def patched(*args, **kwargs):
        first, second = stock(*args, **kwargs)
        return first * factor[0], second

    def loss_of(model, step):
        factor[0] = 1 + step / 10
        return lm_loss(model, step)

    with mock.patch.dict(scope, {name: patched}):
        assert take_steps(models, loss_of) == 0


@pytest.mark.parametrize("name", ["sdpa", "apply_rotary_pos_emb"])
def test_a_patched_function_stays_eager(run, name):
    run(_patched_function, name)


def _our_own_router(device):
    model = build("qwen3_moe")
    model.model.layers[0].mlp = ep_moe.MoE(ep_moe.Router(48, 8, 3), ep_moe.Experts(48, 32, 8))
    graphed(model, device)
    for step in range(EAGER_STEPS + 2):
        model.zero_grad()
        (lm_loss(model, step) + ep_moe.aux_loss(model)).backward()
    assert ep_moe.expert_load(model).sum(1).tolist() == [(EAGER_STEPS + 2) * 10 * 3] * 2
    assert graphed_layers(model) == 1


def test_a_layer_with_our_own_router_stays_eager(run):
    run(_our_own_router)


def _packed_base(device):
    config = tiny_config("qwen3_moe", hidden_size=64, moe_intermediate_size=64)
    models = []
    for cuda_graphs in (False, True):
        torch.manual_seed(0)
        model = ep_moe.from_config(config, quantize="nf4", cuda_graphs=cuda_graphs).train()
        models.append(fill_adapters(ep_moe.add_lora(model, 4)))
    if device.type == "cpu":
        graph_layers(models[1], RecordedPool(device), casts=False)

    def loss_of(model, step):
        enable_activation_checkpointing(model, use_reentrant=False)  # as TRL's DPO does in every step
        return lm_loss(model, step)

    assert take_steps(models, loss_of) == 3


def test_a_packed_base(run):
    run(_packed_base)


def _settings_from_outside(device):
    models = ep_moe.parallelize(build("qwen3_moe"), cuda_graphs=False), graphed(build("qwen3_moe"), device)
    take_steps(models)

    def in_autocast(model, step):
        with torch.autocast(device.type, torch.bfloat16):
            return lm_loss(model, step)

    assert take_steps(models, in_autocast) == 2
    with ep_moe.record_routing(models[0]) as expected, ep_moe.record_routing(models[1]) as recorded:
        assert take_steps(models, steps=[0]) == 2
    assert torch.equal(recorded.ids, expected.ids)
    for model in models:
        ep_moe.set_capacity(model, 0.5)
    assert take_steps(models, steps=[0]) == 0


def test_autocast_recording_and_capacity(run):
    run(_settings_from_outside)


def _dropout(device):
    models = [ep_moe.parallelize(build("qwen3_moe", attention_dropout=0.5), cuda_graphs=False)]
    models.append(graphed(build("qwen3_moe", attention_dropout=0.5), device))

    def seeded(model, step):
        torch.manual_seed(step)
        return lm_loss(model, step)

    assert take_steps(models, seeded) == 0


def test_a_layer_with_dropout_stays_eager(run):
    run(_dropout)


def _stale_weights(device):
    models = pair(device)
    take_steps(models)
    loss, weight = lm_loss(models[1], 0), models[1].model.layers[0].mlp.experts.down_proj
    with torch.no_grad():
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_weight_that_changes_before_backward_is_an_error(run):
    run(_stale_weights)


def _freed(device):
    models = pair(device)
    take_steps(models)
    lm_loss(models[1], 0)  # its graph stays with the trackers
    layer = weakref.ref(models[1].model.layers[0])
    assert graphed_layers(copy.deepcopy(layer().self_attn)) == 0
    del models
    gc.collect()
    assert layer() is None


@pytest.mark.slow_on_cpu
def test_a_dropped_model_is_freed(run):
    run(_freed)


def _packed(device, family):
    """In bf16, for flash attention. The two take the same kernels, of which its backward pass adds in any order."""
    models = ep_moe.parallelize(build(family).bfloat16(), cuda_graphs=False), graphed(build(family).bfloat16(), device)

    def loss_of(model, step):
        generator = torch.Generator().manual_seed(step)
        ids = torch.randint(VOCAB, (1, 256), generator=generator).to(device)
        lengths = [200 - 8 * step, *[7] * (4 + step), 28 + step]
        positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
        is_packed = keeps_documents_apart(model)  # gpt-oss cannot be on transformers 5.17
        return model(ids, labels=ids, position_ids=positions if is_packed else None).loss

    assert take_steps(models, loss_of, range(6), tolerance=1e-2) == len(models[1].model.layers)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_one_graph_takes_other_documents(run, family):
    run(_packed, family)


def _compiled(device):
    models = pair(device)
    for layer in models[1].model.layers:
        layer.compile(backend="eager")
    try:
        assert take_steps(models) == 2
    finally:
        torch.compiler.reset()


@pytest.mark.slow_on_cpu
def test_under_torch_compile(run):
    run(_compiled)
