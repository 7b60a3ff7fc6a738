"""`parallelize` against one process that takes the mean of the ranks' losses."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

import ep_moe
from ep_moe import Experts, MoE, Router, clip_grad_norm_, parallelize
from ep_moe.hf.compat import enable_activation_checkpointing
from tests.marks import slow_on_cpu
from tests.tiny_models import FAMILIES
from tests.training.models import (
    LAYOUTS,
    MAX_NORM,
    Net,
    adamw,
    assert_equal,
    assert_match,
    batch,
    build,
    build_oracle,
    computed_once,
    gathered,
    gradients_of,
    loss_of,
    mean_loss,
    moved,
    one_process,
    own_loss,
    sgd,
    weights_of,
)

# fp32 weights near 1 resolve a step of 1e-3 to a part in 10⁴, and five steps pass that on.
STEPS_TOLERANCE = 1e-3
OPTIMIZERS = {"sgd": (sgd, {"foreach": True}), "foreach": (adamw, {"foreach": True}), "fused": (adamw, {"fused": True})}


def _train(device, name, ep_size, kind):
    optimizer_for, options = OPTIMIZERS[kind]
    gradients, norms, movement = computed_once(one_process, name, dist.get_world_size(), optimizer_for)
    model = parallelize(build(name), ep_size=ep_size)
    before, optimizer = weights_of(model), optimizer_for(model.parameters(), **options)
    for step, norm in enumerate(norms):
        optimizer.zero_grad()
        own_loss(model, device, step).backward()
        if step == 0:
            assert_match(gradients_of(model), gradients)
        assert clip_grad_norm_(model.parameters(), MAX_NORM).item() == pytest.approx(norm, rel=1e-5)
        optimizer.step()
    assert_match(moved(before, weights_of(model)), movement, STEPS_TOLERANCE)


@pytest.mark.parametrize(
    ("world", "ep_size", "name", "kind"),
    [
        *((*layout, "ours", "sgd") for layout in [(1, 1), *LAYOUTS]),
        (2, 2, "ours", "foreach"),
        (4, 2, "qwen3_moe", "fused"),
        *(slow_on_cpu(*layout, "ours", "foreach") for layout in [(1, 1), *LAYOUTS] if layout != (2, 2)),
        *(slow_on_cpu(*layout, "qwen3_moe", "fused") for layout in [(1, 1), *LAYOUTS] if layout != (4, 2)),
    ],
)
def test_gradients_norms_and_five_steps(run_ranks, world, ep_size, name, kind):
    run_ranks(world, _train, name, ep_size, kind)


def _expected(name, micro_batches=1, **options):
    def compute():
        oracle = build_oracle(name, **options)
        mean_loss(oracle, dist.get_world_size(), micro_batches=micro_batches).backward()
        return gradients_of(oracle)

    return computed_once(compute)


def _check_gradients(device, name, ep_size, options):
    model = parallelize(build(name, **options), ep_size=ep_size)
    own_loss(model, device).backward()
    assert_match(gradients_of(model), _expected(name, **options))
    return max(p.to_local().numel() / p.numel() for key, p in model.named_parameters() if ".experts." in key)


@pytest.mark.parametrize(
    "family", [slow_on_cpu(name) if name in ("qwen3_moe", "mixtral") else name for name in FAMILIES]
)
def test_each_family_with_tied_embeddings(run_ranks, family):
    assert run_ranks(4, _check_gradients, family, 2, {"tie_word_embeddings": True}) == [1 / 4] * 4


@pytest.mark.parametrize(("world", "ep_size", "experts", "share"), [(4, 2, 6, 1 / 4), (4, 1, 2, 1 / 4), (3, 1, 4, 1)])
def test_experts_that_do_not_divide_over_their_shards(run_ranks, world, ep_size, experts, share):
    assert run_ranks(world, _check_gradients, "ours", ep_size, {"experts": experts}) == [share] * world


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("world", "ep_size"), [(2, 2), slow_on_cpu(4, 2)])
def test_activation_checkpointing(run_ranks, world, ep_size, reentrant):
    run_ranks(world, _check_gradients, "ours", ep_size, {"reentrant": reentrant})


def _accumulate(device, ep_size, sync):
    model = parallelize(build("granitemoe"), ep_size=ep_size)
    enable_activation_checkpointing(model, use_reentrant=False)
    for micro in range(3):
        model.set_requires_gradient_sync(sync or micro == 2)
        (own_loss(model, device, micro=micro) / 3).backward()
    assert_match(gradients_of(model), _expected("granitemoe", micro_batches=3))


@pytest.mark.parametrize(
    ("world", "ep_size", "sync"), [(2, 2, True), slow_on_cpu(2, 2, False), slow_on_cpu(4, 2, True), (4, 2, False)]
)
def test_gradient_accumulation(run_ranks, world, ep_size, sync):
    run_ranks(world, _accumulate, ep_size, sync)


def _mixed_precision(device, ep_size):
    """Every expert is chosen, so rounding cannot change the routing."""
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = parallelize(Net(experts=2), ep_size=ep_size, mp_policy=policy)
    seen = []
    model.blocks[0].moe.experts.register_forward_hook(lambda _, args, out: seen.extend([args[2].dtype, out.dtype]))
    own_loss(model, device).backward()
    assert seen == [torch.float32, torch.bfloat16]
    assert {p.dtype for p in model.parameters()} == {p.grad.dtype for p in model.parameters()} == {torch.float32}
    assert_match(gradients_of(model), _expected("ours", experts=2), tolerance=3e-2)


@pytest.mark.parametrize(("world", "ep_size"), [(2, 2), (4, 2)])
def test_mixed_precision(run_ranks, world, ep_size):
    run_ranks(world, _mixed_precision, ep_size)


def _on_mesh(device, shape, names, ep_size):
    model = parallelize(Net(), mesh=init_device_mesh(device.type, shape, mesh_dim_names=names), ep_size=ep_size)
    own_loss(model, device).backward()
    expected = _expected("ours")
    assert_match(gradients_of(model), expected)
    norm = math.hypot(*(gradient.norm() for gradient in expected.values()))
    assert clip_grad_norm_(model.parameters(), 1.0).item() == pytest.approx(norm, rel=1e-5)
    return model.blocks[0].moe.experts.dispatcher.local_experts


@pytest.mark.parametrize(
    ("shape", "names", "ep_size", "first_experts"),
    [
        ((4,), None, 2, [0, 2, 0, 2]),
        ((2, 2), None, None, [0, 2, 0, 2]),
        ((2, 2), ("ep", "dp"), None, [0, 0, 2, 2]),
        ((2, 1, 2), ("replicate", "shard", "ep"), 2, [0, 2, 0, 2]),
        ((2, 2, 1), None, None, [0, 0, 0, 0]),
    ],
)
def test_the_users_own_mesh(run_ranks, shape, names, ep_size, first_experts):
    assert [held[0] for held in run_ranks(4, _on_mesh, shape, names, ep_size)] == first_experts


def _replicas(device):
    model = parallelize(Net(seed=dist.get_rank()), mesh=init_device_mesh(device.type, (2, 1, 1)))
    assert_equal(weights_of(model), weights_of(Net(seed=0)))


def test_replicas_start_as_the_first(run_ranks):
    run_ranks(2, _replicas)


def _root_without_forward(device):
    model = Net()
    parallelize(nn.ModuleDict(model.named_children()))
    own_loss(model, device).backward()
    assert_match(gradients_of(model), _expected("ours"))


def test_a_tree_whose_parts_are_called_one_by_one(run_ranks):
    run_ranks(2, _root_without_forward)


def _on_half_of_the_ranks(device):
    model = parallelize(Net(), mesh=init_device_mesh(device.type, (2, 2), mesh_dim_names=("stage", "ep"))["ep"])
    loss_of(model, batch(dist.get_rank() % 2, 0, 0, device=device)).backward()
    oracle = build_oracle("ours")
    mean_loss(oracle, 2).backward()
    assert_match(gradients_of(model), gradients_of(oracle))
    return ep_moe.expert_load(model).sum(1).tolist()


def test_a_mesh_of_some_ranks(run_ranks):
    assert run_ranks(4, _on_half_of_the_ranks) == [[2 * (10 + 12)] * 2] * 4


def _one_expert_takes_all(device, ep_size):
    def layer():
        torch.manual_seed(0)
        moe = MoE(Router(8, 4, 1, normalize=False, selection_bias=True), Experts(8, 16, 4))
        moe.router.bias[0] = 10
        return moe.to(device)

    rank, world = dist.get_rank(), dist.get_world_size()
    whole, split = layer(), parallelize(layer(), ep_size=ep_size)
    tokens = [torch.randn(4 * (other != 1), 8).to(device).requires_grad_() for other in range(world)]
    sum(whole(x).square().sum() / world for x in tokens).backward()
    x = tokens[rank].detach().requires_grad_()
    split(x).square().sum().backward()
    assert_match(gradients_of(split) | {"x": x.grad}, gradients_of(whole) | {"x": world * tokens[rank].grad})
    adamw(split.parameters()).step()
    return [bool(expert.any()) for expert in gathered(split.experts.down_proj.grad)]


@pytest.mark.parametrize(("world", "ep_size"), [(2, 2), (4, 2)])
def test_ranks_that_send_or_receive_nothing(run_ranks, world, ep_size):
    assert run_ranks(world, _one_expert_takes_all, ep_size) == [[True, False, False, False]] * world


def _known_norms(device):
    experts = parallelize(Experts(1, 1, 4))
    dense = nn.Parameter(torch.zeros(1, device=device))
    dense.grad = torch.ones(1, device=device)
    experts.down_proj.grad = torch.zeros_like(experts.down_proj)
    experts.down_proj.grad.to_local().view(-1).copy_(torch.tensor([2, 4]) + 4 * dist.get_rank())
    both = [*experts.parameters(), dense]
    norms = [clip_grad_norm_(experts.parameters(), math.inf), *(clip_grad_norm_(both, 99, p) for p in (1, math.inf))]
    norms += [clip_grad_norm_(both, 1), dense.grad]
    if dist.get_rank():
        experts.down_proj.grad.to_local().fill_(math.nan)
    assert clip_grad_norm_(both, 1, math.inf).isnan()
    return [norm.item() for norm in norms[:4]]


def test_the_norm_is_global(run_ranks):
    assert run_ranks(2, _known_norms) == [pytest.approx([math.sqrt(120), 21, 8, 11])] * 2


def _initial_weights(device, on_meta):
    with torch.device("meta" if on_meta else "cpu"):
        model = parallelize(Net())
    if on_meta:
        model.to_empty(device=device)
        torch.manual_seed(0)
        for block in model.blocks:
            block.moe.experts.reset_parameters()
    else:
        assert_equal(weights_of(model), weights_of(Net()))
    return len(gathered(model.blocks[0].moe.experts.down_proj).unique(dim=0))


@pytest.mark.parametrize("on_meta", [False, True])
def test_one_seed_gives_different_experts(run_ranks, on_meta):
    assert run_ranks(2, _initial_weights, on_meta) == [4, 4]


def _evaluate_before_the_step(device):
    model, oracle = parallelize(Net(), ep_size=1), build_oracle("ours")
    own_loss(model, device).backward()
    with torch.no_grad():
        own_loss(model, device)
    sgd(model.parameters()).step()
    mean_loss(oracle, 2).backward()
    sgd(oracle.parameters()).step()
    assert own_loss(model, device).item() == pytest.approx(own_loss(oracle, "cpu").item(), rel=1e-5)


def test_an_evaluation_leaves_no_stale_weights(run_ranks):
    run_ranks(2, _evaluate_before_the_step)


def _compiled(device):
    model = parallelize(build("qwen3_moe"))
    own_loss(torch.compile(model, backend="eager"), device).backward()
    assert_match(gradients_of(model), _expected("qwen3_moe"))
    return ep_moe.expert_load(model).sum(1).tolist()


@pytest.mark.slow_on_cpu
def test_under_torch_compile(run_ranks):
    assert run_ranks(2, _compiled) == [[3 * (10 + 12)] * 2] * 2


def _refusals(device):
    rank, stale, tied = dist.get_rank(), Net(), Net()
    tied.blocks[1].moe.experts.down_proj = tied.blocks[0].moe.experts.down_proj
    optimizer = sgd(stale.parameters())
    for call, error, message in [
        (lambda: parallelize(Net(), ep_size=3), ValueError, r"ep_size is 3, expected a divisor of .* ranks \(2\)"),
        (lambda: parallelize(Net(experts=3)), ValueError, r"expected a divisor of num_experts \(3\)"),
        (lambda: parallelize(Net(), ep_size=1 + rank), ValueError, "disagree on ep_size"),
        (lambda: parallelize(Net(experts=4 + 2 * rank)), ValueError, "parameter list"),
        (lambda: parallelize(nn.Linear(2, 2) if rank else Net()), ValueError, "Linear has no experts"),
        (lambda: parallelize(Net(), mp_policy=torch.bfloat16), TypeError, "MixedPrecisionPolicy"),
        (lambda: parallelize(tied), ValueError, r"blocks\.0\.moe\.experts\.down_proj is tied"),
        (functools.partial(parallelize, parallelize(stale)), ValueError, "already split"),
        (optimizer.step, RuntimeError, "build it after parallelize"),
        (lambda: parallelize(build("mixtral")).model.save_pretrained("unused"), RuntimeError, "export_pretrained"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_mistakes_are_named_on_every_rank(run_ranks):
    run_ranks(2, _refusals)
