"""Seeded inputs for the expert kernels, and their comparison with the per-expert loop."""

import torch

from ep_moe.kernels import fused_experts
from tests.oracles import assert_all_near, experts_loop, in_fp64, with_gradients


def experts_case(tokens, hidden, width, experts, top_k, device, dtype=torch.float32, *, gated=True, bias=False, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, std=1.0):
        return (std * torch.randn(shape, generator=generator)).to(device, dtype).requires_grad_()

    case = {
        "x": normal(tokens, hidden),
        "gate_up_proj": normal(experts, (1 + gated) * width, hidden, std=hidden**-0.5),
        "down_proj": normal(experts, hidden, width, std=width**-0.5),
        "ids": torch.rand(tokens, experts, generator=generator).topk(top_k).indices.to(device),
        "weights": torch.rand(tokens, top_k, generator=generator).to(device).requires_grad_(),
    }
    if bias:
        case |= {"gate_up_bias": normal(experts, (1 + gated) * width), "down_bias": normal(experts, hidden)}
    return case


def check_experts(case, operator=fused_experts, **activation):
    """The output and every gradient equal the loop's, and so does the output without autograd."""
    actual = with_gradients(operator(**case, **activation), case)
    exact = in_fp64(case)
    expected = with_gradients(experts_loop(**exact, **activation), exact)
    assert actual["out"].dtype == case["x"].dtype
    assert_all_near(actual, expected, case["x"].dtype)
    with torch.no_grad():
        assert_all_near({"out": operator(**case, **activation)}, expected, case["x"].dtype)
    return actual
