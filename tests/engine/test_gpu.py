"""CUDA graphs, waits for the device, and the cache's size."""

from dataclasses import replace
from statistics import median

import pytest
import torch

from ep_moe import Engine, SamplingParams
from tests.models.quantized_files import gguf_model, q4_k_m, write_fp8, write_gguf
from tests.models.tiny import GREEDY, engine_of, model_of, prompts_of, stock_logprobs
from tests.multigpu.parallel.test_static_gpu import never_waiting

pytestmark = pytest.mark.gpu
FAMILIES = [
    "qwen3_moe",
    "deepseek_v3",
    "deepseek_v32",
    "kimi_linear",
    "glm5_next",
    "gpt_oss",
    "gemma4_text",
    "qwen3_5_moe",
]


@pytest.mark.parametrize("family", FAMILIES)
def test_graph_replay_gives_eagers_bits_also_after_a_large_prefill(folder_of, device, family, monkeypatch):
    monkeypatch.setattr("ep_moe.engine.runner.MAX_PROMPT_BUCKET", 2048)  # so that the large one is eager
    prompts = prompts_of(40)
    params = [SamplingParams(seed=seed, top_p=0.9, max_tokens=5 + seed, logprobs=True) for seed in range(40)]
    options = {"dtype": torch.bfloat16, "max_batch_size": 20, "cache_tokens": 8192, "max_step_tokens": 4096}
    results = []
    for cuda_graphs in (False, True):
        engine = engine_of(folder_of(family), device, cuda_graphs=cuda_graphs, **options)
        first = engine.generate(prompts, params)
        engine.generate([[token] * 120 for token in range(20)], replace(GREEDY, max_tokens=1))
        sentinels = [torch.full((2**power,), 7, device=device) for power in range(20)]
        results.append((first, engine.generate(prompts[::-1], params)))
        assert all((sentinel == 7).all() for sentinel in sentinels)
    assert results[0] == results[1]
    assert sorted(engine._runner._graphs) == [1, 2, 4, 8, 16, 24]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_launched_without_waiting_for_the_device(folder_of, device, family):
    engine = engine_of(folder_of(family), device, reuse_prefixes=False)
    expected, launch = engine.generate(prompts_of(6), GREEDY), engine._runner.launch
    engine._runner.launch = never_waiting()(launch)
    assert engine.generate(prompts_of(6), GREEDY) == expected


@pytest.mark.parametrize("format", ["FP8", "GGUF"])
def test_quantised_models_replay_in_graphs(tmp_path, device, format):
    model = gguf_model("granitemoe", 256) if format == "GGUF" else model_of("deepseek_v3", hidden_size=256)
    path = write_gguf(model, tmp_path / "model.gguf", q4_k_m) if format == "GGUF" else write_fp8(model, tmp_path)
    eager, graphed = (engine_of(path, device, dtype=torch.bfloat16, cuda_graphs=use) for use in (False, True))
    assert eager.generate(prompts_of(4), GREEDY) == graphed.generate(prompts_of(4), GREEDY)
    assert graphed._runner._graphs


def test_fp8_activations_round_a_long_prefill_unless_switched_off(tmp_path, device):
    model = model_of("olmoe", hidden_size=384, intermediate_size=128, num_hidden_layers=1)
    path, prompts, errors = write_fp8(model, tmp_path), prompts_of(40), []
    exact = torch.cat([stock_logprobs(model, prompt, [0]) for prompt in prompts])
    for rounded in (False, True):
        engine = Engine.from_pretrained(path, dtype=torch.float16, cache_tokens=4096, fp8_activations=rounded)
        found = engine.generate(prompts, replace(GREEDY, max_tokens=1))
        errors.append(
            median(abs(done.logprobs[0] - row[done.token_ids[0]]) for done, row in zip(found, exact, strict=True))
        )
    assert errors[0] < 0.01
    assert errors[1] < 0.3
    assert (errors[1] > 3 * errors[0]) == (torch.cuda.get_device_capability()[0] == 9)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("glm5_next", {"hidden_size": 4096, "qk_nope_head_dim": 256, "v_head_dim": 256, "index_kpool": 4}),
        ("deepseek_v32", {"hidden_size": 1024, "qk_nope_head_dim": 128, "v_head_dim": 128, "qk_rope_head_dim": 64}),
    ],
)
@torch.no_grad()
def test_the_real_attention_widths_in_bf16_past_index_topk(tmp_path, device, family, sizes):
    sizes = sizes | {"num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 1536, "kv_lora_rank": 512}
    sizes |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "max_position_embeddings": 4096}
    model = model_of(family, **sizes, linear_num_heads=16, linear_head_dim=128)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and "embed" not in name:
            weight *= weight.shape[-1] ** -0.5 / 0.15
    model.save_pretrained(tmp_path)
    prompts = torch.randint(257, (3, 2600), generator=torch.Generator().manual_seed(0)).tolist()
    prompts[1], prompts[2] = prompts[1][:70], prompts[0][:2590]
    engine = Engine.from_pretrained(tmp_path, dtype=torch.bfloat16, max_batch_size=4, max_step_tokens=1000)
    for done in engine.generate(prompts, GREEDY):
        tokens = torch.tensor([done.prompt_token_ids + done.token_ids], device=device)
        exact = model.to(device)(tokens).logits[0, -GREEDY.max_tokens - 1 : -1].log_softmax(1)
        errors = torch.tensor(done.logprobs) - exact[range(len(exact)), done.token_ids].cpu()
        assert errors.abs().median() < 0.05  # a wrong model's is about 3


def test_the_cache_takes_its_share_of_the_free_memory(tmp_path):
    model_of("olmoe", max_position_embeddings=2**24).save_pretrained(tmp_path)
    free, before = torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()
    engine = Engine.from_pretrained(tmp_path, memory_fraction=0.01)
    assert 0.005 < (torch.cuda.memory_allocated() - before) / free < 0.02
    assert engine.max_seq_len == engine.cache_tokens
    with pytest.raises(ValueError, match=r"holds a cache of \d+ tokens, but max_seq_len is 16777216"):
        Engine.from_pretrained(tmp_path, memory_fraction=0.01, max_seq_len=2**24)
