"""Every transport passes the same tests, against one per-expert loop over all ranks' tokens."""

import functools
import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from ep_moe import selective_checkpoint_contexts, shard_experts
from ep_moe.kernels import WorkspaceManager
from ep_moe.parallel import Dispatcher
from ep_moe.parallel.dispatch import types
from ep_moe.parallel.dispatch.header import DispatchHeader
from ep_moe.parallel.dispatch.transports import peer_buffers
from ep_moe.parallel.dispatch.transports.all_to_all import PaddedAllToAll, VariableAllToAll
from ep_moe.parallel.dispatch.transports.base import TransportUnavailableError
from ep_moe.parallel.dispatch.transports.peer import PeerExchange
from tests.moe.layers import expected_of, random_tokens, results_of, small_moe
from tests.multigpu.moe.test_layer import expected_here
from tests.multigpu.transports import MAX_TOKENS, TRANSPORTS, WORLDS, split_for_training
from tests.oracles import assert_all_near, assert_near, repacking_saved_tensors

TOKENS = {"uneven": [MAX_TOKENS, 1, 0, 5], "first_empty": [0, 5, 3, 0], "none": [0, 0, 0, 0]}
every_transport = pytest.mark.parametrize("transport", TRANSPORTS)
DTYPE = torch.bfloat16 if torch.cuda.is_available() else torch.float16


def _layer(device, dtype=torch.float32, favourites=()):
    layer = small_moe(device, dtype, selection_bias=True, normalize=False, top_k=2 if favourites else 3)
    layer.router.bias[list(favourites)] = 10
    return layer


def _own_tokens(counts, device, dtype=torch.float32):
    return random_tokens(counts[dist.get_rank()], device, dtype, seed=dist.get_rank())


def _train(device, transport, counts, favourites=(), dtype=torch.float32, recompute=None, options=None):
    whole = _layer(device, dtype, favourites)
    split = split_for_training(_layer(device, dtype, favourites), transport, **options or {})
    x = _own_tokens(counts, device, dtype)
    call = split if recompute is None else functools.partial(checkpoint, split, use_reentrant=recompute)
    expected = expected_here(whole, split, counts, device, dtype)
    assert_all_near(results_of(split, x, call, seed=dist.get_rank()), expected, dtype)
    with torch.inference_mode():
        assert_near(split(x), expected["out"], dtype)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("world", WORLDS)
@every_transport
def test_output_and_every_gradient(run_with_peers, transport, world, tokens):
    run_with_peers(world, _train, transport, TOKENS[tokens])


@pytest.mark.parametrize("world", WORLDS)
@every_transport
def test_all_tokens_to_one_rank(run_with_peers, transport, world):
    run_with_peers(world, _train, transport, [MAX_TOKENS] * 4, (0, 1))


@pytest.mark.parametrize("world", WORLDS)
@every_transport
def test_two_micro_batches_in_16_bits(run_with_peers, transport, world):
    run_with_peers(world, _train, transport, TOKENS["uneven"], (), DTYPE, None, {"micro_batches": 2})


@every_transport
def test_activation_checkpointing(run_with_peers, transport):
    run_with_peers(2, _train, transport, [3, 2], (), torch.float32, False)


def _train_selectively(device, transport, micro_batches):
    def doubled(layer, x):
        return layer.experts(x, *layer.router(x)[:2]).mul_(2).sin()

    layer = split_for_training(_layer(device), transport, micro_batches=micro_batches)
    x, options = _own_tokens([3, 2], device), {"use_reentrant": False, "context_fn": selective_checkpoint_contexts}
    inputs = x, *layer.router.parameters(), *layer.experts.parameters()
    expected = torch.autograd.grad(doubled(layer, x.requires_grad_()).sum(), inputs)
    loss = checkpoint(doubled, layer, x, **options).sum()
    with pytest.MonkeyPatch.context() as patch:
        for cls in (PaddedAllToAll, VariableAllToAll, PeerExchange):
            for name in ("dispatch", "combine"):  # backward already holds the methods that it will call
                patch.setattr(cls, name, lambda *args: pytest.fail("a transfer is repeated"))
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected, atol=0, rtol=0)


@pytest.mark.parametrize("micro_batches", [1, 2])
@every_transport
def test_selective_checkpointing_repeats_no_transfer(run_with_peers, transport, micro_batches):
    run_with_peers(2, _train_selectively, transport, micro_batches)


def _changed_in_place(device):
    def layer(x):
        here = dispatcher.dispatch(x, ids, torch.ones(3, 1, device=device)).wait()
        return dispatcher.combine(here.x.mul_(2).sin() * here.weights.add_(1), here.handle).wait().square().sum()

    dispatcher, x = Dispatcher(2), _own_tokens([3, 3], device).requires_grad_()
    ids = torch.tensor([[0], [1], [0]], device=device)
    loss = checkpoint(layer, x, use_reentrant=False, context_fn=selective_checkpoint_contexts)
    torch.testing.assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(layer(x), x), atol=0, rtol=0)


def test_kept_tokens_may_be_changed_in_place(run_with_peers):
    run_with_peers(2, _changed_in_place)


def _train_repacked(device, transport):
    with repacking_saved_tensors():
        _train(device, transport, [3, 2])


@every_transport
def test_saved_tensors_may_come_back_with_other_strides(run_with_peers, transport):
    run_with_peers(2, _train_repacked, transport)


def _results_by_transport(device):
    x, counts = {}, [MAX_TOKENS, 4, 0, 5]
    for transport in TRANSPORTS:
        layer = split_for_training(_layer(device, DTYPE), transport)
        x[transport] = results_of(layer, _own_tokens(counts, device, DTYPE), seed=dist.get_rank())
    for transport in TRANSPORTS:
        torch.testing.assert_close(x[transport], x["variable"], atol=0, rtol=0)


@pytest.mark.parametrize("world", WORLDS)
def test_all_transports_give_the_same_bits(run_with_peers, world):
    run_with_peers(world, _results_by_transport)


def _infer(device, transport, placement):
    layer = shard_experts(small_moe(device), placement=placement, **TRANSPORTS[transport])
    x = _own_tokens(TOKENS["uneven"], device)
    with torch.inference_mode():
        out = layer(x)
    assert_near(out, expected_of(small_moe(device), x)["out"])


@pytest.mark.parametrize("placement", [[[7, 0, 0, 1, 2, 3], [0, 3, 4, 5, 6]], [[], range(8)]], ids=["replicas", "none"])
@every_transport
def test_placements(run_with_peers, transport, placement):
    run_with_peers(2, _infer, transport, placement)


def _interleave(device, transport):
    """Each rank's two experts multiply by their number plus one."""
    rank, dispatcher = dist.get_rank(), Dispatcher(4, **TRANSPORTS[transport])
    xs = [torch.full((count, 3), 10.0 * rank + count, device=device).requires_grad_() for count in (2, 4)]
    routing = torch.tensor([[0, 3, 1], [-1, 2, 9]], device=device)

    def experts(here):
        return here.x * ((here.ids + 2 * rank + 1) * here.weights * (here.ids >= 0)).sum(1, keepdim=True)

    def start(x):
        return dispatcher.dispatch(x, routing.repeat(len(x) // 2, 1), torch.ones_like(x))

    first, second = map(start, xs)
    start(xs[0])  # never awaited
    assert second.wait() is second.wait()
    combines = [dispatcher.combine(experts(sent.wait()), sent.wait().handle) for sent in (second, first)]
    outs = [pending.wait() for pending in reversed(combines)]
    sum(out.sum() for out in outs).backward()
    for x, out in zip(xs, outs, strict=True):
        factors = torch.tensor([[7.0], [3.0]], device=device).repeat(len(x) // 2, 3)
        assert torch.equal(out, x * factors)
        assert torch.equal(x.grad, factors)


@every_transport
def test_several_dispatches_can_be_open_in_any_order(run_with_peers, transport):
    run_with_peers(2, _interleave, transport)


def _nest(device, transport):
    """The shared expert is a split layer itself."""
    whole, outer = small_moe(device, shared=False), small_moe(device)
    outer.shared = small_moe(device, shared=False)
    x = _own_tokens([3, 2], device)
    with torch.no_grad():
        outer.experts.load_state_dict(whole.experts.state_dict())
        outer.router.load_state_dict(whole.router.state_dict())
        out = shard_experts(outer, **TRANSPORTS[transport])(x)
    assert_near(out, 2 * expected_of(whole, x)["out"])


@every_transport
def test_a_dispatch_inside_another(run_with_peers, transport):
    run_with_peers(2, _nest, transport)


def _watch_lanes(device):
    x, seen = torch.ones(4, 1, device=device), []
    with WorkspaceManager(device, num_ubatches=2) as manager:

        def experts(here):
            seen.append(manager.get("scratch", object))
            return here.x

        Dispatcher(1, micro_batches=2).run(experts, x, x.int() - 1, x, meanwhile=lambda: seen.append("meanwhile"))
    return seen[0], len(set(seen))


def test_each_micro_batch_has_its_own_workspace(run_with_peers):
    assert run_with_peers(2, _watch_lanes) == [("meanwhile", 3), ("meanwhile", 1)]


def _count_when_memory_is_short(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(types, "_spare_bytes", lambda device: 100)
        x, ids = torch.ones(3, 1, device=device), torch.tensor([[0, 1]], device=device).expand(3, 2)
        heres = [
            Dispatcher(2, **TRANSPORTS[name]).dispatch(x, ids, ids * 1.0).wait() for name in ("peer", "peer_static")
        ]
        return heres[0].pairs(1), heres[0].pairs(1000), heres[1].pairs(1000)


def test_pairs_are_counted_only_if_the_worst_case_is_too_large(run_with_peers):
    assert run_with_peers(2, _count_when_memory_is_short)[0] == ((12, 6), (6, None), (4 * MAX_TOKENS, 2 * MAX_TOKENS))


def _drop_inputs_in_flight(device):
    """Whether the exchange keeps each input before the wait, and after it."""
    dispatcher, ids = Dispatcher(2, peer_memory=True), torch.tensor([[0, 1]], device=device)
    x, weights = torch.ones(1, 8, device=device), torch.ones(1, 2, device=device)
    dispatcher.describe(device)
    exchange = dispatcher._selector.prepare(DispatchHeader(), dispatcher.placement, x, weights, 1, None)
    kept = []

    def transfer(start, *tensors):
        inputs = [tensor.clone() for tensor in tensors]
        pending, references = start(*inputs), list(map(weakref.ref, inputs))
        del inputs
        gc.collect()
        before = all(reference() is not None for reference in references)
        result = pending.wait()
        kept.append((before, any(reference() is not None for reference in references)))
        return result

    values, arrived_weights, _, routing = transfer(exchange.dispatch, x, ids, weights)
    transfer(lambda *t: exchange.combine(types.SavedRouting(*t[:3]), *t[3:]), *routing, values, arrived_weights)
    transfer(lambda *t: exchange.dispatch_grad(types.SavedRouting(*t[:3]), t[3]), *routing, x)
    return kept


def test_a_peer_transfer_keeps_its_inputs_until_it_is_awaited(run_with_peers):
    """It runs on another stream, which torch's allocator knows nothing of."""
    assert run_with_peers(2, _drop_inputs_in_flight) == [[(True, False)] * 3] * 2


def _run_out_of_peer_memory(device):
    def refuse(*unused):
        raise TransportUnavailableError("no room")

    layer, x = shard_experts(small_moe(device), micro_batches=8), _own_tokens([3, 2], device)
    dispatcher = layer.experts.dispatcher
    before = dispatcher.describe(device)
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning, match="without peer memory: no room"):
        patch.setattr(peer_buffers, "allocate_symmetric", refuse)
        assert_near(layer(x), expected_of(small_moe(device), x)["out"])
    return before.partition(":")[0], dispatcher.describe(device)


def test_without_room_for_peer_memory_all_go_on_by_all_to_all(run_with_peers):
    assert run_with_peers(2, _run_out_of_peer_memory) == [("peer memory", "all-to-all: no room")] * 2


def _disagree(device, name, values):
    options, x = {name: values[dist.get_rank()]}, torch.ones(1, 1, device=device)
    messages = []
    for call in (
        lambda: shard_experts(small_moe(device), **options),
        lambda: Dispatcher(2, **options).dispatch(x, x.int(), x),
    ):
        with pytest.raises(ValueError, match=name) as error:
            call()
        messages.append(str(error.value))
    return messages


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_tokens", [4, None]),
        ("dispatch_dtype", [None, torch.float8_e4m3fn]),
        ("micro_batches", [1, 2]),
        ("peer_memory", [None, False]),
    ],
)
def test_ranks_that_disagree_on_an_option_all_raise(run_with_peers, name, values):
    message = f"{name} is {values[0]} on rank 0 but {values[1]} on rank 1"
    assert run_with_peers(2, _disagree, name, values) == [[message] * 2] * 2


def _fail_on_rank_1(device, transport, fault):
    """Returns the error, and whether any number came out before it."""
    here, outs = dist.get_rank() == 1, []
    layers = shard_experts(
        torch.nn.ModuleList([small_moe(device), small_moe(device)]), timeout=20, **TRANSPORTS[transport]
    )
    with torch.no_grad():
        layers[0](random_tokens(2, device))
        if fault == "shared" and here:
            layers[0].shared = torch.nn.Linear(1, 1, device=device)
        start = time.monotonic()
        try:
            count = MAX_TOKENS + 1 if here and fault == "tokens" else 2
            outs.append(layers[here and fault == "layer"](random_tokens(count, device)))
            layers[0].experts.dispatcher.check()
        except (ValueError, RuntimeError) as error:
            message = str(error)
    assert time.monotonic() - start < 15
    assert all(out.isnan().all() for out in outs)
    _infer(device, transport, None)  # a new dispatcher works
    return message


@pytest.mark.parametrize(
    ("transport", "fault", "on_rank_0", "on_rank_1"),
    [
        ("peer_static", "tokens", "rank 1 of the expert group refused", f"expected 0 to {MAX_TOKENS} (max_tokens)"),
        (
            "peer_static",
            "layer",
            "rank 1 of the expert group was in another layer",
            "rank 0 of the expert group was in",
        ),
        ("peer", "layer", *["ranks 0 and 1 are in different layers"] * 2),
        (
            "peer",
            "shared",
            "rank 1 of the expert group refused its input or failed in its experts",
            "cannot be multiplied",
        ),
        pytest.param(
            *("padded", "tokens", "rank 1 of the expert group refused", "(max_tokens)"),
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="test_static_gpu.py has the device's assertion"),
        ),
    ],
)
def test_a_fault_on_one_rank_gives_no_result_on_any(run_with_peers, transport, fault, on_rank_0, on_rank_1):
    first, second = run_with_peers(2, _fail_on_rank_1, transport, fault)
    assert on_rank_0 in first
    assert on_rank_1 in second


def _stay_away(device, transport):
    layer, x = shard_experts(small_moe(device), **TRANSPORTS[transport]), random_tokens(2, device)
    dispatcher = layer.experts.dispatcher
    with torch.no_grad():
        layer(x)
        dispatcher.check()
        dispatcher._selector.current(device)._timeout = 0.2  # only now, as the first call compiles
        if dist.get_rank() == 0:
            with pytest.raises((RuntimeError, TimeoutError), match="rank 1 of the expert group did not come within"):
                assert layer(x).isnan().all()
                dispatcher.check()
    dist.barrier()
    _infer(device, transport, None)


@pytest.mark.parametrize("transport", ["peer", "peer_static"])
def test_a_wait_has_a_time_limit(run_with_peers, transport):
    run_with_peers(2, _stay_away, transport)


def _combine_narrower(device, transport):
    dispatcher = Dispatcher(2, **TRANSPORTS[transport])
    x, ids = torch.full((2, 128), dist.get_rank() + 1.0, device=device), torch.tensor([[0], [1]], device=device)
    here = dispatcher.dispatch(x, ids, torch.ones(2, 1, device=device)).wait()
    with pytest.raises(ValueError, match=r"out has shape .*, expected \[\d+, 128\]"):
        dispatcher.combine(here.x[:, : 32 << dist.get_rank()], here.handle)
    assert torch.equal(dispatcher.combine(here.x, here.handle).wait(), x)


@every_transport
def test_results_of_another_width_are_refused(run_with_peers, transport):
    run_with_peers(2, _combine_narrower, transport)
