"""The window pool: layers with a sliding window keep only that window."""

import random
from dataclasses import replace

import pytest
import torch

from ep_moe import Engine, SamplingParams
from ep_moe.engine.cache_sizes import divide_cache
from ep_moe.engine.scheduler import Limits
from ep_moe.engine.window_blocks import WindowPool
from ep_moe.models.families import build_model, config_of
from ep_moe.models.loading.vocabulary import Vocabulary
from tests.engine.test_scheduling import PaperRunner, following, paper_model
from tests.marks import slow_on_cpu
from tests.models.tiny import (
    EVERYTHING,
    GREEDY,
    WINDOWED,
    assert_all_blocks_free,
    assert_greedy,
    engine_of,
    prompts_of,
    shared_model,
    watch_steps,
    what_happened,
)
from tests.models.windowed import settings_of
from tests.multigpu.parallel.test_static_gpu import never_waiting

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", slow_on_cpu("mixtral")])
def test_greedy_tokens_and_logprobs_under_chunking_preemption_and_prefix_caching(folder_of, device, family):
    engine, prompts = engine_of(folder_of(family), device, **WINDOWED), prompts_of(4)
    steps, params = watch_steps(engine), replace(GREEDY, max_tokens=30)
    assert_greedy(shared_model(family), prompts, engine.generate(prompts, params), 30)
    assert what_happened(steps) == EVERYTHING
    assert len(engine._runner._caches[0]) == engine._limits.window_pool.num_blocks < engine._limits.num_blocks
    assert_all_blocks_free(engine)


class PaperWindowRunner(PaperRunner):
    """It also keeps each token, with all before it, in the window pool, and checks what every chunk can see there."""

    def __init__(self, model, limits, cuda_graphs):
        super().__init__(model, limits, cuda_graphs)
        self.window, self.pool = limits.window_pool.window, {}

    def window_slot(self, request, end, position):
        back = (end - 1) // self.block_size - position // self.block_size
        return request.window_table[-1 - back], position % self.block_size

    def launch(self, chunks, decodes):
        samples = super().launch(chunks, decodes)
        for writes in (True, False):
            for request, start, end, *_ in chunks:
                history = [self.cache[self.cache_slot(request, position)] for position in range(end)]
                for position in range(start if writes else max(start + 1 - self.window, 0), end):
                    if writes:
                        self.pool[self.window_slot(request, end, position)] = history[: position + 1]
                    assert self.pool[self.window_slot(request, end, position)] == history[: position + 1]
        return samples


@pytest.fixture
def paper_engine(monkeypatch):
    def make(limits, recurrent=False):
        return Engine(paper_model(recurrent), Vocabulary(5), limits, None, reuse_prefixes=True, cuda_graphs=False)

    monkeypatch.setattr("ep_moe.engine.engine.Runner", PaperWindowRunner)
    return make


def test_any_limits_give_each_request_its_own_window(paper_engine):
    rng = random.Random(0)
    for _ in range(150):
        block_size, blocks, batch, budget = rng.randint(1, 3), rng.randint(4, 60), rng.randint(1, 8), rng.randint(1, 20)
        longest, pool = blocks * block_size, WindowPool(rng.randint(1, 12), block_size, budget)
        pool = pool._replace(num_blocks=pool.needed_by(1) + rng.choice([0, 1, 4, 9, 30]))
        engine = paper_engine(Limits(batch, budget, longest, block_size, blocks, pool), recurrent=rng.random() < 0.2)
        known = [[]]
        for _ in range(2):  # the second call continues or cuts the first one's texts
            starts = [rng.choice(known)[: rng.randint(0, 50)] for _ in range(6)]
            prompts = [(start + rng.choices(range(2), k=rng.randint(1, 14)))[: longest - 1] for start in starts]
            params = [SamplingParams(max_tokens=rng.randint(1, 12), stop_token_ids=[4][: len(p) % 2]) for p in prompts]
            for prompt, done in zip(prompts, engine.generate(prompts, params), strict=True):
                known.append(whole := prompt + done.token_ids)
                assert done.token_ids == [following(whole[:end]) for end in range(len(prompt), len(whole))]
            assert_all_blocks_free(engine)


def test_a_prefix_is_reused_only_where_its_window_is_left(paper_engine):
    engine = paper_engine(Limits(1, 8, 400, 2, 400, WindowPool(5, 2, 8, num_blocks=24)))
    steps, text = watch_steps(engine), random.Random(0).choices(range(4), k=101)

    def reused(prompt):
        steps.clear()
        engine.generate([prompt], SamplingParams(max_tokens=9))
        return steps[0][0][1]

    assert reused(text) == 0
    assert reused([4] * 150) == 0  # it passes through the pool three times, but leaves the ends of others
    assert reused(text) == 100
    assert reused([*text[:40], 4, 4, 4]) == 0  # that window has gone
    assert reused([*text[:40], 4, 0, 4]) == 40  # and is now known as a place where prompts branch


@pytest.mark.parametrize("recurrent", [False, True])
def test_samples_share_a_prompt_that_is_scored(paper_engine, recurrent):
    engine = paper_engine(Limits(1, 8, 400, 2, 400, WindowPool(5, 2, 8, num_blocks=24)), recurrent)
    steps, text = watch_steps(engine), random.Random(0).choices(range(4), k=101)

    def score(chunks, samples):
        for chunk in chunks:
            for position in chunk.scored:
                chunk.request.prompt_scores.logprobs[position] = 0.0

    engine._runner.refine = score
    done = engine.generate([text], SamplingParams(n=3, max_tokens=80, prompt_logprobs=True))
    assert [len(each.token_ids) for each in done] == [80] * 3
    assert sum(min(end, 101) - min(start, 101) for step in steps for _, start, end in step) == 101 + 2


@pytest.mark.parametrize("max_batch_size", [1, 64, 1024])
@pytest.mark.parametrize(("name", "gib"), [("gpt-oss-20b", 50), ("gemma-4-26B-A4B", 20), ("gemma-4-26B-A4B", 8)])
def test_the_pools_fit_their_budget_and_hold_more_than_one_would(name, gib, max_batch_size):
    model = build_model(config_of(name, settings_of(name))).bfloat16()
    limits, budget = Limits(max_batch_size, 8192, 131072, 64, 0), gib * 2**30
    blocks, pool = divide_cache(model, limits, budget, None, 0)
    used = sum(cache.nbytes for cache in model.new_caches(blocks, 64, 1, pool.num_blocks))
    assert used <= budget
    assert used > 0.97 * budget or blocks == max_batch_size * 2048
    assert blocks >= 2048  # one longest sequence
    assert blocks * 64 * sum(cache.nbytes for cache in model.new_caches(1, 1, 1)) > used
    assert pool.num_blocks >= pool.needed_by(max_batch_size if name == "gpt-oss-20b" else 1)


def test_long_requests_come_before_the_windows_of_a_batch():
    model = build_model(config_of("gemma", settings_of("gemma-4-26B-A4B"))).bfloat16()
    limits = Limits(64, 8192, 262144, 64, 0)
    assert divide_cache(model, limits, 8 * 2**30, None, 0)[0] < 4096
    assert divide_cache(model, limits, 8 * 2**30, None, 262144)[0] >= 4096
    blocks, pool = divide_cache(model, Limits(1024, 8192, 8192, 64, 0), 20 * 2**30, None, 0)
    assert blocks > 2 * pool.num_blocks  # however large the batch may be, long requests gain
    assert divide_cache(model, limits, None, 4096, 0) == (64, None)  # a pool would be the larger


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text"])
def test_graphs_follow_the_moving_window_without_waiting_for_the_device(folder_of, device, family):
    options = WINDOWED | {"dtype": torch.bfloat16, "reuse_prefixes": False}
    eager, graphed = (engine_of(folder_of(family), device, cuda_graphs=use, **options) for use in (False, True))
    expected, launch = eager.generate(prompts_of(6), GREEDY), graphed._runner.launch
    assert graphed.generate(prompts_of(6), GREEDY) == expected
    assert graphed._runner._graphs
    graphed._runner.launch = never_waiting()(launch)
    assert graphed.generate(prompts_of(6), GREEDY) == expected
