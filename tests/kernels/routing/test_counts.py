"""Counting the pairs that each expert gets."""

from collections import Counter

import pytest
import torch

from ep_moe.kernels.routing.counts import add_load


@pytest.mark.parametrize("tokens", [0, 1, 300])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("drops", [False, True])
def test_real_tokens_add_to_their_experts_and_to_the_dropped(any_device, tokens, padded, drops):
    torch.manual_seed(tokens)
    ids = torch.randint(-1, 7, (3, tokens), device=any_device).T  # -1, 5 and 6 are no experts
    served = ids.where(torch.rand(tokens, 3, device=any_device) < 0.7, -1) if drops else None
    padding = torch.rand(tokens, 1, device=any_device) < 0.3 if padded else None
    counts = torch.full((6,), 2**40, device=any_device)
    add_load(counts, ids, served, padding)

    real = [token for token in range(tokens) if not (padded and padding[token])]
    chosen = Counter(ids[real].flatten().tolist())
    dropped = served[real].flatten().tolist().count(-1) if drops else 0
    assert (counts - 2**40).tolist() == [*(chosen[expert] for expert in range(5)), dropped]
