"""`integrations.deepspeed.initialize` against one process that takes the mean of the ranks' losses."""

import pytest
import torch
import torch.distributed as dist
import transformers

import ep_moe
from ep_moe.integrations.deepspeed import initialize
from tests.marks import slow_on_cpu
from tests.multigpu.training.test_parallelize import STEPS_TOLERANCE
from tests.training.models import (
    LAYOUTS,
    MAX_NORM,
    Net,
    adamw,
    assert_equal,
    assert_match,
    batch,
    build,
    computed_once,
    moved,
    one_process,
    own_loss,
    sgd,
    weights_of,
)

STAGES = [0, 1, 2]


def _engine(model, ep_size, stage, micro_batches=1, settings=None, **kwargs):
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": MAX_NORM,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000},
        "zero_allow_untested_optimizer": True,
    }
    return initialize(model, ep_size=ep_size, config=config | (settings or {}), **kwargs)[0]


def _held_here(model, tensors):
    held = next(module.dispatcher.local_experts for module in model.modules() if hasattr(module, "dispatcher"))
    return {name: tensor[held] if ".experts." in name else tensor for name, tensor in tensors.items()}


def _step(engine, device, step):
    engine.backward(own_loss(engine, device, step))
    engine.step()


def _train(device, name, ep_size, stage, optimizer_for):
    from deepspeed.utils import safe_get_full_grad

    gradients, norms, movement = computed_once(one_process, name, dist.get_world_size(), optimizer_for, micro_batches=2)
    model = build(name)
    if name == "ours":  # an optimizer of two groups, built before the split
        groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == wide]} for wide in (True, False)]
        engine = _engine(model, ep_size, stage, 2, optimizer=optimizer_for(groups))
    else:
        engine = _engine(model, ep_size, stage, 2, optimizer=optimizer_for, model_parameters=model.parameters())
    before = weights_of(model)
    for step, norm in enumerate(norms):
        for micro in range(2):
            engine.backward(own_loss(engine, device, step, micro))
            if (step, micro) == (0, 1):
                actual = {key: safe_get_full_grad(p).cpu() for key, p in model.named_parameters()}
                assert_match(actual, _held_here(model, gradients))
            engine.step()
        if stage:  # Without ZeRO it reports no norm, which then shows in the size of SGD's steps.
            assert float(engine.get_global_grad_norm()) == pytest.approx(norm, rel=1e-5)
    assert_match(moved(before, weights_of(model)), _held_here(model, movement), STEPS_TOLERANCE)


@pytest.mark.parametrize(
    ("world", "ep_size", "stage", "name", "optimizer_for"),
    [
        *((2, ep_size, stage, "ours", sgd) for ep_size in (1, 2) for stage in STAGES),
        *((4, 2, stage, "ours", sgd) for stage in (0, 1)),
        slow_on_cpu(4, 2, 2, "ours", sgd),
        *(slow_on_cpu(4, 4, stage, "ours", sgd) for stage in STAGES),
        (4, 2, 2, "qwen3_moe", adamw),
        *(slow_on_cpu(*layout, 2, "qwen3_moe", adamw) for layout in LAYOUTS if layout != (4, 2)),
    ],
)
def test_gradients_norms_and_five_steps(run_ranks, world, ep_size, stage, name, optimizer_for):
    run_ranks(world, _train, name, ep_size, stage, optimizer_for)


def _norm_in_bf16(device, stage):
    """Only experts train, so a norm that left them out would be zero."""
    norms = []
    for enabled in (False, True):
        model = Net(experts=2).requires_grad_(False)
        for block in model.blocks:
            block.moe.experts.requires_grad_()
        engine = _engine(model, 2, stage if enabled else 1, settings={"bf16": {"enabled": enabled}}, optimizer=adamw)
        _step(engine, device, 0)
        norms.append(float(engine.get_global_grad_norm()))
    assert norms[1] == pytest.approx(norms[0], rel=3e-2)


@pytest.mark.parametrize("stage", STAGES)
def test_the_norm_in_bf16(run_ranks, stage):
    run_ranks(2, _norm_in_bf16, stage)


def _save_and_load(device, ep_size, stage, lora, folder):
    def start(seed):
        model = Net(seed=seed)
        return _engine(ep_moe.add_lora(model, 2) if lora else model, ep_size, stage, optimizer=adamw)

    first, second = start(0), start(1)
    _step(first, device, 0)
    ep_moe.update_balance(first)
    first.save_checkpoint(folder)
    second.load_checkpoint(folder)
    assert_equal(weights_of(second), weights_of(first))
    assert torch.equal(second.module.blocks[1].moe.router.bias, first.module.blocks[1].moe.router.bias)
    for engine in (first, second):
        _step(engine, device, 1)
    assert_equal(weights_of(second), weights_of(first))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("world", "ep_size", "lora"), [(2, 2, True), (4, 2, False)])
def test_its_own_checkpoints_restore_the_right_experts(run_ranks, tmp_path, world, ep_size, stage, lora):
    run_ranks(world, _save_and_load, ep_size, stage, lora, tmp_path)


def _export(device, folder):
    engine = _engine(ep_moe.add_lora(build("gpt_oss"), 2), 2, 2, optimizer=adamw)
    _step(engine, device, 0)
    ep_moe.export_pretrained(engine, folder)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    ids = batch(dist.get_rank())
    with torch.no_grad():
        assert_match({"logits": engine(ids.to(device)).logits.cpu()}, {"logits": stock(ids).logits})
        assert not torch.allclose(stock(ids).logits, build("gpt_oss")(ids).logits, atol=1e-3)


def test_export(run_ranks, tmp_path):
    run_ranks(4, _export, tmp_path)


def _refusals(device):
    frozen, loose = Net().requires_grad_(False), {"zero_optimization": {"stage": 1, "contiguous_gradients": False}}
    frozen.head.requires_grad_()
    engine = _engine(Net(), 2, 0, optimizer=sgd)
    for call, message in [
        (lambda: _engine(Net(), 2, 3), "ZeRO-3 .* ep_moe.parallelize"),
        (lambda: _engine(Net(), 3, 1), "ep_size is 3"),
        (lambda: _engine(Net(), 1 + dist.get_rank(), 1), "ep_size is 1 on rank 0 but 2 on rank 1"),
        (lambda: _engine(Net(), 2, 1, settings=loose), "contiguous_gradients"),
        (lambda: _engine(frozen, 2, 1), "all experts are frozen"),
        (lambda: ep_moe.clip_grad_norm_(engine.parameters(), 1), "gradient_clipping"),
        (lambda: ep_moe.add_lora(engine, 2), "before shard_experts or deepspeed.initialize"),
        (lambda: ep_moe.load_checkpoint("unused", engine), "before deepspeed.initialize"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_mistakes_are_named_on_every_rank(run_ranks):
    run_ranks(2, _refusals)
