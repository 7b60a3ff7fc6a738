"""Routing, rebalancing and weight sync, for families whose tensors' names or routers differ from the Engine's own."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import ep_moe
from tests.marks import slow_on_cpu
from tests.models.tiny import GREEDY, assert_greedy, engine_of, model_of, prompts_of

SHORT = replace(GREEDY, max_tokens=2, routing=True)


@torch.no_grad()
def _route_rebalance_and_update(device, folder, family):
    model, prompts = model_of(family), prompts_of(2, seed=dist.get_rank())[1:]
    engine = engine_of(folder, device, spare_slots=1)
    (done,), first = engine.generate(prompts, SHORT), engine.placements
    with ep_moe.record_routing(model) as record:
        model(torch.tensor([done.prompt_token_ids + done.token_ids]))
    assert torch.equal(done.routing[:, :-1].sort().values, record.ids[:, 0, :-1].sort().values)

    assert engine.rebalance() != first
    assert_greedy(model, prompts, engine.generate(prompts, SHORT), SHORT.max_tokens)
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.roll(1, -1))
    engine.update_weights(model)
    assert_greedy(model, prompts, engine.generate(prompts, SHORT), SHORT.max_tokens)


@pytest.mark.parametrize(
    "family",
    [
        "qwen3_5_moe",
        "minimax_m2",
        "gpt_oss",
        *map(slow_on_cpu, ["kimi_k25", "qwen3_next", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "gemma4_text"]),
    ],
)
def test_routing_rebalancing_and_new_weights(run_ranks, folder_of, family):
    run_ranks(2, _route_rebalance_and_update, folder_of(family), family)
