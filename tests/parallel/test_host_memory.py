"""The life of pinned memory, with a stand-in for CUDA's runtime and with the real one."""

import ctypes
import os
import sys
from unittest import mock

import pytest
import torch

from ep_moe.parallel.host_memory import PinnedPool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are pages pinned")


def _is_mapped(address):
    return ctypes.CDLL(None).msync(ctypes.c_void_p(address), ctypes.c_size_t(1), 0) == 0


@pytest.fixture
def runtime():
    with mock.patch.multiple(torch.cuda, cudart=mock.DEFAULT, device=mock.DEFAULT, synchronize=mock.DEFAULT) as cuda:
        cuda["cudart"]().cudaHostRegister.return_value = 0
        yield cuda["cudart"]()


def test_pages_are_reused_and_then_unpinned_while_they_are_mapped(runtime):
    pool, shape, seen = PinnedPool(torch.device("cuda", 0)), torch.Size([2**21]), []
    runtime.cudaHostUnregister.side_effect = lambda address: seen.append((address, _is_mapped(address)))
    part = pool.empty(shape, torch.float32)[:5]
    address, other = part.data_ptr(), pool.empty(shape, torch.float32)
    assert other.data_ptr() != address
    del part
    again = pool.empty(shape, torch.float32)
    assert again.data_ptr() == address and runtime.cudaHostRegister.call_count == 2
    expected = {(address, True), (other.data_ptr(), True)}
    del pool, other
    assert not seen
    del again
    assert set(seen) == expected and not _is_mapped(address)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_get_pinned_pages(runtime):
    tensor = PinnedPool(torch.device("cuda", 0)).empty(torch.Size([2**21]), torch.float32).fill_(1)
    if not (child := os.fork()):
        try:
            os._exit(_is_mapped(tensor.data_ptr()))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and tensor.sum() == 2**21


@pytest.mark.gpu
def test_cuda_pins_an_address_again_once_its_pool_is_gone(device):
    """Linux soon gives the same address out again, and CUDA refuses one that it still holds to be pinned."""
    addresses, values = [], torch.arange(2.0**21, device=device)
    for turn in range(8):
        tensor = PinnedPool(device).empty(values.shape, values.dtype).copy_(values + turn, non_blocking=True)
        assert tensor.is_pinned() and torch.equal(tensor.to(device, non_blocking=True), values + turn)
        addresses.append(tensor.data_ptr())
        del tensor
        assert not _is_mapped(addresses[-1])
    assert len(set(addresses)) < len(addresses)
