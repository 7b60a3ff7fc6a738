"""What torch's dispatch and autograd allow, which must also hold for calls that go around the dispatch."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from ep_moe.kernels import fused_experts, gather, grouped_gemm, mla_decode, unfused_experts
from tests.attention.oracles import assert_attention, decode, decode_case
from tests.kernels.cases import check_experts, experts_case
from tests.oracles import repacking_saved_tensors

every_operator = pytest.mark.parametrize(
    "call",
    [
        lambda case: fused_experts(**case),
        lambda case: gather(case["x"], case["ids"]),
        lambda case: grouped_gemm(case["x"], case["gate_up_proj"], case["ids"].new_tensor([0, 2, 2, 5])),
    ],
    ids=["fused_experts", "gather", "grouped_gemm"],
)


def test_a_gradient_of_zeros_without_memory(any_device):
    case = experts_case(5, 16, 8, 3, 2, any_device)
    fused_experts(**case).sgn().sum().backward()
    assert not any(case[name].grad.any() for name in ("x", "gate_up_proj", "down_proj", "weights"))


def test_tokens_with_a_pending_negation(any_device):
    case = experts_case(5, 16, 8, 3, 2, any_device)
    lazy, real = (fused_experts(**case | {"x": x}) for x in (torch._neg_view(case["x"]), -case["x"]))
    assert torch.equal(lazy, real)


def _unfused(**case):
    return unfused_experts(**case, gate=lambda pre: torch.nn.functional.silu(pre[:, :8]) * pre[:, 8:])


@pytest.mark.parametrize("operator", [fused_experts, _unfused])
def test_saved_tensors_may_come_back_with_other_strides(any_device, operator):
    with repacking_saved_tensors():
        check_experts(experts_case(5, 16, 8, 3, 2, any_device, bias=True), operator)


def test_a_scale_from_numpy(any_device):
    case = decode_case([9], 2, 16, 0, 16, any_device, torch.float32, ())
    assert_attention(mla_decode(**case | {"scale": np.float32(0.25)}), decode(**case | {"scale": 0.25}))


@every_operator
def test_inference_mode_outranks_enable_grad(device, call):
    case = experts_case(5, 16, 8, 3, 2, device)
    with torch.inference_mode(), torch.enable_grad():
        out = call(case)
    assert not out.requires_grad
    torch.testing.assert_close(out, call(case))


@every_operator
def test_a_result_can_be_changed_in_place(device, call):
    case = experts_case(5, 16, 8, 3, 2, device)
    (doubled,), (plain,) = (torch.autograd.grad(out.sum(), case["x"]) for out in (call(case).mul_(2), call(case)))
    assert torch.equal(doubled, 2 * plain)


@every_operator
def test_a_gradient_with_a_tangent_is_refused(device, call):
    case = experts_case(5, 16, 8, 3, 2, device)
    out = call(case)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="gradient has a forward-mode tangent"):
        torch.autograd.grad(out, case["x"], forward_ad.make_dual(torch.ones_like(out), torch.ones_like(out)))
