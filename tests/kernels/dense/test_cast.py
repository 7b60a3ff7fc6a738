"""`cast` against `Tensor.to`."""

import pytest
import torch

from ep_moe.kernels.dense import cast

LAYOUTS = {"plain": lambda x: x, "transposed": lambda x: x.mT.contiguous().mT, "repeated": lambda x: x[:1].expand_as(x)}


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_is_widened_exactly(any_device, dtype, layout, monkeypatch):
    monkeypatch.setattr(cast, "_LEAST_SIZE", 1)
    weight = torch.randn(3, 50, 31, device=any_device, requires_grad=True)
    narrow = cast.cast(weight, dtype)
    gradient = LAYOUTS[layout](torch.randn_like(narrow))
    assert torch.equal(narrow, weight.to(dtype))
    assert torch.equal(torch.autograd.grad(narrow, weight, gradient)[0], gradient.float())


def test_second_derivatives_pass_through(device, monkeypatch):
    monkeypatch.setattr(cast, "_LEAST_SIZE", 1)
    weight = torch.ones(4, device=device, requires_grad=True)
    (first,) = torch.autograd.grad(cast.cast(weight, torch.float16).pow(3).sum(), weight, create_graph=True)
    assert torch.autograd.grad(first.sum(), weight)[0].tolist() == [6.0] * 4
