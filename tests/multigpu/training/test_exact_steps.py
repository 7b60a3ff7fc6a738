"""Steps of RL in exact mode: the Engine follows the trainer's weights, and the two still agree bit for bit."""

import random
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe import Engine
from ep_moe.bench.measure import free_gib
from ep_moe.bench.models import MODELS
from tests.marks import slow_on_cpu
from tests.models.tiny import CRAMPED, model_of, prompts_of, watch_steps, what_happened
from tests.rollouts import assert_trainer_agrees, results, seeded


def own(values):
    return values[dist.get_rank() :: dist.get_world_size()]


def trainable(config, kind):
    torch.manual_seed(0)
    options = {"dtype": torch.bfloat16, "quantize": kind if kind in ("nf4", "mxfp4") else None}
    if kind == "master":
        options = {"dtype": torch.float32, "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    model = ep_moe.from_config(config, exact=True, **options)
    if kind == "peft":
        peft = pytest.importorskip("peft")
        return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, target_modules=["k_proj", "o_proj"]))
    if kind in ("lora", "nf4", "mxfp4"):
        ep_moe.add_lora(model, 8, alpha=12, targets="all")
    return model


def two_steps(model, engine, prompts, params, device, each_time=lambda rollouts: None):
    """Return the rollouts from before the optimizer's step."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    before = results(engine.generate(prompts, params))
    assert_trainer_agrees(model, prompts, before, "packed", device).backward()
    each_time(before)
    optimizer.step()
    optimizer.zero_grad()
    del optimizer
    engine.update_weights(model)
    after = results(engine.generate(prompts, params))
    assert all(new[1] != old[1] for new, old in zip(after, before, strict=True))
    with torch.no_grad():
        assert_trainer_agrees(model, prompts, after, "left", device)
    each_time(after)
    return before


def _tiny(device, kind):
    widths = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64}
    model = trainable(model_of("gpt_oss" if kind == "mxfp4" else "qwen3_moe", **widths).config, kind)
    engine = Engine.from_model(model, **CRAMPED)
    assert engine.exact
    two_steps(model, engine, own(prompts_of(4)), own(seeded(4, max_tokens=3)), device)


@pytest.mark.parametrize("kind", ["lora", *map(slow_on_cpu, ["full", "master", "peft", "nf4", "mxfp4"])])
def test_the_two_agree_before_and_after_a_step(run_ranks, kind):
    run_ranks(2, _tiny, kind)


def _at_published_widths(device, kind):
    config = transformers.AutoConfig.for_model(**MODELS["qwen3-30b-a3b"] | {"num_hidden_layers": 2}, eos_token_id=None)
    model, draw = trainable(config, kind), random.Random(0)
    lengths = [draw.choice([draw.randint(1, 40), draw.randint(1, 40), draw.randint(50, 200)]) for _ in range(256)]
    opening = draw.choices(range(config.vocab_size), k=64)
    prompts = [opening * (length > 150) + draw.choices(range(config.vocab_size), k=length) for length in lengths]
    prompts, params = own(prompts), own(seeded(256, max_tokens=6))
    engine = Engine.from_model(model, max_batch_size=256, cache_tokens=2**15)

    def in_other_batches(rollouts):
        if dist.get_world_size() > 1:
            return
        other = Engine.from_model(model, max_batch_size=24, max_step_tokens=draw.randint(70, 110), cache_tokens=512)
        order, steps = draw.sample(range(256), 256), watch_steps(other)
        cuts = [0, *sorted(draw.sample(range(1, 256), 9)), 256]
        for batch in [*(order[start:end] for start, end in pairwise(cuts)), *zip(order)]:
            done = other.generate([prompts[index] for index in batch], [params[index] for index in batch])
            assert results(done) == [rollouts[index] for index in batch]
        assert what_happened(steps) >= {"mixed", "reused", "chunked"}

    return two_steps(model, engine, prompts, params, device, in_other_batches)


def _and_free(device, kind):
    rollouts = _at_published_widths(device, kind)
    free_gib()
    return rollouts


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["full", "lora"])
def test_256_requests_at_published_widths_on_1_2_and_4_ranks(run_ranks, kind):
    [alone] = run_ranks(1, _and_free, kind, timeout=300)
    for world in (2, 4):
        assert run_ranks(world, _and_free, kind, timeout=300) == [alone[rank::world] for rank in range(world)]
