"""Under DeepSpeed, ranks that use different parameters get the right gradients or an error."""

import pytest
import torch.distributed as dist
from torch import nn

import ep_moe
from tests.multigpu.integrations.test_deepspeed import _engine, _held_here
from tests.multigpu.training.branching_models import TASKS, Tasks, full_gradients, task_loss
from tests.training.models import (
    Net,
    assert_match,
    batch,
    own_loss,
    sgd,
)


def _tasks_under_deepspeed(device, stage, reentrant):
    from deepspeed.utils import safe_get_full_grad

    rank, stock, model = dist.get_rank(), Tasks(), Tasks(reentrant=reentrant)
    if reentrant:  # only the recomputed blocks differ
        model.heads, model.stems = (nn.ModuleList([parts[0]] * TASKS) for parts in (model.heads, model.stems))
    engine = _engine(model, 2, stage, optimizer=sgd)
    loss = task_loss(engine, rank, device, rank + 1)
    if stage:
        with pytest.raises(RuntimeError, match=r"ZeRO 1 and 2 need every rank to use the same .*(extras|stems)"):
            engine.backward(loss)
        return
    engine.backward(loss)
    sum(task_loss(stock, other, "cpu", other + 1) / 2 for other in range(2)).backward()
    expected = _held_here(model, full_gradients(stock))
    assert_match({name: safe_get_full_grad(model.get_parameter(name)).cpu() for name in expected}, expected)


@pytest.mark.parametrize(("stage", "reentrant"), [(0, None), (1, None), (2, None), (2, True)])
def test_under_deepspeed_they_are_right_or_refused(run_ranks, stage, reentrant):
    pytest.importorskip("deepspeed")
    run_ranks(2, _tasks_under_deepspeed, stage, reentrant)


class _TwoOrders(Net):
    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks[:: -1 if dist.get_rank() else 1]:
            x = block.moe.shared(x)
        return {"logits": self.head(self.blocks[0].moe.experts(x[0], ids[0, :, None] % 4, x[0, :, :1])[None])}


def _order_under_deepspeed(device):
    engine = _engine(_TwoOrders(), 2, 2, optimizer=sgd)
    with pytest.raises(RuntimeError, match=r"in one order.* has blocks\.1\.moe\.shared\.weight, rank 1 has blocks\.0"):
        engine.backward(engine(batch(0, device=device))["logits"].sum())


def test_zero_2_refuses_the_same_parameters_in_another_order(run_ranks):
    pytest.importorskip("deepspeed")
    run_ranks(2, _order_under_deepspeed)


def _late_under_deepspeed(device):
    model = Net()
    model.head.requires_grad_(False)
    engine = _engine(model, 2, 1, optimizer=sgd)
    model.head.requires_grad_()
    with pytest.raises(RuntimeError, match=r"head\.weight was added or unfrozen after deepspeed\.initialize"):
        own_loss(engine, device)
    optimizer = sgd((model := Net()).parameters())
    with pytest.raises(ValueError, match="build it after add_lora"):
        _engine(ep_moe.add_lora(model, 2), 2, 0, optimizer=optimizer)


def test_deepspeed_refuses_parameters_that_it_would_not_train(run_ranks):
    pytest.importorskip("deepspeed")
    run_ranks(2, _late_under_deepspeed)
