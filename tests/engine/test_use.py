"""Parameters, text, streams, routing, and what a call refuses."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel

import ep_moe
from ep_moe import Engine, SamplingParams
from tests.models.tiny import (
    GREEDY,
    assert_greedy,
    engine_of,
    model_of,
    prompts_of,
    shared_model,
    stock_logprobs,
    watch_steps,
)
from tests.tiny_models import VOCAB, byte_tokenizer, save_tiny_checkpoint

FAMILY = "olmoe"


@pytest.fixture
def engine(folder_of, device):
    return engine_of(folder_of(FAMILY), device, tokenizer=byte_tokenizer())


def assert_usable(engine):
    assert_greedy(shared_model(FAMILY), prompts_of(2), engine.generate(prompts_of(2), GREEDY))
    assert engine._scheduler.blocks.num_free == engine._scheduler.blocks.num_blocks


def test_a_seeded_request_gives_the_same_tokens_alone_and_in_a_batch(engine):
    prompts = prompts_of(8)
    filters = [{}, {"top_k": 20}, {"top_p": 0.8}, {"min_p": 0.1, "temperature": 0.7}] * 2
    seeds = [0, 1, -1, 2**64 - 2, 4, 5, 6, 7]
    params = [SamplingParams(max_tokens=12, seed=seed, **own) for seed, own in zip(seeds, filters, strict=True)]
    batch = engine.generate(prompts, params)
    assert batch == [engine.generate([prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]
    assert engine.generate(prompts[:1], params[4]) != batch[:1]


def test_unseeded_requests_differ_and_follow_torchs_seed(engine):
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([tuple(done.token_ids) for done in engine.generate([[1]] * 3, SamplingParams(max_tokens=6))])
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == 3


def test_each_request_has_its_own_filters_and_logprobs_come_before_them(folder_of, device):
    logprobs = stock_logprobs(shared_model(FAMILY), [3], [0])[0]
    ranked = logprobs.exp().sort(descending=True)
    forms = {
        3: {"top_k": 3, "temperature": 50},
        2: {"top_p": float(ranked.values[0] + ranked.values[1] / 2)},
        4: {"min_p": float(ranked.values[3:5].mean() / ranked.values[0])},
        1: {"temperature": 1e-4},
    }
    params = [
        SamplingParams(max_tokens=1, seed=seed, logprobs=True, **own) for seed in range(40) for own in forms.values()
    ]
    completions = Engine.from_pretrained(folder_of(FAMILY), device=device).generate([[3]] * len(params), params)
    for offset, kept in enumerate(forms):
        assert {done.token_ids[0] for done in completions[offset::4]} == set(ranked.indices[:kept].tolist())
    assert all(done.logprobs[0] == pytest.approx(logprobs[done.token_ids[0]].item(), abs=1e-4) for done in completions)


def test_stop_tokens_and_limits(engine):
    (free,) = engine.generate([[7]], GREEDY)
    stop = free.token_ids[5]
    (stopped,) = engine.generate([[7]], replace(GREEDY, stop_token_ids=[stop]))
    assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[: free.token_ids.index(stop) + 1], "stop")
    assert stopped.text == byte_tokenizer().decode(stopped.token_ids[:-1])
    assert len(stopped.logprobs) == len(stopped.token_ids)
    (cut,) = engine.generate([[7] * (engine.max_seq_len - 2)], SamplingParams(ignore_eos=True))
    assert (len(cut.token_ids), cut.finish_reason, cut.logprobs, cut.routing) == (2, "length", None, None)
    assert engine.generate([]) == []


def test_text_and_the_end_tokens_come_from_the_checkpoint(tmp_path, device):
    engine = Engine.from_pretrained(save_tiny_checkpoint(tmp_path), device=device)
    ends = transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id
    params = SamplingParams(seed=0, max_tokens=60)
    ids = byte_tokenizer()("héllo")["input_ids"]
    first, *others = engine.generate(["héllo", ids, np.array(ids), torch.tensor(ids)], params)
    assert [first] * 3 == others
    assert [token in ends for token in first.token_ids] == [False] * (len(first.token_ids) - 1) + [True]
    assert len(engine.generate([ids], replace(params, ignore_eos=True))[0].token_ids) == 60


def test_a_stream_gives_the_same_tokens_and_text(engine):
    prompts, params = prompts_of(5), SamplingParams(seed=3, max_tokens=20, logprobs=True)
    tokens = list(engine.stream(prompts, params))
    assert [token.index for token in tokens] != sorted(token.index for token in tokens)
    for index, done in enumerate(engine.generate(prompts, params)):
        own = [token for token in tokens if token.index == index]
        assert [token.token_id for token in own] == done.token_ids == own[-1].completion.token_ids
        assert [token.logprob for token in own] == pytest.approx(done.logprobs, abs=1e-4)
        assert [token.completion for token in own[:-1]] == [None] * (len(own) - 1)
        assert "".join(token.text for token in own) == done.text
        assert any(token.text for token in own[:-1])


def test_text_keeps_the_space_between_a_prompt_and_its_completion(folder_of, device):
    backend = Tokenizer(WordLevel({f"▁w{id}": id for id in range(VOCAB)}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    engine = engine_of(
        folder_of(FAMILY), device, tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    )
    tokens = list(engine.stream(["w5 w6"], GREEDY))
    assert [token.text for token in tokens] == [f" w{token.token_id}" for token in tokens]
    assert tokens[-1].completion.text == "".join(token.text for token in tokens)
    with pytest.raises(TypeError, match="tokenizer is a str"):
        engine_of(folder_of(FAMILY), device, tokenizer="name")


@pytest.mark.parametrize("taken", [0, 5])
def test_an_open_stream_holds_the_engine_until_it_is_dropped(engine, taken):
    stream = engine.stream(prompts_of(6), GREEDY)
    for _ in range(taken):
        next(stream)
    for call in (lambda: engine.generate([[1]]), lambda: engine.update_weights(shared_model(FAMILY))):
        with pytest.raises(RuntimeError, match="stream is still open"):
            call()
    del stream
    assert_usable(engine)


@pytest.mark.parametrize("family", ["olmoe", "kimi_linear"])
def test_closing_a_stream_keeps_the_cached_prefixes(folder_of, device, family):
    engine = engine_of(folder_of(family), device, cache_tokens=256, max_batch_size=32)
    earlier, short, long = list(range(9)), list(range(20, 29)), list(range(40, 100))
    engine.generate([earlier], GREEDY)
    stream = engine.stream([short, long], GREEDY)
    assert next(stream).index == 0  # with the long prompt begun, and a step under way
    stream.close()
    assert engine._scheduler.blocks.num_free == engine._scheduler.blocks.num_blocks
    steps, prompts = watch_steps(engine), [earlier, short, long]
    assert_greedy(shared_model(family), prompts, engine.generate(prompts, GREEDY))
    starts = [start for _, start, _ in sorted(steps[0])]
    assert starts == [8, 8, 16 if family == "olmoe" else 0]  # a recurrent state has no snapshot there


def test_an_interrupted_call_leaves_no_half_written_prefix(engine, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(engine._model.layers[1].mlp, "forward", interrupt)
        patch.setattr(engine._model.layers[1].self_attn, "step", interrupt)
        with pytest.raises(KeyboardInterrupt):
            engine.generate(prompts_of(2)[1:], GREEDY)
    assert_usable(engine)


def test_logits_that_are_not_finite_raise(engine):
    weights = {name: tensor.clone() for name, tensor in shared_model(FAMILY).state_dict().items()}
    weights["model.embed_tokens.weight"][9] = torch.nan
    engine.update_weights(weights)
    with pytest.raises(FloatingPointError, match=r"prompts\[1\]"):
        engine.generate([[1, 2], [1, 9]], GREEDY)
    engine.update_weights(shared_model(FAMILY))
    assert_usable(engine)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_the_routing_is_transformers_own_and_replays(folder_of, device, family):
    model, prompts = model_of(family), prompts_of(6)
    for done in engine_of(folder_of(family), device).generate(prompts, replace(GREEDY, routing=True)):
        tokens = torch.tensor([done.prompt_token_ids + done.token_ids])
        with ep_moe.record_routing(model) as record:
            logits = model(tokens).logits
        assert torch.equal(done.routing[:, :-1].sort().values, record.ids[:, 0, :-1].sort().values)
        assert (done.routing[:, -1] == -1).all()
        with ep_moe.replay_routing(model, done.routing):
            torch.testing.assert_close(model(tokens).logits, logits)


def test_the_callers_autocast_and_inference_mode_change_nothing(folder_of, device):
    with torch.inference_mode(), torch.autocast(device.type):
        engine = engine_of(folder_of(FAMILY), device)
        completions = engine.generate(prompts_of(2), GREEDY)
    assert_greedy(shared_model(FAMILY), prompts_of(2), completions)
    engine.update_weights(shared_model(FAMILY))
    assert_usable(engine)


def test_bad_calls_are_refused_before_any_step(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine._runner, "launch", None)
        for prompts, params, cause in [
            ([[1], []], None, r"prompts\[1\] is empty"),
            ([""], None, r"prompts\[0\] is empty"),
            ([[1] * 64], None, "64 tokens.*max_seq_len, 64"),
            ([[1, VOCAB]], None, f"id {VOCAB}"),
            ([[-1]], None, "id -1"),
            ([[1.0]], None, "float"),
            ([[True]], None, "bool"),
            ([[[1]]], None, "holds a list"),
            (["caf\udce9"], None, "not valid Unicode"),
            ("hello", None, "prompts is a str"),
            ([1, 2], None, r"prompts\[0\] is a int"),
            ([[1]], [GREEDY] * 2, "params has 2 entries"),
            ([[1]], {"temperature": 0}, "expected a SamplingParams"),
            ([[1]], SamplingParams(stop_token_ids=[VOCAB]), f"stop_token_ids holds the id {VOCAB}"),
        ]:
            for call in (engine.generate, engine.stream):
                with pytest.raises((ValueError, TypeError), match=cause):
                    call(prompts, params)
    assert_usable(engine)


def test_the_default_device_changes_nothing(engine, device):
    params = [GREEDY, SamplingParams(max_tokens=4, seed=1, top_p=0.8), SamplingParams(max_tokens=4)]
    prompts, runs = prompts_of(3), []
    for default in ("cpu", "meta", device):
        torch.manual_seed(0)
        with torch.device(default):
            answers = engine.generate(prompts, [replace(each, routing=True) for each in params])
        runs.append([(done.token_ids, done.routing.tolist()) for done in answers])
    assert runs[0] == runs[1] == runs[2]


def test_a_dropped_engine_frees_its_memory_at_once(folder_of, device):
    engine = engine_of(folder_of(FAMILY), device)
    assert_usable(engine)
    parts = weakref.ref(engine._runner), weakref.ref(engine._model.layers[0].mlp.experts.down_proj)
    del engine
    assert [part() for part in parts] == [None, None]


def test_text_needs_a_tokenizer(folder_of):
    with pytest.raises(ValueError, match="no tokenizer files"):
        Engine.from_pretrained(folder_of(FAMILY)).generate(["hello"])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temperature", [-1, float("nan"), float("inf"), 1e-40, "1", None]),
        ("top_p", [-0.1, 1.5, float("nan")]),
        ("min_p", [2]),
        ("top_k", [-1, 1.5, True]),
        ("max_tokens", [0, None]),
        ("seed", [2**64, 0.5]),
        ("stop_token_ids", [3, "end", ["end"]]),
        ("logprobs", [5]),
        ("stop", ["", ["a", ""], [3], 3, "\udce9", ["a"] * 257, "a" * 1025]),
        ("n", [0, 10**6, 2.0]),
        ("top_logprobs", [-1, True, 10**6]),
        ("prompt_logprobs", [1]),
        ("min_tokens", [-1, 257]),
        ("logit_bias", [[1], {"1": 1}, {1: "1"}, {1: float("nan")}, {1: 1e9}]),
        ("repetition_penalty", [0, -1, float("nan"), 10**400]),
        ("presence_penalty", [float("inf"), None]),
        ("frequency_penalty", [float("nan")]),
        ("json_schema", ["{", [], {"enum": {1}}, True]),
    ],
)
def test_bad_parameters(name, values):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=name):
            SamplingParams(**{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_seq_len": 129},
        {"max_seq_len": 0},
        {"cache_tokens": 50, "max_seq_len": 100},
        {"max_step_tokens": 0},
        {"block_size": 0},
        {"memory_fraction": 1.5},
        {"dtype": torch.int8},
        {"device": "meta"},
        {"fp8_activations": "off"},
    ],
)
def test_bad_options(folder_of, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} is"):
        Engine.from_pretrained(folder_of(FAMILY), **options)
