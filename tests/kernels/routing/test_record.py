"""The Engine's record of the chosen experts, against a loop."""

import torch

from ep_moe.kernels.routing.record import record_choices


def test_choices_are_kept_and_counted_but_for_padding(any_device):
    ids, slots = torch.randint(5, (4, 70, 2), generator=torch.Generator().manual_seed(0)).int(), [6, -1, 0, 2]
    table, load = torch.full((7, 70, 2), -7, dtype=torch.int16), torch.arange(350).view(70, 5)
    found = table.to(any_device, copy=True), load.to(any_device, copy=True)
    record_choices(*found, ids.to(any_device), torch.tensor(slots, device=any_device).int())
    for token, slot in enumerate(slots):
        if slot >= 0:
            table[slot] = ids[token]
            for layer, experts in enumerate(ids[token]):
                for expert in experts:
                    load[layer, expert] += 1
    assert torch.equal(found[0].cpu(), table)
    assert torch.equal(found[1].cpu(), load)
