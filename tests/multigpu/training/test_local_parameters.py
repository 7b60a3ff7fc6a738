"""Parameters that are plain tensors while their layer runs: on one rank, all the dense ones."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from ep_moe import add_lora, parallelize
from tests.tiny_models import tiny_model
from tests.training.models import (
    HIDDEN,
    Block,
    Net,
    adamw,
    assert_match,
    build_oracle,
    gradients_of,
    mean_loss,
    own_loss,
    weights_of,
)


class Scaled(Block):
    """Autograd hands both scalars of a sum the very same gradient."""

    def __init__(self, reentrant=None):
        super().__init__(4)
        self.a, self.b, self.reentrant = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(0.25)), reentrant

    def part(self, x):
        return (self.a + self.b) * self.moe(self.norm(x))

    def forward(self, x):
        return x + (self.part(x) if self.reentrant is None else checkpoint(self.part, x, use_reentrant=self.reentrant))


def _scaled_net(reentrant):
    model = Net()
    model.blocks = nn.ModuleList(Scaled(reentrant) for _ in range(2))
    return model


def _accumulate(device, reentrant):
    whole, model = _scaled_net(None), parallelize(_scaled_net(reentrant))
    mean_loss(whole, dist.get_world_size(), micro_batches=2).backward()
    for micro in range(2):
        model.set_requires_gradient_sync(micro == 1)
        (own_loss(model, device, micro=micro) / 2).backward()
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    assert_match(gradients_of(model), gradients_of(whole))


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_sum_of_parameters_in_a_part_that_is_recomputed(run_ranks, world, reentrant):
    run_ranks(world, _accumulate, reentrant)


def _call_a_layer(device):
    whole, model, x = _scaled_net(None), parallelize(_scaled_net(False)), torch.randn(6, HIDDEN)
    whole.blocks[1](x).square().sum().backward()
    model.blocks[1](x.to(device)).square().sum().backward()
    assert_match(gradients_of(model.blocks[1]), gradients_of(whole.blocks[1]))
    assert model.head.weight.grad is None


def test_a_layer_that_is_called_alone(run_ranks):
    run_ranks(1, _call_a_layer)


def _without_copies(device):
    model, seen = parallelize(Net()), {}
    for module in (model.head, model.blocks[0].norm):
        module.register_forward_pre_hook(lambda module, args: seen.update({module: module.weight.data_ptr()}))
    own_loss(model, device)
    return [address == module.weight.to_local().data_ptr() for module, address in seen.items()]


def test_one_rank_copies_no_weights(run_ranks):
    assert run_ranks(1, _without_copies) == [[True, True]]


def _hooks(device):
    model = Net()
    model.unused = nn.Linear(2, 2)
    for parameter in parallelize(model).parameters():
        parameter.register_hook(lambda grad: grad * 0)
    own_loss(model, device).backward()
    assert model.unused.weight.grad is None and not model.head.weight.grad.to_local().any()


def test_a_gradient_hook_runs_only_for_a_parameter_that_was_used(run_ranks):
    run_ranks(1, _hooks)


def _with_a_policy(device):
    model = parallelize(Net(), mp_policy=MixedPrecisionPolicy())
    model.blocks[0].unshard()
    return type(model.blocks[0].norm.weight)


def test_any_policy_keeps_fsdp_on_one_rank(run_ranks):
    assert run_ranks(1, _with_a_policy) == [nn.Parameter]


def _after_a_failure(device, error, in_backward):
    def fail(*unused):
        raise error

    model, oracle = parallelize(Net()), build_oracle("ours")
    own_loss(model, device, step=1).backward()
    norm = model.blocks[0].norm
    hook = norm.register_full_backward_hook(fail) if in_backward else norm.register_forward_hook(fail)
    with pytest.raises(error), torch.set_grad_enabled(in_backward):
        own_loss(model, device).backward()
    hook.remove()
    model.zero_grad()
    own_loss(model, device).backward()
    mean_loss(oracle, 1).backward()
    assert_match(gradients_of(model), gradients_of(oracle))


@pytest.mark.parametrize(
    ("error", "in_backward"),
    [(torch.OutOfMemoryError, True), (torch.OutOfMemoryError, False), (KeyboardInterrupt, False)],
)
def test_the_step_after_one_that_failed(run_ranks, error, in_backward):
    run_ranks(1, _after_a_failure, error, in_backward)


def _moved_between_steps(device, build):
    def train(move):
        model = add_lora(parallelize(build()), 2, targets="all")
        optimizer = adamw([parameter for parameter in model.parameters() if parameter.requires_grad])
        for _ in range(2):
            (loss := own_loss(model, device)).backward()
            assert not move or model.to(device) is model
            optimizer.step()
            assert not move or model.to(device.type, torch.float32) is model
        with pytest.raises(RuntimeError, match="cannot change its device or dtype"):
            model.to(torch.bfloat16)
        return weights_of(model) | {"loss": loss.detach().cpu()}

    torch.manual_seed(0)
    moved = train(True)
    torch.manual_seed(0)
    assert_match(moved, train(False), 1e-5)


@pytest.mark.parametrize(("world", "build"), [(1, Net), (2, functools.partial(tiny_model, "qwen3_moe"))])
def test_moving_a_model_to_where_it_is_changes_nothing(run_ranks, world, build):
    run_ranks(world, _moved_between_steps, build)
