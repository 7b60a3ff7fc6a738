"""Balancing and recomputation when the experts are split."""

from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from ep_moe import aux_loss, expert_load, parallelize, router_z_loss, track_routing, update_balance
from ep_moe.hf.compat import enable_activation_checkpointing
from tests.marks import slow_on_cpu
from tests.training.models import Net, assert_match, batch, build, gradients_of, loss_of
from tests.training.test_balance import logit_layer


def _losses_and_biases(device, name, ep_size, with_main_loss):
    def loss_on(model, rank, device):
        main = loss_of(model, batch(rank, device=device))
        return aux_loss(model) + 0.1 * router_z_loss(model) + (main if with_main_loss else 0)

    split, whole, world = parallelize(build(name), ep_size=ep_size), track_routing(build(name)), dist.get_world_size()
    if name != "ours":
        enable_activation_checkpointing(split, use_reentrant=False)
    loss_on(split, dist.get_rank(), device).backward()
    sum(loss_on(whole, rank, "cpu") / world for rank in range(world)).backward()
    for model in (split, whole):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    assert_match(gradients_of(split), gradients_of(whole))
    assert expert_load(split).tolist() == expert_load(whole).tolist()
    for model in (split, whole):
        update_balance(model)
    biases = [{key: bias.cpu() for key, bias in model.named_buffers() if "bias" in key} for model in (split, whole)]
    assert all(bias.any() for bias in biases[0].values())
    assert_match(*biases)


@pytest.mark.parametrize("with_main_loss", [True, False])
@pytest.mark.parametrize("name", ["ours", "deepseek_v3"])
@pytest.mark.parametrize(("world", "ep_size"), [slow_on_cpu(2, 2), (4, 2)])
def test_losses_counts_and_biases_match_one_process(run_ranks, world, ep_size, name, with_main_loss):
    run_ranks(world, _losses_and_biases, name, ep_size, with_main_loss)


@dataclass
class _Output:
    logits: torch.Tensor
    balance: torch.Tensor


class _Skipping(Net):
    def forward(self, ids, depth):
        x = self.embed(ids)
        for block in self.blocks[:depth]:
            x = block(x)
        return _Output(self.head(x), aux_loss(self))


def _own_losses(device):
    model = parallelize(_Skipping())
    for depth in (2, 1, 2):
        out = model(batch(dist.get_rank(), device=device), depth)
        assert aux_loss(model) == out.balance
        (aux_loss(model) if depth == 1 else out.logits.mean() + out.balance).backward()


def test_a_model_that_skips_layers_and_asks_for_its_own_loss(run_ranks):
    run_ranks(2, _own_losses)


def _under_ddp(device):
    model = DistributedDataParallel(logit_layer(device, top_k=1))
    model(torch.eye(4, device=device)[[dist.get_rank()] * 3])
    return expert_load(model).tolist()


def test_the_load_under_ddp_covers_all_ranks(run_ranks):
    assert run_ranks(2, _under_ddp) == [[[3, 3, 0, 0]]] * 2


def _near_tie(device, reentrant):
    gradients = []
    for nudge in (0, 1e-6):
        moe, calls = parallelize(logit_layer(device, top_k=1, normalize=False)), []

        def raise_expert_2(router, args, calls=calls, nudge=nudge):
            calls.append(None)
            return args[0] + torch.tensor([0, 0, nudge * (len(calls) - 1), 0], device=device)

        moe.router.register_forward_pre_hook(raise_expert_2)
        x = torch.tensor([[1, 0, 1 - 1e-7, 0]] * (1 + dist.get_rank()), device=device, requires_grad=True)
        checkpoint(moe, x, use_reentrant=reentrant).square().sum().backward()
        assert len(calls) == 2
        gradients.append(gradients_of(moe) | {"x": x.grad})
    assert_match(gradients[1], gradients[0])
    return [bool(expert.any()) for expert in gradients[1]["experts.down_proj"]]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_tie_that_flips_in_recomputation_keeps_its_expert(run_ranks, reentrant):
    assert run_ranks(2, _near_tie, reentrant) == [[True, False, False, False]] * 2
