"""The Engine on a trained model."""

import re
import sys

import pytest
import torch
import torch.distributed as dist
import transformers

from ep_moe import SamplingParams
from tests.cli.commands import TORCHRUN, finish, start
from tests.models.tiny import EVERYTHING, assert_greedy, engine_of, watch_steps, what_happened
from tests.tiny_models import GRANITE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

OPENING = "Here is a short fact for a class of children. "
PROMPTS = [
    OPENING + "The capital of France is",
    OPENING + "Water boils at",
    "def fibonacci(n):",
    "Once upon a time",
    OPENING + "The largest planet is",
    "Der schnelle braune Fuchs",
]
PARAMS = SamplingParams(temperature=0, max_tokens=12, logprobs=True, ignore_eos=True)


@pytest.fixture(scope="module")
def stock():
    return transformers.AutoModelForCausalLM.from_pretrained(
        GRANITE, dtype=torch.float32, experts_implementation="eager"
    )


def _generate(device):
    engine = engine_of(GRANITE, device, dtype=torch.float32, cache_tokens=48)
    steps = watch_steps(engine)
    completions = engine.generate([PROMPTS[:4], PROMPTS[4:], []][dist.get_rank()], PARAMS)
    del engine._runner.launch  # a cycle, which would keep the weights in a rank that stays up
    return completions, what_happened(steps)


@pytest.mark.parametrize("world", [1, 2, 3])
def test_greedy_tokens_and_logprobs(run_ranks, stock, world):
    results = run_ranks(world, _generate, timeout=1200)
    completions = [done for own, _ in results for done in own]
    assert_greedy(stock, [done.prompt_token_ids for done in completions], completions, PARAMS.max_tokens)
    assert "Paris" in completions[0].text
    assert results[0][1] == EVERYTHING


def test_two_ranks_each_load_into_far_less_host_memory_than_one():
    def peaks(world):
        command = [sys.executable, *TORCHRUN, "--nproc-per-node", world, "benchmarks/loading_memory.py", GRANITE]
        result = finish(start(command, CUDA_VISIBLE_DEVICES=""), 1200)
        assert result.returncode == 0, result.stderr
        print(report := result.stdout)
        return [float(gib) for gib in re.findall(r"([\d.]+) GiB at the peak", report)]

    (alone,), (first, second) = peaks(1), peaks(2)
    assert max(first, second) < 0.7 * alone
