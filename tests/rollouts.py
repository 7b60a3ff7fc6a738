"""Seeded rollouts, and what a trainer makes of the same tokens in each layout of its rows."""

import torch

import ep_moe
from ep_moe import SamplingParams

LAYOUTS = "packed", "left", "right"


def seeded(count, **options):
    """Greedy ones, plain ones, and some that the Engine samples again."""
    kinds = [{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.95}, {"temperature": 0.7, "presence_penalty": 0.5}]
    return [SamplingParams(seed=index, logprobs=True, **kinds[index % 4], **options) for index in range(count)]


def results(completions):
    return [(done.token_ids, done.logprobs) for done in completions]


def trained_logprobs(model, prompts, new_tokens, layout, device):
    """For each request, a tensor with the log-probabilities of its new tokens."""
    rows = [prompt + new for prompt, new in zip(prompts, new_tokens, strict=True)]
    if layout == "packed":
        ids = torch.tensor([[token for row in rows for token in row]], device=device)
        positions = torch.cat([torch.arange(len(row), device=device) for row in rows])[None]
        flat = torch.nn.functional.pad(ep_moe.token_logprobs(model, ids, position_ids=positions)[0], (1, 0))
        own = flat.split([len(row) for row in rows])
    else:
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_side=layout).to(device)
            for parts in ([torch.tensor(row) for row in rows], [torch.ones(len(row), dtype=torch.long) for row in rows])
        )
        padded = torch.nn.functional.pad(ep_moe.token_logprobs(model, ids, attention_mask=mask), (1, 0))
        own = [row[real.bool()] for row, real in zip(padded, mask, strict=True)]
    return [row[len(prompt) :] for row, prompt in zip(own, prompts, strict=True)]


def assert_trainer_agrees(model, prompts, rollouts, layout, device):
    """Return a loss on the rollouts."""
    ours = trained_logprobs(model, prompts, [tokens for tokens, _ in rollouts], layout, device)
    assert [row.tolist() for row in ours] == [logprobs for _, logprobs in rollouts]
    return -torch.cat(ours).mean()
