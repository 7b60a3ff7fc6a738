"""Requests that come and go between steps, with every option."""

import json
import random
import sys
from dataclasses import replace

import pytest
import torch

from ep_moe import SamplingParams
from ep_moe.engine import runner
from tests.engine.oracle import SCHEMA, assert_right, come_and_go
from tests.marks import slow_on_cpu
from tests.models.tiny import EVERYTHING, GREEDY, engine_of, prompts_of, shared_model, watch_steps, what_happened
from tests.multigpu.parallel.test_static_gpu import never_waiting
from tests.tiny_models import END, VOCAB, byte_tokenizer


@pytest.fixture
def engine(folder_of, device):
    return engine_of(folder_of("olmoe"), device, tokenizer=byte_tokenizer())


def drain(engine):
    tokens = []
    while engine.has_work():
        tokens += engine.step()
    return tokens


@pytest.mark.parametrize("family", ["olmoe", slow_on_cpu("kimi_linear"), slow_on_cpu("gemma4_text")])
def test_random_adds_and_aborts_give_transformers_results(folder_of, device, family, monkeypatch):
    monkeypatch.setattr(runner, "_LOGITS_AT_ONCE", 3 * VOCAB)
    engine = engine_of(folder_of(family), device, tokenizer=byte_tokenizer())
    steps, rows, logits = watch_steps(engine), [], engine._model.logits
    monkeypatch.setattr(engine._model, "logits", lambda x: rows.append(len(x)) or logits(x))
    for result in come_and_go(engine, 0, 30):
        assert_right(shared_model(family), *result, engine.tokenizer)
    assert what_happened(steps) >= EVERYTHING
    assert max(rows) <= engine._limits.max_batch_size < max(end - start for step in steps for _, start, end in step)


def test_a_request_joins_those_that_run_and_a_bad_one_changes_nothing(engine):
    assert (engine.has_work(), engine.step()) == (False, [])
    long = engine.add_request([1, 2], GREEDY)
    tokens = engine.step() + engine.step()
    for prompt, params, cause in [
        ([], None, "the prompt is empty"),
        ([1], {"n": 2}, "expected a SamplingParams"),
        ([1], SamplingParams(logit_bias={VOCAB: 1}), f"logit_bias holds the id {VOCAB}"),
        ([1], SamplingParams(min_tokens=1, stop_token_ids=range(VOCAB)), "every token is a stop token"),
        ([1], SamplingParams(json_schema={"type": "thing"}), "json_schema cannot be enforced"),
        ([1], SamplingParams(json_schema={"type": "array", "uniqueItems": True}), "uniqueItems"),
        ([1], SamplingParams(json_schema={"type": "integer", "minimum": 2, "maximum": 1}), "cannot be enforced"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            engine.add_request(prompt, params)
    short = engine.add_request([3], replace(GREEDY, max_tokens=2))
    assert engine.stats()[:2] == (1, 1)
    for call in (lambda: engine.generate([[1]]), lambda: engine.update_weights(shared_model("olmoe"))):
        with pytest.raises(RuntimeError, match=f"request {long} has not ended"):
            call()
    ends = [token for token in tokens + drain(engine) if token.completion]
    assert [token.index for token in ends] == [short, long]
    assert_right(shared_model("olmoe"), [1, 2], GREEDY, ends[1].completion)


def test_logits_that_are_not_finite_end_their_request_alone(engine):
    weights = {name: tensor.clone() for name, tensor in shared_model("olmoe").state_dict().items()}
    weights["model.embed_tokens.weight"][9] = torch.nan
    engine.update_weights(weights)
    good = engine.add_request([1, 2], GREEDY)
    for options in ({}, {"top_logprobs": 2}, {"json_schema": SCHEMA}, {"prompt_logprobs": True, "max_tokens": 0}):
        engine.add_request([9, 1], replace(GREEDY, **options))
    done = {token.index: token for token in drain(engine) if token.completion}
    assert_right(shared_model("olmoe"), [1, 2], GREEDY, done.pop(good).completion)
    assert [(token.token_id, token.completion.finish_reason) for token in done.values()] == [(None, "error")] * 4
    assert all("not finite" in token.completion.error for token in done.values())


def test_samples_share_their_prompt_and_differ_and_repeat(folder_of, device):
    engine = engine_of(folder_of("olmoe"), device, cache_tokens=256)
    steps, prompt = watch_steps(engine), list(range(41))
    params = SamplingParams(n=3, seed=5, max_tokens=6, prompt_logprobs=True)
    first = engine.generate([prompt, [1]], params)
    assert sum(min(end, 41) - min(start, 41) for step in steps for index, start, end in step if not index) == 41 + 2
    assert [done.prompt_token_ids for done in first] == [prompt] * 3 + [[1]] * 3
    assert first[0].prompt_logprobs == first[2].prompt_logprobs != first[3].prompt_logprobs == []
    tokens = [done.token_ids for done in first[:3]]
    assert [done.token_ids for done in engine.generate([prompt], params)] == tokens
    assert engine.generate([prompt], replace(params, n=1))[0].token_ids == tokens[0]
    tokens += [done.token_ids for done in engine.generate([prompt], replace(params, seed=6))]
    assert len(set(map(tuple, tokens))) == 6


def test_asking_for_top_logprobs_changes_no_sampled_token(engine):
    plain = SamplingParams(seed=1, max_tokens=8, top_p=0.9, temperature=0.8)
    first, second = engine.generate([[1, 2]] * 2, [plain, replace(plain, top_logprobs=256)])
    assert first.token_ids == second.token_ids


def test_a_text_as_long_as_the_cache_is_scored(engine):
    prompt = random.Random(0).choices(range(VOCAB), k=engine.max_seq_len)
    params = replace(GREEDY, max_tokens=0, prompt_logprobs=True, top_logprobs=2, routing=True)
    for _ in range(2):  # the second meets the first in the prefix cache
        (done,) = engine.generate([prompt], params)
        assert_right(shared_model("olmoe"), prompt, params, done)
        assert done.routing.shape[1] == len(prompt) and (done.routing >= 0).all()


def test_stop_strings_cut_the_text_and_never_show_in_a_stream(engine):
    alphabet = dict.fromkeys(engine.tokenizer("abé", add_special_tokens=False)["input_ids"], 100)
    base = SamplingParams(max_tokens=16, temperature=3, logit_bias=alphabet)
    stops = [["ab"], ["aab", "ba"], ["é"], ["bé", "aaa"], ["abab", "b"], ["never"]] * 2
    params = [replace(base, seed=seed, stop=stop) for seed, stop in enumerate(stops)]
    whole = engine.generate([[1]] * len(params), [replace(own, stop=()) for own in params])
    tokens, reasons = list(engine.stream([[1]] * len(params), params)), set()
    for index, (stop, free) in enumerate(zip(stops, whole, strict=True)):
        own = [token for token in tokens if token.index == index]
        texts = [engine.tokenizer.decode(free.token_ids[:end]) for end in range(1, 17)]
        end = next((end for end, text in enumerate(texts) if any(string in text for string in stop)), 15)
        cut = min((texts[end].index(string) for string in stop if string in texts[end]), default=None)
        done = own[-1].completion
        assert (done.token_ids, done.text) == (free.token_ids[: end + 1], texts[end][:cut])
        assert done.finish_reason == ("length" if cut is None else "stop")
        assert "".join(token.text for token in own) == done.text
        reasons.add(done.finish_reason)
    assert reasons == {"stop", "length"}


def test_min_tokens_outlasts_stop_strings_and_a_special_token_is_one_too(engine):
    (letter,) = engine.tokenizer("a", add_special_tokens=False)["input_ids"]
    (done,) = engine.generate([[1]], replace(GREEDY, logit_bias={letter: 100}, stop="aa", min_tokens=4))
    assert (len(done.token_ids), done.text) == (5, "aaa")
    (done,) = engine.generate([[1]], replace(GREEDY, logit_bias={END: 100}, stop=engine.tokenizer.decode([END])))
    assert (done.token_ids, done.text, done.finish_reason) == ([END], "", "stop")


def test_sampled_answers_follow_their_schema(engine):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 3, "maximum": 40}, "minItems": 2, "maxItems": 4}
    for done in engine.generate(prompts_of(2), SamplingParams(json_schema=json.dumps(schema), n=3, seed=0)):
        numbers = json.loads(done.text)
        assert done.finish_reason == "stop" and 2 <= len(numbers) <= 4 and all(3 <= each <= 40 for each in numbers)


def test_an_answer_may_indent_but_not_without_end(engine):
    newline, space, tab = engine.tokenizer("\n \t", add_special_tokens=False)["input_ids"]
    schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1}
    (done,) = engine.generate(
        [[1]], replace(GREEDY, json_schema=schema, logit_bias={newline: 100, space: -100, tab: -100})
    )
    assert done.text == "[\n1\n]"
    (done,) = engine.generate([[1]], replace(GREEDY, json_schema=schema, logit_bias={space: 100}))
    assert done.text == "[ 1 ]"


def test_a_grammar_that_fails_midway_ends_its_request_alone(engine):
    failing, other = (engine.add_request([1], replace(GREEDY, json_schema=SCHEMA, max_tokens=25)) for _ in range(2))
    tokens = engine.step() + engine.step() + engine.step()
    engine._added[failing][0].grammar.add(END)  # which puts the parser in its error state
    tokens += drain(engine)
    done = {token.index: token.completion for token in tokens}
    assert (done[failing].finish_reason, done[failing].text) == ("error", '{"')
    assert done[failing].error.startswith("json_schema cannot be followed")
    assert "".join(token.text for token in tokens if token.index == failing) == '{"'
    assert_right(shared_model("olmoe"), [1], replace(GREEDY, json_schema=SCHEMA), done[other], engine.tokenizer)


@pytest.mark.gpu
def test_options_keep_the_graphs_and_never_wait_for_the_device(engine):
    refine = engine._runner.refine
    engine._runner.refine = never_waiting()(refine)
    for result in come_and_go(engine, 0, 30):
        assert_right(shared_model("olmoe"), *result, engine.tokenizer)
    assert engine._runner._graphs


def test_what_a_request_lacks_is_named(folder_of, monkeypatch):
    for name, value in (("stop", "a"), ("json_schema", {})):
        with pytest.raises(ValueError, match=f"{name} needs a tokenizer"):
            engine_of(folder_of("olmoe"), "cpu").add_request([1], SamplingParams(**{name: value}))
    monkeypatch.setitem(sys.modules, "llguidance.hf", None)
    monkeypatch.setattr("ep_moe.engine.grammar._compilers", {})
    with pytest.raises(ValueError, match=r"pip install 'ep-moe\[json\]'"):
        engine_of(folder_of("olmoe"), "cpu", tokenizer=byte_tokenizer()).add_request(
            [1], SamplingParams(json_schema={})
        )
