"""With `exact=True`, a request's tokens and log-probabilities depend on that request alone."""

import pytest
import torch

from ep_moe import Engine, SamplingParams
from tests.marks import slow_on_cpu
from tests.models.tiny import (
    EVERYTHING,
    GREEDY,
    WINDOWED,
    assert_greedy,
    engine_of,
    model_of,
    prompts_of,
    watch_steps,
    what_happened,
)
from tests.rollouts import results, seeded

FAMILIES = ["qwen3_moe", "gpt_oss", *map(slow_on_cpu, ["granitemoe", "olmoe", "mixtral"])]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_is_right_and_has_the_same_bits_alone_and_in_any_batch(family, device, tmp_path):
    model, prompts, params = (
        model_of(family, hidden_act="silu"),
        prompts_of(6),
        seeded(6, max_tokens=14, top_logprobs=3),
    )
    model.save_pretrained(tmp_path)
    assert_greedy(model, prompts[:2], engine_of(tmp_path, device, exact=True).generate(prompts[:2], GREEDY))

    options = {"exact": True, "dtype": torch.bfloat16}
    roomy = engine_of(tmp_path, device, **options, max_step_tokens=64, reuse_prefixes=False, cuda_graphs=False)
    alone = [roomy.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
    engine = engine_of(tmp_path, device, **options, **WINDOWED if family == "gpt_oss" else {})
    steps, together = watch_steps(engine), engine.generate(prompts, params)
    assert results(together) == results(alone)
    assert [done.top_logprobs for done in together] == [done.top_logprobs for done in alone]
    assert family == "gpt_oss" or what_happened(steps) == EVERYTHING

    scored = engine.generate([prompts[4] + alone[4].token_ids], SamplingParams(max_tokens=0, prompt_logprobs=True))
    assert scored[0].prompt_logprobs[-14:] == alone[4].logprobs


@pytest.mark.parametrize(
    "family, options, message",
    [
        ("deepseek_v3", {}, "model_type is 'deepseek_v3', but exact mode covers only"),
        ("mixtral", {}, "hidden_act is 'gelu'"),
        ("qwen3_moe", {"dispatch_dtype": torch.float8_e4m3fn}, "dispatch_dtype rounds"),
        ("qwen3_moe", {"exact": "no"}, "exact is 'no'"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(folder_of, device, family, options, message):
    with pytest.raises(ValueError, match=message):
        Engine.from_pretrained(folder_of(family), device=device, **{"exact": True} | options)
