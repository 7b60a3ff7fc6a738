"""Tokens that travel as FP8, against the per-expert loop on tokens that are rounded in the same way."""

import pytest
import torch
import torch.distributed as dist

from ep_moe import Experts, QuantizedExperts, shard_experts
from ep_moe.kernels.quant import operators
from ep_moe.parallel import Dispatched, Dispatcher
from tests.kernels.quant.cases import experts_case, rounded_to_fp8
from tests.multigpu.transports import MAX_TOKENS, TRANSPORTS, WORLDS
from tests.oracles import assert_near, experts_loop

FP8 = {"dispatch_dtype": torch.float8_e4m3fn}
# The interpreter misrounds to FP8.
every_transport = pytest.mark.parametrize(
    "transport", [pytest.param(name, marks=[pytest.mark.gpu] * name.startswith("peer")) for name in TRANSPORTS]
)


@torch.no_grad()
def _plain_experts(device, transport):
    torch.manual_seed(0)
    experts, tokens = Experts(200, 16, 8).to(device), [MAX_TOKENS, 3, 0, 1][dist.get_rank()]
    matrices = [matrix.double() for matrix in experts.parameters()]
    shard_experts(experts, **TRANSPORTS[transport], **FP8)
    torch.manual_seed(dist.get_rank())
    x, ids, weights = (
        t.to(device) for t in (torch.randn(tokens, 200), torch.randint(-1, 8, (tokens, 3)), torch.rand(tokens, 3))
    )
    assert_near(experts(x, ids, weights), experts_loop(rounded_to_fp8(x), *matrices, ids, weights.double()))

    here = experts.dispatcher.dispatch(x, ids.clamp(0, 0), weights).wait()
    assert (here.x.dtype, here.scales.shape) == (torch.float8_e4m3fn, (len(here.x), 2))
    assert torch.equal(experts.dispatcher.combine(here.dequantized(), here.handle).wait(), rounded_to_fp8(x).float())


@pytest.mark.parametrize("world", WORLDS)
@every_transport
def test_only_the_tokens_are_rounded(run_ranks, transport, world):
    run_ranks(world, _plain_experts, transport)


def _with_gradients(device):
    x = torch.ones(1, 1, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="dispatch_dtype is for inference"):
        Dispatcher(2, **FP8).dispatch(x, x.int(), x)


def test_it_is_refused_in_training(run_ranks):
    run_ranks(2, _with_gradients)


@torch.no_grad()
def _fp8_experts(device, transport):
    case, _ = experts_case(("FP8", "FP8"), 300, 384, 128, 4, 2, device, torch.bfloat16)
    matrices = [case.pop(name) for name in ("gate_up_proj", "down_proj")]
    outs = []
    for options in ({}, FP8):
        dispatcher = Dispatcher(4, **TRANSPORTS[transport], **options)
        experts = QuantizedExperts(
            *(m.select_experts(dispatcher.local_experts) for m in matrices), dispatcher=dispatcher
        )
        with pytest.MonkeyPatch.context() as patch:
            if options:
                patch.delattr(Dispatched, "dequantized")
                patch.delattr(operators, "quantize_rows")
            outs.append(experts(**case))
    assert outs[0].any()
    assert torch.equal(*outs)


@pytest.mark.gpu
@every_transport
def test_fp8_experts_take_the_rows_as_they_arrive_so_nothing_more_is_lost(run_ranks, transport):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("FP8 activations need Hopper")
    run_ranks(2, _fp8_experts, transport)
