"""CUDA graphs, waits for the device, and the cache's size."""

from dataclasses import replace

import pytest
import torch

from ep_moe import Engine, SamplingParams
from tests.engine.models import GREEDY, engine_of, model_of, prompts_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_graph_replay_gives_eagers_bits_also_after_a_large_prefill(folder_of, device, family):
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
    assert sorted(engine._runner._graphs) == [1, 2, 4, 8, 16, 20]


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_step_is_launched_without_waiting_for_the_device(folder_of, device, family):
    engine = engine_of(folder_of(family), device, reuse_prefixes=False)
    expected, launch = engine.generate(prompts_of(6), GREEDY), engine._runner.launch

    def strictly(chunks):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(chunks)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    engine._runner.launch = strictly
    assert engine.generate(prompts_of(6), GREEDY) == expected


def test_the_cache_takes_its_share_of_the_free_memory(tmp_path):
    model_of("mixtral", max_position_embeddings=2**24).save_pretrained(tmp_path)
    free, before = torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()
    engine = Engine.from_pretrained(tmp_path, memory_fraction=0.01)
    assert 0.005 < (torch.cuda.memory_allocated() - before) / free < 0.02
    assert engine.max_seq_len == engine.cache_tokens
    with pytest.raises(ValueError, match=r"holds a cache of \d+ tokens, but max_seq_len is 16777216"):
        Engine.from_pretrained(tmp_path, memory_fraction=0.01, max_seq_len=2**24)
