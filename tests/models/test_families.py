"""Each family against stock transformers in fp32."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from ep_moe import Engine, SamplingParams
from ep_moe.models import families
from tests.marks import slow_on_cpu
from tests.models.tiny import (
    EVERYTHING,
    FAMILIES,
    GREEDY,
    assert_greedy,
    engine_of,
    model_of,
    prompts_of,
    shared_model,
    stock_logprobs,
    watch_steps,
    what_happened,
)

pytestmark = pytest.mark.usefixtures("poisoned")


def test_every_family_has_a_tiny_model():
    assert set(families._FAMILIES) == {*FAMILIES, "gemma4"}  # the wrapper of gemma4_text has its own test


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_and_logprobs_under_chunking_preemption_and_prefix_caching(folder_of, device, family):
    engine, prompts = engine_of(folder_of(family), device), prompts_of(6)
    steps = watch_steps(engine)
    assert_greedy(shared_model(family), prompts, engine.generate(prompts, GREEDY))
    assert what_happened(steps) == EVERYTHING


@pytest.mark.parametrize("max_step_tokens", [1, 7, 200])
@pytest.mark.parametrize("family", ["deepseek_v32", "kimi_linear", "glm5_next", "qwen3_next"])
def test_sparse_and_recurrent_models_in_any_chunking(folder_of, device, family, max_step_tokens):
    prompts = [list(range(0, 250, 3))[: 20 if max_step_tokens == 1 else None], [5]]
    engine = engine_of(folder_of(family), device, max_step_tokens=max_step_tokens, cache_tokens=128)
    assert_greedy(shared_model(family), prompts, engine.generate(prompts, replace(GREEDY, max_tokens=3)), 3)


def test_a_recurrent_model_computes_equal_prompts_once(folder_of, device):
    engine = engine_of(folder_of("kimi_linear"), device, max_step_tokens=64, cache_tokens=128)
    steps, prompts = watch_steps(engine), [list(range(15))] * 3
    assert_greedy(shared_model("kimi_linear"), prompts, engine.generate(prompts, GREEDY))
    assert steps[:2] == [[(0, 0, 12)], [(0, 12, 15), (1, 12, 15), (2, 12, 15)]]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("glm5_next", {"linear_lower_bound": None, "index_kpool_always_select_tail": False, "index_kpool": 1}),
        ("deepseek_v2", {"topk_method": "greedy", "n_group": None, "topk_group": None}),
        (
            "qwen3_moe",
            {"use_sliding_window": True, "sliding_window": 5, "decoder_sparse_step": 2, "mlp_only_layers": []},
        ),
        ("qwen2_moe", {"use_sliding_window": False, "norm_topk_prob": False}),  # as in the published models
        ("qwen2_moe", {"qkv_bias": False, "decoder_sparse_step": 2, "mlp_only_layers": [], "head_dim": 16}),
        ("qwen2_moe", {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}),
        ("gpt_oss", {"attention_bias": False, "layer_types": ["full_attention", "sliding_attention"]}),
        ("gemma4_text", {"attention_k_eq_v": False, "attention_bias": True, "final_logit_softcapping": None}),
        (
            "gemma4_text",
            {"num_hidden_layers": 6, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
            | {"layer_types": ["sliding_attention", "full_attention"] * 3},
        ),
        (
            "gemma4_text",
            {
                "rope_parameters": {
                    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
                    "full_attention": {"rope_type": "proportional", "rope_theta": 50.0, "factor": 3.0},
                }
            },
        ),
        ("glm4_moe", {"use_qk_norm": False, "partial_rotary_factor": 1.0}),
        ("glm4_moe_lite", {"rope_interleave": False, "q_lora_rank": None}),
    ],
)
def test_further_settings(tmp_path, device, family, settings):
    (model := model_of(family, **settings)).save_pretrained(tmp_path)
    assert_greedy(model, prompts_of(2), engine_of(tmp_path, device).generate(prompts_of(2), GREEDY))


@pytest.mark.parametrize("family", FAMILIES)
def test_settings_of_other_families_are_ignored_as_transformers_does(folder_of, tmp_path, device, family):
    foreign = {"swiglu_limit": 0.1, "mlp_bias": True, "clip_qkv": 0.1, "attention_bias": True, "logits_scaling": 3.0}
    foreign |= {"norm_topk_prob": False, "routed_scaling_factor": 3.0, "residual_multiplier": 0.1, "hc_mult": 2}
    foreign |= {"qkv_bias": True}
    file = shutil.copytree(folder_of(family), tmp_path / "model") / "config.json"
    config = json.loads(file.read_text())
    text = config.get("text_config", config)
    text |= foreign | text
    file.write_text(json.dumps(config))
    stock = type(shared_model(family)).from_pretrained(file.parent)
    params = replace(GREEDY, max_tokens=2)
    assert_greedy(stock, prompts_of(2), engine_of(file.parent, device).generate(prompts_of(2), params), 2)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_the_defaults_give_what_transformers_generates(folder_of, family):
    prompts, model = prompts_of(3), shared_model(family)
    completions = Engine.from_pretrained(folder_of(family)).generate(prompts, GREEDY)
    for prompt, completion in zip(prompts, completions, strict=True):
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=GREEDY.max_tokens, do_sample=False)
        assert completion.prompt_token_ids + completion.token_ids == expected[0].tolist()
        assert (completion.text, completion.finish_reason) == (None, "length")


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", "deepseek_v2", slow_on_cpu("qwen3_5_moe"), slow_on_cpu("gpt_oss"), slow_on_cpu("gemma4_text")],
)
def test_a_single_request_through_the_kernels(folder_of, triton_device, family):
    prompts = prompts_of(2)[1:]
    engine = engine_of(folder_of(family), triton_device, max_step_tokens=64)
    completions = engine.generate([prompts[0][:3]], SamplingParams(temperature=0, max_tokens=2, logprobs=True))
    assert_greedy(shared_model(family), [prompts[0][:3]], completions, 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "family", ["olmoe", "deepseek_v3", "kimi_linear", "glm5_next", "gpt_oss", "gemma4_text", "qwen3_5_moe"]
)
def test_16_bit_logprobs_are_no_worse_than_transformers(folder_of, device, family, dtype):
    prompts, narrow = prompts_of(4), type(shared_model(family)).from_pretrained(folder_of(family), dtype=dtype)
    ours, theirs = [], []
    for prompt, done in zip(
        prompts, engine_of(folder_of(family), device, dtype=dtype).generate(prompts, GREEDY), strict=True
    ):
        chosen = range(len(done.token_ids)), done.token_ids
        exact = stock_logprobs(shared_model(family), prompt, done.token_ids)[chosen]
        ours.append(torch.tensor(done.logprobs) - exact)
        theirs.append(stock_logprobs(narrow, prompt, done.token_ids)[chosen] - exact)
    # Medians, because either may flip an expert in a near-tie.
    assert torch.cat(ours).abs().median() <= 1.5 * torch.cat(theirs).abs().median()


def test_kimi_k2_runs_as_deepseek_v3_without_its_code(tmp_path, device):
    rope = {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4, "beta_fast": 1.0, "beta_slow": 1.0}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0}
    settings = {"n_group": 1, "topk_group": 1, "rope_interleave": True}
    model = model_of("deepseek_v3", rope_parameters=rope | {"rope_type": "yarn", "rope_theta": 5e4}, **settings)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["rope_interleave"]
    config |= {
        "model_type": "kimi_k2",
        "auto_map": {"AutoConfig": "code.Config"},
        "rope_theta": 5e4,
        "rope_scaling": rope,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text("raise SystemExit('the model ran its own code')")
    assert_greedy(model, prompts_of(2), engine_of(tmp_path, device).generate(prompts_of(2), GREEDY))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mixtral", {"model_type": "llama"}, "model_type 'llama'.*only deepseek_v2"),
        ("mixtral", {"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ("mixtral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "'linear'"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9"),
        ("mixtral", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method is 'noaux_tc'"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob is True"),
        ("deepseek_v32", {"rope_interleave": False}, "rope_interleave is False"),
        ("deepseek_v3", {"num_nextn_predict_layers": 0, "num_hidden_layers": 2}, r"holds model\.layers\.2"),
        ("kimi_linear", {"linear_attn_config": {"gate_lower_bound": -5}}, "gate_lower_bound is -5"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("qwen2_moe", {"layer_types": ["chunked_attention"] * 3}, r"layer_types\[0\] is 'chunked_attention'"),
        ("qwen2_moe", {"use_sliding_window": False}, "sliding_window is 0"),  # layer_types still asks for one
        ("gpt_oss", {"swiglu_alpha": 1.0}, r"swiglu_alpha is 1\.0"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window is None"),
        ("gemma4_text", {"enable_moe_block": False}, "enable_moe_block is False"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input is 8"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "is_causal is False"),
        ("gemma4_text", {"hidden_activation": "relu"}, "hidden_activation is 'relu'"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        ("qwen3_moe", {"is_causal": False}, "is_causal is False"),
        ("deepseek_v3", {"is_causal": False}, "is_causal is False"),
        ("qwen3_next", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_next", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("qwen3_next", {"linear_num_key_heads": 4}, "linear_num_key_heads is 4"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}, "layer_types is 'sliding_attention'"),
        ("qwen3_next", {"head_dim": 12}, "partial_rotary_factor is 0.75, so RoPE turns 9 of 12"),
        ("qwen3_5_moe_text", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [0]}, r"mlp_only_layers is \[0\]"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave is False"),
        ("glm_moe_dsa", {"indexer_types": ["shared", "full", "full"]}, r"indexer_types\[0\] is 'shared'"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type is 'per_head'"),
        ("minimax_m2", {"attn_type_list": [1, 0]}, "attn_type_list is 0"),
        ("minimax_m2", {"use_routing_bias": False}, "use_routing_bias is False"),
        ("kimi_k25", {"text_config": {"model_type": "llama"}}, "model_type is 'llama'"),
    ],
)
def test_what_it_cannot_run_is_refused_by_name(folder_of, tmp_path, family, changes, cause):
    file = shutil.copytree(folder_of(family), tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(ValueError, match=cause):
        Engine.from_pretrained(file.parent)
