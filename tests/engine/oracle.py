"""What a request should give, by transformers' logits and logits processors, and a client that comes and goes."""

import random
from collections import Counter, defaultdict

import torch
import transformers

from ep_moe import SamplingParams
from tests.models.tiny import prompts_of
from tests.tiny_models import VOCAB

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "é"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_pattern": None, "whitespace_flexible": False},  # so that the answers can be listed
}
_ANSWERS = [f'{{"a":"{a}","b":{b}}}'.encode() for a in "xé" for b in ("true", "false")]


def processed(logits, history, prompt_length, params, tokenizer):
    """[V]: the logits of the token after `history`, as the sampler should see them."""
    steps, new = [], history[prompt_length:]
    if params.logit_bias:
        steps.append(transformers.SequenceBiasLogitsProcessor({(t,): b for t, b in params.logit_bias.items()}))
    if params.repetition_penalty != 1:
        steps.append(transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty))
    if params.min_tokens and params.stop_token_ids:
        stops = list(params.stop_token_ids)
        steps.append(transformers.MinNewTokensLengthLogitsProcessor(prompt_length, params.min_tokens, stops))
    logits = transformers.LogitsProcessorList(steps)(torch.tensor([history]), logits[None].clone())[0]
    for token, count in Counter(new).items():  # OpenAI's formula, which transformers lacks
        logits[token] -= count * params.frequency_penalty + params.presence_penalty
    if params.json_schema is not None:
        assert params.json_schema == SCHEMA
        spellings = [tokenizer(answer.decode(), add_special_tokens=False)["input_ids"] for answer in _ANSWERS]
        allowed = torch.tensor([ids[len(new)] for ids in spellings if ids[: len(new)] == new])
        logits = torch.full_like(logits, -torch.inf).index_copy(0, allowed, logits[allowed])
    return logits


def assert_right(model, prompt, params, done, tokenizer=None):
    """For a greedy request without stop strings."""
    tokens, start = prompt + done.token_ids, len(prompt)
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0]
    for at in range(start, len(tokens)):
        assert tokens[at] == processed(logits[at - 1], tokens[:at], start, params, tokenizer).argmax()
    assert not set(done.token_ids[:-1]) & set(params.stop_token_ids)
    is_whole = params.json_schema is not None and done.text.encode() in _ANSWERS
    stopped = is_whole or set(done.token_ids[-1:]) & set(params.stop_token_ids)
    assert done.finish_reason == ("stop" if stopped else "length")
    assert stopped or len(done.token_ids) == params.max_tokens

    logprobs = logits[:-1].log_softmax(1)
    chosen = logprobs.gather(1, torch.tensor(tokens[1:], dtype=torch.int64)[:, None])[:, 0]
    for found, tops, asked, rows in [
        (done.prompt_logprobs, done.prompt_top_logprobs, params.prompt_logprobs, slice(start - 1)),
        (done.logprobs, done.top_logprobs, params.logprobs, slice(start - 1, None)),
    ]:
        assert (found is not None, tops is not None) == (asked, asked and params.top_logprobs > 0)
        if found is not None:
            torch.testing.assert_close(torch.tensor(found), chosen[rows], atol=1e-4, rtol=0)
        for top, row in zip(tops, logprobs[rows], strict=True) if tops is not None else ():
            for expected in (row.topk(params.top_logprobs).values, row[list(top)]):
                torch.testing.assert_close(torch.tensor(list(top.values())), expected, atol=1e-4, rtol=0)


def random_params(rng):
    options = {
        "n": rng.randint(2, 3),
        "top_logprobs": rng.randint(1, 4),
        "prompt_logprobs": True,
        "stop_token_ids": range(rng.randrange(3), VOCAB, 3),
        "min_tokens": 3,
        "logit_bias": {rng.randrange(VOCAB): rng.uniform(-3, 6) for _ in range(9)},
        "repetition_penalty": rng.choice([0.3, 1.8]),
        "presence_penalty": rng.choice([-3.0, 2.0]),
        "frequency_penalty": rng.choice([-1.5, 1.0]),
    }
    own = {name: value for name, value in options.items() if rng.random() < 0.3} | {"max_tokens": rng.randint(3, 14)}
    if rng.random() < 0.15:
        own |= {"json_schema": SCHEMA, "min_tokens": 0, "stop_token_ids": (), "max_tokens": 25}
    elif rng.random() < 0.15:
        own |= {"prompt_logprobs": True, "min_tokens": 0, "max_tokens": 0}
    return SamplingParams(temperature=0, logprobs=True, **own)


def come_and_go(engine, seed, count):
    """Add and abort at random between steps. Return (prompt, params, completion) for each sample that ended."""
    rng, asked, tokens, aborted = random.Random(seed), {}, defaultdict(list), set()
    prompts = prompts_of(count, seed)
    for step in range(10_000):
        while prompts and (rng.random() < 0.3 or step == 30):  # the ranks have all their requests after that step
            prompt, params = prompts.pop(), random_params(rng)
            asked[engine.add_request(prompt, params)] = prompt, params
        if asked and rng.random() < 0.1:
            engine.abort(victim := rng.choice(list(asked)))
            aborted.add(victim)
        for token in engine.step():
            assert token.index not in aborted
            tokens[token.index, token.sample].append(token)
        if step >= 30 and not engine.has_work():
            break
    running, waiting, free_blocks, total_blocks = engine.stats()
    assert (running, waiting, free_blocks) == (0, 0, total_blocks)

    results = []
    for index, (prompt, params) in asked.items():
        for own in (tokens[index, sample] for sample in range(params.n)):
            if index in aborted and not (own and own[-1].completion):
                continue
            done = own[-1].completion
            assert [token.completion for token in own[:-1]] == [None] * (len(own) - 1)
            assert [token.token_id for token in own] == (done.token_ids or [None])
            assert "".join(token.text for token in own) == done.text
            assert [token.top_logprobs for token in own] == (done.top_logprobs or [None] * len(own))
            assert (own[0].prompt_logprobs, own[0].prompt_top_logprobs) == (
                done.prompt_logprobs,
                done.prompt_top_logprobs,
            )
            results.append((prompt, params, done))
    assert count / 2 < len(results) < sum(params.n for _, params in asked.values())
    return results
