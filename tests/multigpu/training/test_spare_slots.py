"""Spare slots change which rank computes a pair, and nothing else."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import ep_moe
from ep_moe import Experts, parallelize, rank_load
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.moe import spare_slots
from ep_moe.moe.module_state import state_of
from ep_moe.moe.spare_slots import ExpertSize, borrowing_pays
from ep_moe.parallel.dispatch.spare_slots import ByAllToAll, OverPeerMemory
from ep_moe.parallel.dispatch.transports import peer_buffers
from ep_moe.parallel.dispatch.transports.base import TransportUnavailableError
from ep_moe.parallel.dispatch.transports.peer_buffers import PeerBuffers
from tests.kernels.test_gpu import no_host_sync
from tests.marks import slow_on_cpu
from tests.training.models import (
    assert_match,
    build,
    build_oracle,
    computed_once,
    fill_adapters,
    gradients_of,
    mean_loss,
    own_loss,
)

ON_GPU = torch.cuda.is_available()
EXPERTS, TOKENS = 8, 700 if ON_GPU else 5  # the interpreter runs a program for each row
HIDDEN, WIDTH = (256, 128) if ON_GPU else (16, 8)
CHECKPOINTS = {
    "plain": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {"use_reentrant": False, "context_fn": ep_moe.selective_checkpoint_contexts},
}


class Routed(nn.Module):
    """Two layers of experts, whose routing is an argument."""

    def __init__(self, checkpointing=None):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.ones(HIDDEN))
        self.layers = nn.ModuleList(Experts(HIDDEN, WIDTH, EXPERTS, bias=layer == 1) for layer in range(2))
        nn.init.normal_(self.layers[1].gate_up_proj_bias), nn.init.normal_(self.layers[1].down_proj_bias)
        self.checkpointing, self.run = checkpointing, Experts.__call__

    def forward(self, x, ids, weights):
        x = x * self.scale
        for index, layer in enumerate(self.layers):
            arguments = layer, x, (ids + 3 * index) % EXPERTS, weights * self.scale[:2]
            options = CHECKPOINTS.get(self.checkpointing)
            x = x + (self.run(*arguments) if options is None else checkpoint(self.run, *arguments, **options))
        return x


def _loop(layer, x, ids, weights):
    out = torch.zeros_like(x)
    for expert in range(EXPERTS):
        first, down = layer.gate_up_proj[expert], layer.down_proj[expert]
        if (lora := layer.lora) is not None:
            first = first + lora.scale * lora.gate_up_b[expert] @ lora.gate_up_a[expert]
            down = down + lora.scale * lora.down_b[expert] @ lora.down_a[expert]
        biases = [None if bias is None else bias[expert] for bias in (layer.gate_up_proj_bias, layer.down_proj_bias)]
        gate, up = nn.functional.linear(x, first, biases[0]).chunk(2, 1)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        out = out + share * nn.functional.linear(nn.functional.silu(gate) * up, down, biases[1])
    return out


def _inputs(rank, routing, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    tokens = 0 if routing == "empty rank" and rank == 1 else TOKENS + rank
    chances = 1 / torch.arange(1.0, EXPERTS + 1).square()
    ids = torch.multinomial(chances.expand(TOKENS + rank, -1), 2, generator=generator)[:tokens]
    x, weights = torch.randn(tokens, HIDDEN, generator=generator), torch.rand(tokens, 2, generator=generator)
    return x.to(device, dtype), (ids * 0 if routing == "one expert" else ids).to(device), weights.to(device, dtype)


def _prepared(model, lora):
    if lora:
        ep_moe.add_lora(model, 4)
        fill_adapters(model).scale.requires_grad_()
    return model


def _oracle(routing, lora):
    model = _prepared(Routed(), lora).double()
    model.run, world = _loop, dist.get_world_size()
    outs = [model(*_inputs(rank, routing, dtype=torch.float64)) for rank in range(world)]
    (sum(out.square().sum() for out in outs) / world).backward()
    return [out.detach() for out in outs], gradients_of(model)


def _transfers_used(monkeypatch):
    used = []
    for kind in (OverPeerMemory, ByAllToAll):

        def lend(self, *arguments, kind=kind, real=kind.lend):
            used.append(kind)
            return real(self, *arguments)

        monkeypatch.setattr(kind, "lend", lend)
    return used


def _check(device, peers, routing, lora=False, checkpointing=None, dtype=torch.float32, options=None):
    outs, expected = computed_once(_oracle, routing, lora)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("EP_MOE_PEER_MEMORY", str(int(peers)))
        used = _transfers_used(monkeypatch)
        model = _prepared(parallelize(Routed(checkpointing).to(dtype), spare_slots=2, **options or {}), lora)
        out = model(*_inputs(dist.get_rank(), routing, device, dtype))
        out.float().square().sum().backward()
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    assert_match({"out": out.cpu()}, {"out": outs[dist.get_rank()]}, tolerance)
    assert_match(gradients_of(model), expected, tolerance)
    assert used == [OverPeerMemory if peers else ByAllToAll] * 4  # a recomputation's copies serve its backward pass
    load, pairs = rank_load(model).cpu(), 2 * sum(map(len, outs))
    assert load.sum(1).tolist() == [pairs] * 2
    assert load.max() <= 1.05 * pairs / load.shape[1] + dist.get_world_size() // load.shape[1]
    ep_moe.reset_load(model)
    assert not rank_load(model).any()


CASES = [
    ("skewed", False, None, {}),
    ("empty rank", True, "plain", {}),
    ("one expert", False, "reentrant", {"micro_batches": 2}),
    ("skewed", True, "selective", {"max_tokens": TOKENS + 3}),
    ("empty rank", False, None, {"ep_size": 2}),
]


@pytest.mark.parametrize(("routing", "lora", "checkpointing", "options"), CASES)
def test_by_all_to_all(run_ranks, routing, lora, checkpointing, options):
    run_ranks(4, _check, False, routing, lora, checkpointing, torch.float32, options)


@pytest.mark.parametrize(("routing", "lora", "checkpointing", "options"), [slow_on_cpu(*case) for case in CASES])
def test_over_peer_memory(run_with_peers, routing, lora, checkpointing, options):
    run_with_peers(4, _check, True, routing, lora, checkpointing, torch.float32, options)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize(("routing", "lora"), [("skewed", False), ("empty rank", True), ("one expert", False)])
def test_in_bf16(run_with_peers, routing, lora):
    run_with_peers(4, _check, True, routing, lora, None, torch.bfloat16)


def _family(device, name, ep_size):
    def oracle():
        model = build_oracle(name)
        mean_loss(model, dist.get_world_size(), micro_batches=2).backward()
        return gradients_of(model)

    model = parallelize(build(name), ep_size=ep_size, spare_slots=1)
    enable_activation_checkpointing(model, use_reentrant=False)
    for micro in range(2):
        (own_loss(model, device, micro=micro) / 2).backward()
    assert_match(gradients_of(model), computed_once(oracle))
    load, by_expert = rank_load(model), ep_moe.expert_load(model)
    assert load.shape == (len(by_expert), ep_size) and torch.equal(load.sum(1), by_expert.sum(1))
    assert ep_size == 1 or load.max() < by_expert.unflatten(1, (ep_size, -1)).sum(2).max()


@pytest.mark.parametrize(("name", "ep_size"), [("gpt_oss", 4), slow_on_cpu("deepseek_v3", 2), ("qwen3_moe", 1)])
def test_transformers_families(run_ranks, name, ep_size):
    run_ranks(4, _family, name, ep_size)


def _packed(device, quantize):
    from tests.tiny_models import tiny_config
    from tests.training.quantized_checkpoints import SIZES

    found = []
    for slots in (0, 2):
        torch.manual_seed(0)
        model = ep_moe.from_config(tiny_config("qwen3_moe", **SIZES), quantize=quantize, spare_slots=slots)
        ep_moe.add_lora(model, 4)
        own_loss(fill_adapters(model), device).backward()
        found.append((gradients_of(model), rank_load(model).max()))
    assert_match(found[1][0], found[0][0])
    assert found[1][1] < found[0][1]


@pytest.mark.parametrize("quantize", ["nf4", slow_on_cpu("fp8")])
def test_packed_experts_give_the_gradients_that_they_do_without(run_ranks, quantize):
    run_ranks(4, _packed, quantize)


def _two_passes(device):
    """The second forward pass overwrites the slots, and the first graph runs backward twice."""
    _, expected = computed_once(_oracle, "skewed", False)
    model = parallelize(Routed(), spare_slots=2)
    loss = model(*_inputs(dist.get_rank(), "skewed", device)).square().sum() / 2
    with torch.no_grad():
        model.eval()(*_inputs(dist.get_rank(), "one expert", device))
    loss.backward(retain_graph=True)
    loss.backward()
    assert_match(gradients_of(model), expected)
    assert rank_load(model).sum() == 4 * sum(TOKENS + rank for rank in range(dist.get_world_size()))


def test_backward_borrows_its_own_copies_again(run_with_peers):
    run_with_peers(2, _two_passes)


def _repacked(device):
    """A reentrant checkpoint borrows transposed matrices, and its backward pass gets the own ones back contiguous."""

    def oracle():
        model = build_oracle("gpt_oss")
        mean_loss(model, dist.get_world_size()).backward()
        return gradients_of(model)

    model = parallelize(build("gpt_oss"), spare_slots=2)
    enable_activation_checkpointing(model, use_reentrant=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        own_loss(model, device).backward()
    assert_match(gradients_of(model), computed_once(oracle))


def test_a_hook_may_change_the_layout_of_the_saved_weights(run_ranks):
    run_ranks(4, _repacked)


def _errors(device):
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="spare_slots is 0 on rank 0 but 1 on rank 1"):
        parallelize(Routed(), spare_slots=rank)
    with pytest.raises(ValueError, match="spare_slots is 17, expected 0 to 16"):
        parallelize(Routed(), spare_slots=17)
    with pytest.raises(ValueError, match="spare_slots is 2, but exact mode"):
        parallelize(build("qwen3_moe"), spare_slots=2, exact=True)
    with pytest.raises(ValueError, match="has not been through parallelize"):
        rank_load(Routed())
    layer = parallelize(Routed(), spare_slots=2).layers[0]
    x, ids, weights = _inputs(rank, "skewed", device)
    for _ in range(2):  # before the transport is open, and after
        with pytest.raises((RuntimeError, ValueError), match="weights" if rank == 1 else "rank 1 .* refused its input"):
            layer(x, ids, weights[: len(x) - (rank == 1)])
        assert layer(x, ids, weights).isfinite().all()


@pytest.mark.parametrize("ranks", ["run_ranks", slow_on_cpu("run_with_peers")])
def test_bad_input_is_an_error_on_all_ranks(request, ranks):
    request.getfixturevalue(ranks)(2, _errors)


def test_the_cost_model_borrows_only_where_it_pays():
    def size(parameters):
        return ExpertSize(parameters, 2 * parameters, 2 * parameters)

    pays = functools.partial(borrowing_pays, 8, card_bytes=80 * 2**30)
    qwen3, mixtral = size(3 * 2048 * 768), size(3 * 4096 * 14336)
    assert pays(16, qwen3, pairs=8 * 16384)
    assert not pays(16, qwen3, pairs=8 * 2048)
    assert not pays(1, mixtral, pairs=2 * 65536)  # the slots would take 2 GiB


def _by_default(device):
    """The ranks' own numbers of tokens lie on both sides of the limit, and they must still decide alike."""
    model = parallelize(Routed())
    with pytest.MonkeyPatch.context() as monkeypatch:
        used = _transfers_used(monkeypatch)
        model(*_inputs(dist.get_rank(), "skewed", device))
        monkeypatch.setattr(spare_slots, "borrowing_pays", lambda *sizes: sizes[3] > 2 * TOKENS)
        model(*_inputs(dist.get_rank(), "empty rank", device))
        assert not used
        model(*_inputs(dist.get_rank(), "skewed", device))
    assert used == [OverPeerMemory] * 2
    assert state_of(parallelize(Routed(), spare_slots=0).layers[0]).spare_slots is None


def test_by_default_all_ranks_decide_alike(run_with_peers):
    run_with_peers(2, _by_default)


def _goes_without(device):
    layer = parallelize(Routed(), max_tokens=TOKENS + 1).layers[0]
    inputs, refusals = _inputs(dist.get_rank(), "skewed", device), []

    def get(buffers, name, size, real=PeerBuffers.get, **options):
        if name != "spare gradients":
            return real(buffers, name, size, **options)
        refusals.append(name)
        with mock.patch.object(peer_buffers, "allocate_symmetric", side_effect=TransportUnavailableError("no room")):
            return real(buffers, name, 2**40, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        used = _transfers_used(monkeypatch)
        monkeypatch.setattr(spare_slots, "borrowing_pays", lambda *sizes: True)
        monkeypatch.setattr(PeerBuffers, "get", get)
        with torch.no_grad():  # as in `generate`, whose steps are far below `max_tokens`
            expected = layer(*inputs)
        with pytest.warns(UserWarning, match="without spare slots: no room"):
            outs = [layer(*inputs) for _ in range(2)]
    assert not used and len(refusals) == 1
    assert layer.dispatcher.describe(device).startswith("peer memory")
    for out in outs:
        assert_match({"out": out.detach().cpu()}, {"out": expected.cpu()})


@pytest.mark.slow_on_cpu
def test_the_default_leaves_the_dispatch_as_it_was_where_it_cannot_borrow(run_with_peers):
    run_with_peers(2, _goes_without)


def _without_waiting(device):
    layer = parallelize(Routed(), spare_slots=2, max_tokens=TOKENS + 1).layers[0]
    x, ids, weights = _inputs(dist.get_rank(), "skewed", device)
    layer(x, ids, weights).sum().backward()
    with no_host_sync():
        layer(x, ids, weights).sum().backward()


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_host_does_not_wait_for_the_plan(run_with_peers):
    run_with_peers(2, _without_waiting)
