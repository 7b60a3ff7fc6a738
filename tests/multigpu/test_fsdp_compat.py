"""Canaries for what the package does inside FSDP2. Nothing else of ours runs."""

import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from ep_moe._utils import fsdp_compat as compat
from tests.multigpu.test_torch_compat import mesh_of


def unit(device):
    """y = 2x, and a bias of zeros."""
    layer = nn.Linear(2, 2, device=device)
    layer.load_state_dict({"weight": 2 * torch.eye(2), "bias": torch.zeros(2)})
    return fully_shard(layer, mesh=mesh_of(device))


def ones(device):
    return torch.ones(1, 2, device=device, requires_grad=True)


def _sharded_parameters_and_sharded_by_gathered(device):
    layer = unit(device)
    sharded = list(layer.parameters())
    assert list(map(id, compat.sharded_parameters(layer))) == list(map(id, sharded))
    layer.unshard()
    assert compat.sharded_by_gathered(layer)[layer.weight] is sharded[0]


def _overwritten_parameters(device):
    layer = unit(device)
    assert compat.overwritten_parameters(layer) == []
    layer.bias = nn.Parameter(torch.ones(2, device=device))
    assert list(map(id, compat.overwritten_parameters(layer))) == [id(layer.bias)]


def _reread_dtypes(device):
    layer = unit(device).requires_grad_(False)
    layer(ones(device)).sum().backward()
    layer.requires_grad_()
    compat.reread_dtypes(layer)
    layer(ones(device)).sum().backward()
    assert layer.bias.grad.full_tensor().tolist() == [1, 1]


def _start_backward_at(device):
    layer, inside = unit(device), []
    layer.register_forward_hook(lambda module, args, out: inside.append(module.bias * 3), prepend=True)
    layer(ones(device))
    compat.start_backward_at(layer, inside)
    inside[0].sum().backward()
    assert layer.bias.grad.full_tensor().tolist() == [3, 3]


def _hook_weakly(device):
    layer, events = unit(device), []
    compat.hook_weakly(layer, lambda: events.append("backward"), lambda node: events.append("node"))
    layer(ones(device)).sum().backward()
    assert events == ["node", "backward"]
    out = layer(ones(device))
    del layer
    gc.collect()
    with pytest.raises(RuntimeError, match="deleted before its backward pass"):
        out.sum().backward()


def _restart_if_reduced(device):
    class Twice(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], checkpoint(self[0], x, use_reentrant=True), use_reentrant=True)

    model = fully_shard(Twice(unit(device)), mesh=mesh_of(device))
    model[0].register_forward_pre_hook(compat.restart_if_reduced, prepend=True)
    model(ones(device)).sum().backward()
    assert model[0].bias.grad.full_tensor().tolist() == [3, 3]


def _reduce_what_any_rank_used(device):
    class OwnLayer(nn.Sequential):
        def forward(self, x):
            return self[dist.get_rank()](x)

    model = fully_shard(OwnLayer(*(nn.Linear(2, 2, device=device) for _ in range(3))), mesh=mesh_of(device))
    compat.reduce_what_any_rank_used(model, lambda used: [True] * 4 + [False] * 2)
    model(ones(device)).sum().backward()
    assert [model[index].bias.grad.full_tensor().tolist() for index in range(2)] == [[0.5, 0.5]] * 2
    assert model[2].bias.grad is None


@pytest.mark.parametrize(
    "canary",
    [
        _sharded_parameters_and_sharded_by_gathered,
        _overwritten_parameters,
        _reread_dtypes,
        _start_backward_at,
        _hook_weakly,
        _restart_if_reduced,
        _reduce_what_any_rank_used,
    ],
)
def test_canary(run_ranks, canary):
    run_ranks(2, canary)
