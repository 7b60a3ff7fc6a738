"""Gradients where the ranks use different parameters or layers: those of one process, or an error on all ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe import parallelize
from tests.marks import slow_on_cpu
from tests.multigpu.parallel.test_static_gpu import never_waiting
from tests.multigpu.training.branching_models import Looped, Tasks, full_gradients, task_loss
from tests.training.models import (
    HIDDEN,
    Block,
    Net,
    adamw,
    assert_match,
    batch,
    own_loss,
)


def _mesh(device, shape):
    return init_device_mesh(device.type, shape)


def _one_task_each(device, shape, options, trained=None):
    rank, world, stock, model = dist.get_rank(), dist.get_world_size(), Tasks(**options), Tasks(**options)
    for name, parameter in [*stock.named_parameters(), *model.named_parameters()]:
        parameter.requires_grad = trained is None or trained in name or "heads" in name
    parallelize(model, mesh=_mesh(device, shape))
    for step in range(2):  # in the second, other parameters go unused
        model.zero_grad(), stock.zero_grad()
        task_loss(model, rank, device, (rank + step) % 4).backward()
        sum(task_loss(stock, other, "cpu", (other + step) % 4) / world for other in range(world)).backward()
        assert_match(full_gradients(model), full_gradients(stock))
        assert model.heads[-1].weight.grad is None
    adamw(model.parameters(), foreach=True).step()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 2), {}),
        ((2, 1), {"all_heads": True}),
        ((1, 2), {"reentrant": False}),
        slow_on_cpu((2, 2), {"reentrant": True}),
        slow_on_cpu((2, 1, 2), {}),
        ((1, 2), {"head_dtype": torch.float64}),
    ],
)
def test_parameters_that_only_some_ranks_use(run_ranks, shape, options):
    run_ranks(torch.Size(shape).numel(), _one_task_each, shape, options)


@pytest.mark.parametrize(
    ("shape", "trained", "reentrant"), [((1, 2), "stems", None), ((2, 1), "stems", False), ((2, 1), "extras", False)]
)
def test_a_frozen_model_that_needs_a_gradient_on_only_some_ranks(run_ranks, shape, trained, reentrant):
    run_ranks(2, _one_task_each, shape, {"reentrant": reentrant}, trained)


def _accumulate(device, shape, switch, mixed):
    """With two experts all are chosen, so rounding cannot change the routing."""
    rank, stock = dist.get_rank(), Tasks(experts=2)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if mixed else None
    model = parallelize(Tasks(experts=2), mesh=_mesh(device, shape), mp_policy=policy)
    for micro, tasks in enumerate([(1, 1), (0, 2), (3, 0)]):
        if switch:
            getattr(model, switch)(micro == 2)
        task_loss(model, rank, device, tasks[rank], micro).backward()
        sum(task_loss(stock, other, "cpu", task, micro) / 2 for other, task in enumerate(tasks)).backward()
    assert_match(full_gradients(model), full_gradients(stock), 3e-2 if mixed else 1e-5)


@pytest.mark.parametrize(
    ("shape", "switch", "mixed"),
    [
        ((1, 2), None, False),
        ((1, 2), "set_requires_gradient_sync", False),
        ((1, 2), "set_requires_gradient_sync", True),
        ((2, 1, 1), "set_requires_all_reduce", False),
        ((2, 1), "set_reshard_after_backward", False),
    ],
)
def test_other_parameters_in_each_micro_batch(run_ranks, shape, switch, mixed):
    run_ranks(2, _accumulate, shape, switch, mixed)


class _Exits(Net):
    def forward(self, ids):
        first = self.blocks[0](self.embed(ids))
        return self.head(first), self.head(self.blocks[1](first))


def _different_layers(device):
    rank, ids = dist.get_rank(), batch(dist.get_rank(), device=device)
    with pytest.raises(RuntimeError, match=r"loss must reach the same layers: .* nothing, rank 1 has blocks\.1"):
        parallelize(_Exits())(ids)[rank].sum().backward()
    parts = parallelize(nn.ModuleDict({"block": Block(4), "a": nn.Linear(HIDDEN, 2), "b": nn.Linear(HIDDEN, 2)}))
    with pytest.raises(RuntimeError, match="has a forward pass of a, rank 1 has a forward pass of b"):
        parts["ab"[rank]](parts["block"](torch.ones(3, HIDDEN, device=device)))
    model = parallelize(Net())
    model.head.bias.requires_grad = rank == 0
    with pytest.raises(RuntimeError, match=r"train the same parameters: where rank 0 has head\.bias"):
        model(ids)


def test_ranks_that_cannot_share_a_pass_all_raise(run_ranks):
    run_ranks(2, _different_layers)


def _different_members(device, ep_size):
    first = dist.get_rank() == 0
    for others, theirs in [((1,), "a call of blocks.1"), ((), "the end of the model")]:
        model = parallelize(Looped(experts=6), ep_size=ep_size)
        model.order = (0, 1)
        own_loss(model, device).backward()
        model.order = (0, 0) if first else (0, *others)
        with pytest.raises(RuntimeError, match=f"rank 0 has a call of blocks.0, rank 1 has {theirs}"):
            own_loss(model, device)
    model = Looped(experts=6)
    model.a, model.b = model._modules.pop("blocks")
    model.blocks, model.order = [model.a, model.b], [int(first)]  # no module lists them
    with pytest.raises((RuntimeError, ValueError), match=r"b\.moe\.experts.* a\.moe\.experts|in different layers"):
        own_loss(parallelize(model, ep_size=ep_size), device)


@pytest.mark.parametrize(("world", "ep_size"), [(2, 1), (3, 3)])
def test_ranks_that_call_different_layers_all_raise(run_ranks, world, ep_size):
    run_ranks(world, _different_members, ep_size)


def _never_waits(device):
    model = parallelize(Tasks(head_dtype=torch.float64), max_tokens=16)
    ids, task = batch(dist.get_rank(), device=device), dist.get_rank()

    def step():
        (model(ids, task)[task].square().mean() + ep_moe.aux_loss(model)).backward()
        ep_moe.clip_grad_norm_(model.parameters(), 1.0)

    step(), step()
    with never_waiting():
        step()
    return model.heads[1 - task].weight.grad is not None


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu(run_ranks):
    assert run_ranks(2, _never_waits) == [True, True]
