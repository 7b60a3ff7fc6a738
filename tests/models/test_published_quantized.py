"""Published quantised checkpoints, shrunk only in their sizes, against transformers on a widened copy."""

import json
import re

import pytest
import torch
import transformers

from ep_moe import Engine
from tests.models.published import TINY, published_settings
from tests.models.test_quantized import SHORT
from tests.models.tiny import MULTIMODAL, assert_greedy, engine_of, model_from, prompts_of, stock_logprobs
from tests.packed_layouts import block_fp8, int4, mxfp4, nvfp4, quantize_folder, tensor_fp8
from tests.training.export.folders import stored
from tests.training.quantized_checkpoints import FP8, INT4, MXFP4, write

_SMALL = {"num_hidden_layers": 2, "vocab_size": 257, "hidden_size": 128, "intermediate_size": 64, "head_dim": 16}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 4, "tie_word_embeddings": False}
_SMALL |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
_SETTINGS = {
    "qwen3_moe": _SMALL
    | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 128, "norm_topk_prob": True}
    | {"rope_theta": 1000000.0, "rope_scaling": None, "max_position_embeddings": 40960, "torch_dtype": "bfloat16"},
    "gpt_oss": _SMALL  # it has no dtype
    | {"model_type": "gpt_oss", "num_local_experts": 8, "experts_per_token": 4, "attention_bias": True}
    | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8, "swiglu_limit": 7.0}
    | {"rope_theta": 150000, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
        | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    },
}
_NVFP4_LAYER = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
_MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "producer": {"name": "modelopt", "version": "0.37.0"},
    "ignore": ["mtp.layers.0*", "mtp*"],
    "quantized_layers": {
        "model.language_model.layers.0.linear_attn.in_proj_qkv": {"quant_algo": "FP8"},
        "model.language_model.layers.0.mlp.experts": _NVFP4_LAYER,
        "lm_head": _NVFP4_LAYER,
    },
}
# The family, the experts' format, the quantization_config, and the layout of the matrices that match each pattern.
CHECKPOINTS = {
    "Qwen3-30B-A3B-FP8": ("qwen3_moe", "FP8", FP8, {r"_proj\.weight": block_fp8}),
    "GLM-5.2-FP8": ("glm_moe_dsa", "FP8", FP8, {r"((?<!weights)_proj|_mqa|wq_b|wk)\.weight": block_fp8}),
    "MiniMax-M2.7": ("minimax_m2", "FP8", FP8 | {"fmt": "float8_e4m3fn"}, {r"(_proj|\.w\d)\.weight": block_fp8}),
    "gpt-oss": ("gpt_oss", "MXFP4", MXFP4, {r"experts\..*proj$": mxfp4}),
    "Kimi-K2.5": ("kimi_k25", "INT4", INT4, {r"\.experts\.": int4}),
    "Qwen3.6-35B-A3B-NVFP4": (
        "qwen3_5_moe",
        "NVFP4",
        _MODELOPT,
        {r"expert.*_proj\.weight|lm_head": nvfp4, r"_attn\.([qkvo]_proj|in_proj_qkv|in_proj_z|out_proj)\.": tensor_fp8},
    ),
}


def _one_by_one(tensors):
    for name, tensor in tensors.items():
        if fused := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            parts = fused[2].split("_")
            for expert, matrices in enumerate(tensor):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    yield f"{fused[1]}.{expert}.{part}_proj.weight", matrix.clone()
        else:
            yield name, tensor


@torch.no_grad()
def save_published(folder, name, settings=None):
    """Returns transformers' model of the widened weights."""
    family, _, quantization, layouts = CHECKPOINTS[name]
    settings = settings or _SETTINGS.get(family) or published_settings(family, TINY)
    # What MiniMax's rotary_dim means, which transformers 5.17 does not read.
    spelled_out = settings | ({"partial_rotary_factor": 0.5} if family == "minimax_m2" else {})
    config = transformers.CONFIG_MAPPING[family].from_dict(json.loads(json.dumps(spelled_out)))
    model = model_from(config)
    for key, weight in model.named_parameters():
        if weight.ndim > 1 and "embed" not in key:
            weight *= weight.shape[-1] ** -0.5 / 0.15
    model.save_pretrained(folder)
    tensors = {key.replace("model.blocks.", "model.layers."): each for key, each in stored(folder).items()}
    write(folder, tensors if family == "gpt_oss" else dict(_one_by_one(tensors)), settings)
    quantize_folder(folder, quantization, layouts)
    auto = transformers.AutoModelForImageTextToText if family in MULTIMODAL else transformers.AutoModelForCausalLM
    options = {"config": config, "dtype": torch.float32, "experts_implementation": "eager"}
    wide, report = auto.from_pretrained(folder / "wide", output_loading_info=True, **options)
    assert not [key for key in report["missing_keys"] if "vision_tower" not in key and "mm_projector" not in key]
    return wide


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_it_gives_the_tokens_and_logprobs_of_its_widened_copy(tmp_path, name):
    wide, prompts = save_published(tmp_path, name), prompts_of(2)[1:]
    engine = engine_of(tmp_path, "cpu", dtype=torch.float32)
    assert {experts.gate_up_proj.format for experts in engine._model.routed_experts} == {CHECKPOINTS[name][1]}
    assert_greedy(wide, prompts, engine.generate(prompts, SHORT), SHORT.max_tokens)


@pytest.mark.parametrize("name", ["gpt-oss", pytest.param("Qwen3.6-35B-A3B-NVFP4", marks=pytest.mark.slow_on_cpu)])
def test_by_default_it_runs_in_bf16(tmp_path, device, name):
    wide, engine = save_published(tmp_path, name), Engine.from_pretrained(tmp_path, device=device, cache_tokens=512)
    assert engine._model.embed_tokens.weight.dtype == torch.bfloat16
    errors = []
    for done in engine.generate(prompts_of(4), SHORT):
        exact = stock_logprobs(wide, done.prompt_token_ids, done.token_ids)
        errors.append(torch.tensor(done.logprobs) - exact[range(len(exact)), done.token_ids])
    assert torch.cat(errors).abs().median() < 0.05  # a wrong model's is about 3


def test_fp8_runs_in_bf16_too_if_its_config_names_no_dtype(tmp_path):
    save_published(tmp_path, "Qwen3-30B-A3B-FP8")
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"dtype": None, "torch_dtype": None}))
    assert engine_of(tmp_path, "cpu")._model.embed_tokens.weight.dtype == torch.bfloat16
