"""The scheduler and the block manager, under pressure."""

import random
import zlib
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from ep_moe import Engine, SamplingParams
from ep_moe.engine.requests import Request
from ep_moe.engine.scheduler import Limits
from ep_moe.models.loading.vocabulary import Vocabulary
from tests.models.tiny import EVERYTHING, GREEDY, engine_of, model_of, prompts_of, watch_steps, what_happened
from tests.tiny_models import VOCAB


@pytest.mark.slow_on_cpu
def test_2000_requests_pass_through_a_small_cache(tmp_path, device):
    model = model_of("olmoe", num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    rng, prompts, stops = random.Random(0), prompts_of(2000), range(0, VOCAB, 9)
    params = [SamplingParams(temperature=0, max_tokens=rng.randint(1, 8), stop_token_ids=stops) for _ in prompts]
    params[::100] = [SamplingParams(temperature=0, max_tokens=40)] * 20
    params[1::100] = params[2::100] = params[::100]
    engine = engine_of(tmp_path, device, cache_tokens=120, max_batch_size=16, max_step_tokens=48)
    steps = watch_steps(engine)
    completions = engine.generate(prompts, params)

    assert what_happened(steps) == EVERYTHING
    assert engine._scheduler.blocks.num_free == engine._scheduler.blocks.num_blocks == 30
    whole = [torch.tensor(prompt + done.token_ids) for prompt, done in zip(prompts, completions, strict=True)]
    with torch.no_grad():
        best = model(torch.nn.utils.rnn.pad_sequence(whole, batch_first=True)).logits.argmax(2).tolist()
    for prompt, own, done, expected in zip(prompts, params, completions, best, strict=True):
        expected = expected[len(prompt) - 1 :][: own.max_tokens]
        end = next((index + 1 for index, token in enumerate(expected) if token in own.stop_token_ids), None)
        assert (done.token_ids, done.finish_reason) == (expected[:end], "stop" if end else "length")


def test_equal_prompts_are_computed_once_even_in_one_step(folder_of, device):
    engine = engine_of(folder_of("olmoe"), device, max_step_tokens=64, cache_tokens=128)
    steps, prompt = watch_steps(engine), list(range(16))
    first = engine.generate([prompt] * 3, GREEDY)
    assert steps[0] == [(0, 0, 16), (1, 12, 16), (2, 12, 16)]
    assert first[0].token_ids == first[1].token_ids == first[2].token_ids
    steps.clear()
    engine.generate([prompt + first[0].token_ids], GREEDY)  # a later turn finds the answer too
    assert steps[0] == [(0, 28, 30)]


def test_prefix_caching_can_be_switched_off(folder_of, device):
    engine = engine_of(folder_of("olmoe"), device, reuse_prefixes=False)
    steps = watch_steps(engine)
    engine.generate([list(range(12))] * 2, SamplingParams(max_tokens=1))
    assert "reused" not in what_happened(steps)


def following(tokens):
    return zlib.crc32(bytes(tokens)) % 5


def paper_model(recurrent=False):
    norm = torch.nn.RMSNorm(1)
    return SimpleNamespace(is_recurrent=recurrent, routed_experts=[], device=norm.weight.device, norm=norm)


class PaperRunner:
    """Keeps tokens where a model keeps their keys, and answers from what it finds in a request's blocks."""

    load = None

    def __init__(self, model, limits, cuda_graphs):
        self.recurrent, self.states = model.is_recurrent, defaultdict(list)
        self.block_size, self.max_step_tokens = limits.block_size, limits.max_step_tokens
        self.cache, self.latest = {}, {}

    def end_call(self):
        pass

    def cache_slot(self, request, position):
        return request.block_table[position // self.block_size], position % self.block_size

    def launch(self, chunks, decodes):
        assert 0 < sum(chunk.end - chunk.start for chunk in chunks) <= self.max_step_tokens
        for request, start, end, _, restores, *_ in chunks:
            state = self.states[request.slot] = (
                self.states[request.slot if restores is None else restores][:] if start else []
            )
            for position, token in enumerate(request.tokens[start:end] or [self.latest[request.slot]], start):
                self.cache[self.cache_slot(request, position)] = token
                state.append(token)
        results = []
        for request, _, end, samples, _, saves, *_ in chunks:
            history = [self.cache[self.cache_slot(request, position)] for position in range(end)]
            assert not self.recurrent or self.states[request.slot] == history
            if saves is not None:
                self.states[saves] = history
            if samples:
                self.latest[request.slot] = following(history)
                results.append((request, self.latest[request.slot], 0.0, None))
        return SimpleNamespace(wait=lambda: results)


def test_an_abort_does_not_search_the_queue(monkeypatch):
    monkeypatch.setattr("ep_moe.engine.engine.Runner", PaperRunner)
    model, searched = paper_model(), []
    engine = Engine(model, Vocabulary(5), Limits(1, 8, 8, 2, 4), None, reuse_prefixes=True, cuda_graphs=False)
    monkeypatch.setattr(Request, "__hash__", lambda self: searched.append(self) or id(self))
    ids = [engine.add_request([1], SamplingParams(max_tokens=1)) for _ in range(300)]
    for request_id in set(ids) - {7, 200}:
        engine.abort(request_id)
    assert len(searched) < 20 * len(ids)
    assert [token.index for _ in range(5) for token in engine.step()] == [7, 200]


@pytest.mark.parametrize("recurrent", [False, True])
def test_any_limits_give_each_request_its_own_history(monkeypatch, recurrent):
    monkeypatch.setattr("ep_moe.engine.engine.Runner", PaperRunner)
    rng, model = (
        random.Random(0),
        paper_model(recurrent),
    )
    for _ in range(400):
        block_size, blocks, batch, budget = rng.randint(1, 3), rng.randint(2, 40), rng.randint(1, 8), rng.randint(1, 30)
        longest = blocks * block_size
        limits = Limits(batch, budget, longest, block_size, blocks)
        engine = Engine(model, Vocabulary(5), limits, None, reuse_prefixes=True, cuda_graphs=False)
        for _ in range(2):  # the second call meets the first one's blocks
            prompts = [rng.choices(range(2), k=rng.randint(1, min(longest - 1, 9))) for _ in range(8)]
            params = [
                SamplingParams(max_tokens=rng.randint(1, 15), stop_token_ids=[4][: rng.randint(0, 1)]) for _ in prompts
            ]
            found = engine.generate(prompts, params)
            for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
                new = []
                while len(new) < min(own.max_tokens, longest - len(prompt)) and not set(new) & set(own.stop_token_ids):
                    new.append(following(prompt + new))
                assert found[index].token_ids == new
            assert engine._scheduler.blocks.num_free == blocks
