"""Padded steps with prompts, their graphs, and the warm-up."""

import json
from dataclasses import replace

import pytest
import torch
from triton.runtime.jit import JITFunction

from ep_moe import SamplingParams
from ep_moe.engine.graphs import MAX_PREFILLS
from ep_moe.models.layers import SparseMLP
from tests.models.quantized_files import gguf_model, q4_k_m, write_fp8, write_gguf
from tests.models.tiny import GREEDY, WINDOWED, assert_greedy, engine_of, model_of, prompts_of, shared_model
from tests.processes import output_of
from tests.tiny_models import VOCAB

SHORT = replace(GREEDY, max_tokens=4, routing=True)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "qwen3_5_moe", "glm5_next"])
def test_padding_reaches_no_expert_cache_count_or_record(folder_of, device, family, monkeypatch):
    prompts, rows, run_locally = prompts_of(4), [], SparseMLP.run_locally

    def counted(mlp, x, ids, *others):
        if len(ids) > WINDOWED["max_batch_size"]:  # it has prompts
            rows.append((len(ids), int((ids >= 0).all(1).sum())))
        return run_locally(mlp, x, ids, *others)

    monkeypatch.setattr(SparseMLP, "run_locally", counted)
    results = []
    for pads in (False, True):
        monkeypatch.setattr("ep_moe.engine.runner.pads_prompts", lambda _, pads=pads: pads)
        engine = engine_of(folder_of(family), device, cuda_graphs=False, **WINDOWED)
        rows.clear()
        done = engine.generate(prompts, SHORT)
        results.append(([real for _, real in rows if real > 2], [each.routing for each in done], engine.expert_load()))
    assert {padded for padded, _ in rows} == {16}
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert_greedy(shared_model(family), prompts, done, SHORT.max_tokens)


@pytest.mark.gpu
def test_a_step_with_more_prefills_than_a_graph_holds_runs_eagerly(folder_of, device):
    options = {"max_batch_size": MAX_PREFILLS + 1, "max_step_tokens": 256, "cache_tokens": 1024}
    engine, params = engine_of(folder_of("qwen3_moe"), device, **options), replace(SHORT, max_tokens=1)
    for count, graphs in ((MAX_PREFILLS + 1, []), (MAX_PREFILLS, [128]), (MAX_PREFILLS - 1, [128])):
        prompts = [[count, token] for token in range(count)]
        assert_greedy(shared_model("qwen3_moe"), prompts, engine.generate(prompts, params), 1)
        assert list(engine._runner._prompt_graphs) == graphs


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "glm5_next", "FP8", "GGUF"])
def test_no_step_after_the_warm_up_compiles_or_captures(folder_of, tmp_path, device, family, monkeypatch):
    if family == "GGUF":  # its two layers have different formats
        path = write_gguf(gguf_model("granitemoe", 256), tmp_path / "model.gguf", q4_k_m)
    elif family == "FP8":
        path = write_fp8(model_of("olmoe", hidden_size=384, intermediate_size=128), tmp_path)
    else:
        path = folder_of(family)
    options = {"dtype": torch.bfloat16, "max_batch_size": 12, "max_step_tokens": 300, "cache_tokens": 2048}
    engine = engine_of(path, device, warm_up=True, **options)
    assert not engine.expert_load().any()
    plain = SamplingParams(seed=1, top_k=5, top_p=0.9, max_tokens=3, logprobs=True)
    further = replace(plain, prompt_logprobs=True, top_logprobs=2, repetition_penalty=1.2, n=2)
    jobs = [([[(token * length) % VOCAB for token in range(length)]], plain) for length in (1, 2, 3, 17, 33, 120)]
    jobs += [(prompts_of(count, count), params) for count in (1, 2, 3, 7, 30) for params in (plain, further)]
    with monkeypatch.context() as patch:
        patch.setattr(JITFunction, "_do_compile", lambda kernel, key, *_: pytest.fail(f"{kernel} compiles for {key}"))
        patch.setattr(torch.cuda, "CUDAGraph", None)
        found = [engine.generate(*job) for job in jobs]
    eager = engine_of(path, device, cuda_graphs=False, **options)
    assert found == [eager.generate(*job) for job in jobs]


@pytest.mark.parametrize("all_cases", ["", pytest.param("1", marks=pytest.mark.slow)])
def test_the_warm_up_meets_every_kernel_of_published_models(monkeypatch, all_cases):
    monkeypatch.setenv("ALL_CASES", all_cases)
    found = json.loads(output_of("tests.engine.build_warm_up"))
    assert "routing.topk._choose_kernel" in next(iter(found.values()))["warm_up"]  # it is inside a custom operator
    assert {case: kernels["later"] for case, kernels in found.items()} == {case: [] for case in found}


def test_a_bad_warm_up_setting_is_refused(folder_of, device, monkeypatch):
    with pytest.raises(ValueError, match="warm_up is 'off'"):
        engine_of(folder_of("olmoe"), device, warm_up="off")
    monkeypatch.setenv("EP_MOE_WARM_UP", "no")
    with pytest.raises(ValueError, match="EP_MOE_WARM_UP is 'no'"):
        engine_of(folder_of("olmoe"), device)
