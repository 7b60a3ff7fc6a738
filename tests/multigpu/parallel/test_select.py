"""The selector takes the first transport of its list that works on all ranks."""

import pytest
import torch
import torch.distributed as dist

from ep_moe.parallel import Dispatcher
from ep_moe.parallel.dispatch.transports import select
from ep_moe.parallel.dispatch.transports.all_to_all import AllToAllTransport
from ep_moe.parallel.dispatch.transports.base import first_obstacle, raise_together


class RuledOut(AllToAllTransport):
    uses_peer_memory = True

    @staticmethod
    def obstacle(group, device):
        return first_obstacle("no cable" if group.rank() == 1 else None, group)


class FailsToOpen(AllToAllTransport):
    def open(self, timeout):
        raise_together(f"no answer in {timeout} s" if self.group.rank() == 1 else None, self.group)


class Works(AllToAllTransport):
    name = "new"


def _describe(device, peer_memory):
    dispatcher = Dispatcher(2, peer_memory=peer_memory, timeout=7)
    x, ids = torch.full((1, 4), dist.get_rank() + 1.0, device=device), torch.tensor([[0, 1]], device=device)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(select, "TRANSPORTS", [RuledOut, FailsToOpen, Works, AllToAllTransport])
        try:
            assert torch.equal(dispatcher.run(lambda here: here.x, x, ids, ids.float()), 2 * x)
        except ValueError as error:
            return str(error)
    return dispatcher.describe(device)


@pytest.mark.parametrize(
    ("peer_memory", "expected"),
    [
        (None, "new: no cable; no answer in 7 s"),
        (False, "new: peer_memory is False; no answer in 7 s"),
        (True, "peer_memory is True, but no cable"),
    ],
)
def test_it_takes_the_first_that_works_and_says_why(run_ranks, peer_memory, expected):
    assert run_ranks(2, _describe, peer_memory) == [expected] * 2
