"""Peer memory is used only where it is allowed, and only after real rows have come through it."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from ep_moe.parallel import Dispatcher
from ep_moe.parallel.dispatch.transports import peer_buffers

NO_MULTICAST = "TORCH_SYMM_MEM_DISABLE_MULTICAST"


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [("NCCL_P2P_DISABLE", "1", False), ("NCCL_P2P_LEVEL", "LOC", False), ("NCCL_P2P_DISABLE", "0", True)],
)
def test_nccls_switches_are_honoured(monkeypatch, name, value, allowed):
    monkeypatch.setattr(_symmetric_memory, "get_backend", lambda device: "CUDA")
    monkeypatch.setenv(name, value)
    assert peer_buffers.obstacle_here(torch.device("cuda", 0), 2) == (None if allowed else f"{name} is {value}")


@pytest.mark.parametrize("before", [None, "0"])
def test_multicast_is_off_during_the_rendezvous_alone(monkeypatch, before):
    monkeypatch.setattr(os, "environ", {} if before is None else {NO_MULTICAST: before})
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(peer_buffers, "_rendezvous", 0)
    monkeypatch.setattr(_symmetric_memory, "_SymmetricMemory", SimpleNamespace(empty_strided_p2p=lambda *_: None))
    monkeypatch.setattr(
        _symmetric_memory, "rendezvous", lambda *_: SimpleNamespace(buffer_ptrs=[os.environ.get(NO_MULTICAST)])
    )
    assert peer_buffers.allocate_symmetric(8, None, torch.device("cuda", 0))[1] == ["1"]
    assert os.environ.get(NO_MULTICAST) == before


def _dispatch(device, fault):
    """Barriers pass, but rank 1 does not reach rank 0's rows."""
    allocate, collect_into = peer_buffers.allocate_symmetric, peer_buffers.collect_into
    nowhere = torch.zeros(32 * 2**20, dtype=torch.uint8, device=device)

    def lose_writes(size, *args):
        buffer, addresses = allocate(size, *args)
        elsewhere = nowhere.data_ptr() + (buffer.data_ptr() - nowhere.data_ptr()) % 128
        return buffer, [elsewhere, *addresses[1:]] if size > 8 * peer_buffers.PAD_WORDS else addresses

    def read_stale(out, *args):
        collect_into(out, *args)
        out[0, -1] = 0

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(peer_buffers, "_opened", {})
        if dist.get_rank() == 1 and fault == "written by":
            patch.setattr(peer_buffers, "allocate_symmetric", lose_writes)
        if dist.get_rank() == 1 and fault == "read from":
            patch.setattr(peer_buffers, "collect_into", read_stale)
        dispatcher, x = Dispatcher(2), torch.full((1, 8), dist.get_rank() + 1.0, device=device)
        ids = torch.tensor([[0, 1]], device=device)
        with torch.no_grad():
            out = dispatcher.run(lambda here: here.x * (dist.get_rank() + 1), x, ids, ids.float())
        assert torch.equal(out, 3 * x)
        return dispatcher.describe(device)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (None, "peer memory: "),
        ("written by", "all-to-all: rank 0 got wrong trial rows, written by ranks [1]"),
        ("read from", "all-to-all: rank 1 got wrong trial rows, read from ranks [0]"),
    ],
    ids=["sound", "lost writes", "stale reads"],
)
def test_peer_memory_that_loses_rows_is_not_used(run_with_peers, fault, expected):
    for description in run_with_peers(2, _dispatch, fault):
        assert description.startswith(expected)
