"""Tensors that are not just their memory: lazy ones, and those with a tangent."""

import pytest
import torch
from torch.autograd import forward_ad

from ep_moe.kernels import fused_experts, gather, grouped_gemm
from tests.kernels.cases import experts_case


def test_a_gradient_of_zeros_without_memory(any_device):
    case = experts_case(5, 16, 8, 3, 2, any_device)
    fused_experts(**case).sgn().sum().backward()
    assert not any(case[name].grad.any() for name in ("x", "gate_up_proj", "down_proj", "weights"))


def test_tokens_with_a_pending_negation(any_device):
    case = experts_case(5, 16, 8, 3, 2, any_device)
    lazy, real = (fused_experts(**case | {"x": x}) for x in (torch._neg_view(case["x"]), -case["x"]))
    assert torch.equal(lazy, real)


@pytest.mark.parametrize(
    "call",
    [
        lambda case: fused_experts(**case),
        lambda case: gather(case["x"], case["ids"]),
        lambda case: grouped_gemm(case["x"], case["gate_up_proj"], case["ids"].new_tensor([0, 2, 2, 5])),
    ],
    ids=["fused_experts", "gather", "grouped_gemm"],
)
def test_a_gradient_with_a_tangent_is_refused(device, call):
    case = experts_case(5, 16, 8, 3, 2, device)
    out = call(case)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="gradient has a forward-mode tangent"):
        torch.autograd.grad(out, case["x"], forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out)))
