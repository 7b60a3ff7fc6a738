"""Canaries for the private names of torch that need ranks: groups and DTensors. Nothing else of ours runs."""

import gc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from ep_moe._utils import torch_compat as compat


def mesh_of(device):
    return DeviceMesh.from_group(dist.group.WORLD, device.type)


def _timeout_of(device):
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=77))
    assert compat.timeout_of(group) == compat.timeout_of(group, torch.device("cpu")) == 77
    dist.destroy_process_group(group)


def _local_chunk(device):
    chunk = compat.local_chunk(distribute_tensor(torch.ones(3, 2, device=device), mesh_of(device), [Shard(0)]))
    assert (list(chunk.offsets), list(chunk.sizes)) == [([0, 0], [2, 2]), ([2, 0], [1, 2])][dist.get_rank()]


def _dtensor_parts_and_dtensor_from(device):
    tensor = distribute_tensor(torch.arange(4.0, device=device), mesh_of(device), [Shard(0)])
    local, spec = compat.dtensor_parts(tensor)
    assert local.data_ptr() == tensor.to_local().data_ptr()
    assert (compat.dtensor_from(2 * local, spec) + tensor).full_tensor().tolist() == [0, 3, 6, 9]


def _dtensor_like_and_replace_local(device):
    tensor = distribute_tensor(torch.arange(3.0, device=device), mesh_of(device), [Shard(0)])
    like = compat.dtensor_like(tensor, tensor.to_local().to("cpu", torch.bfloat16))
    compat.replace_local(like, 2 * like.to_local())
    assert like.is_cpu and (like + like).dtype == torch.bfloat16
    assert like.to(device).full_tensor().tolist() == [0, 2, 4]


@pytest.mark.parametrize(
    "canary",
    [
        _timeout_of,
        _local_chunk,
        _dtensor_parts_and_dtensor_from,
        _dtensor_like_and_replace_local,
    ],
)
def test_canary(run_ranks, canary):
    run_ranks(2, canary)


def _alone_on_a_store(device):
    """Symmetric memory looks a group up by its name, and then uses its store."""
    before = dist.get_pg_count()
    name = compat.group_on_store(dist.group.WORLD, (dist.get_rank(),)).group_name
    gc.collect()
    found = torch._C._distributed_c10d._resolve_process_group(name)
    count = found.get_group_store().add("key", 1)
    dist.barrier()
    return found.rank(), found.size(), count, dist.get_pg_count() - before


def test_group_on_store(run_ranks):
    assert run_ranks(2, _alone_on_a_store) == [(0, 1, 1, 0)] * 2
