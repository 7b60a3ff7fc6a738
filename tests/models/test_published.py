"""Published configs and tensor names, at full size without weights, and shrunk with them."""

import copy
import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ep_moe import Engine
from ep_moe.models.families import build_model, config_of
from tests.models.published import NARROW, PUBLISHED, TINY, published_settings
from tests.models.tiny import GREEDY, assert_greedy, engine_of, model_from, prompts_of
from tests.processes import output_of

_DRAFT = "model.layers.4.eh_proj.weight"
# What the published files hold and the Engine skips, beside the vision towers.
_SKIPPED = {
    "qwen3_next": ["mtp.fc.weight"],
    "qwen3_5_moe": ["mtp.layers.0.mlp.gate.weight"],
    "glm4_moe": [_DRAFT],
    "glm4_moe_lite": [_DRAFT],
    "glm_moe_dsa": [_DRAFT, "model.layers.3.self_attn.indexer.wk.weight"],
    "minimax_m2": ["model.layers.6.eh_proj.weight"],
}


@torch.no_grad()
def _stock(family, sizes):
    settings = published_settings(family, sizes)
    if family == "minimax_m2":  # what rotary_dim means, which transformers 5.17 does not read
        settings["partial_rotary_factor"] = 0.5
    model = model_from(transformers.CONFIG_MAPPING[family].from_dict(settings))
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "embed" not in name:
            weight *= weight.shape[-1] ** -0.5 / 0.15
    return model


def _save_as_published(model, folder, sizes):
    family, file = model.config.model_type, folder / "model.safetensors"
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(published_settings(family, sizes)))
    tensors = {name.replace("model.blocks.", "model.layers."): each.clone() for name, each in load_file(file).items()}
    save_file(tensors | {name: torch.zeros(1) for name in _SKIPPED.get(family, ())}, file)
    return folder


@pytest.mark.parametrize("family", PUBLISHED)
def test_a_published_config_shrunk_in_its_sizes(tmp_path, family):
    model, prompts = _stock(family, TINY), prompts_of(2)[1:]
    engine = engine_of(_save_as_published(model, tmp_path, TINY), "cpu", dtype=torch.float32)
    assert_greedy(model, prompts, engine.generate(prompts, replace(GREEDY, max_tokens=2)), 2)


@pytest.mark.parametrize(
    ("family", "billions"),
    [
        ("qwen3_next", 80),
        ("qwen3_5_moe", 35),
        ("glm4_moe_lite", 30),
        ("minimax_m2", 229),
        ("kimi_k25", 1026),
        ("glm4_moe", 353),
        ("glm_moe_dsa", 743),
    ],
)
def test_at_full_size_it_builds(family, billions):
    model = build_model(config_of(family, published_settings(family)))
    model.new_caches(1, 64, 1)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9) == billions


@pytest.mark.slow
def test_at_full_size_the_kernels_build_for_an_h100():
    for family, kernels in json.loads(output_of("tests.models.build_published")).items():
        assert len(kernels) >= 5, family
        for name, _, spilled, shared in kernels:
            assert shared <= 227 * 1024, (family, name)
            assert spilled <= 64, (family, name)  # the slow path of sine and cosine takes 32


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_next", "glm4_moe", "glm4_moe_lite", "minimax_m2"])
@torch.no_grad()
def test_the_published_attention_widths_and_expert_counts_in_bf16(tmp_path, device, family):
    model, options = _stock(family, NARROW), {"max_batch_size": 4, "max_step_tokens": 200, "cache_tokens": 2048}
    prompts = torch.randint(257, (3, 330), generator=torch.Generator().manual_seed(0)).tolist()
    prompts[1], prompts[2] = prompts[1][:70], prompts[0][:300]
    engine = Engine.from_pretrained(_save_as_published(model, tmp_path, NARROW), **options)
    narrow, ours, theirs = (
        type(model).from_pretrained(tmp_path, config=copy.deepcopy(model.config), dtype=torch.bfloat16),
        [],
        [],
    )
    model.to(device), narrow.to(device)
    for done in engine.generate(prompts, replace(GREEDY, max_tokens=40)):
        tokens, chosen = (
            torch.tensor([done.prompt_token_ids + done.token_ids], device=device),
            (range(40), done.token_ids),
        )
        exact, rounded = (
            each(tokens).logits[0, -41:-1].float().log_softmax(1)[chosen].cpu() for each in (model, narrow)
        )
        ours.append(torch.tensor(done.logprobs) - exact)
        theirs.append(rounded - exact)
    assert torch.cat(ours).abs().median() <= 1.5 * torch.cat(theirs).abs().median()
