"""gpt-oss and Gemma 4 with their published settings, and what loading does to their tensors."""

from dataclasses import replace

import pytest
import torch

import ep_moe
from ep_moe import Engine
from ep_moe.models.families import build_model, config_of
from tests.models.tiny import GREEDY, assert_greedy, engine_of, model_of, prompts_of
from tests.models.windowed import NAMES, NARROW, TINY, save_shrunk, settings_of
from tests.tiny_models import randomize

SHORT = replace(GREEDY, max_tokens=2)


def assert_runs_as(engine, model):
    prompts = prompts_of(2)[1:]
    assert_greedy(model, prompts, engine.generate(prompts, SHORT), SHORT.max_tokens)


@pytest.mark.parametrize(("name", "billions"), list(zip(NAMES, [20.9, 116.8, 25.2], strict=True)))
def test_a_published_config_builds_and_runs_shrunk_in_its_sizes(tmp_path, device, name, billions):
    whole = build_model(config_of(name, settings_of(name)))
    assert round(sum(weight.numel() for weight in whole.parameters()) / 1e9, 1) == billions
    model = save_shrunk(name, TINY, tmp_path)
    assert_runs_as(engine_of(tmp_path, device, dtype=torch.float32), model)


def test_update_weights_from_the_multimodal_model(tmp_path, device):
    model = save_shrunk("gemma-4-26B-A4B", TINY, tmp_path)
    engine = engine_of(tmp_path, device, dtype=torch.float32)
    engine.update_weights(randomize(model, seed=1))
    assert_runs_as(engine, model)
    with pytest.raises(ValueError, match="ties them"):
        engine.update_weights(model.state_dict() | {"lm_head.weight": model.lm_head.weight + 1})


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text"])
def test_update_weights_takes_adapters(folder_of, device, family):
    engine, model = engine_of(folder_of(family), device), randomize(ep_moe.add_lora(model_of(family), 2, targets="all"))
    engine.update_weights(model)
    assert_runs_as(engine, model)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt-oss-20b", "gemma-4-26B-A4B"])
@torch.no_grad()
def test_the_published_heads_and_windows_in_bf16(tmp_path, device, name):
    model = save_shrunk(name, NARROW, tmp_path).to(device)
    prompts = torch.randint(257, (3, 1530), generator=torch.Generator().manual_seed(0)).tolist()
    prompts[1], prompts[2] = prompts[1][:70], prompts[0][:1500]
    options = {"max_batch_size": 3, "max_step_tokens": 300, "cache_tokens": 16384}
    engine, errors = Engine.from_pretrained(tmp_path, dtype=torch.bfloat16, device=device, **options), []
    assert engine._limits.window_pool is not None
    for done in engine.generate(prompts, GREEDY) + engine.generate(prompts[:1], GREEDY):
        tokens = torch.tensor([done.prompt_token_ids + done.token_ids], device=device)
        exact = model(tokens).logits[0, -GREEDY.max_tokens - 1 : -1].log_softmax(1)
        errors.append(torch.tensor(done.logprobs) - exact[range(len(exact)), done.token_ids].cpu())
    assert torch.cat(errors).abs().median() < 0.05
