"""tests/multigpu/training has the norm over several ranks."""

import pytest
import torch

import ep_moe


@pytest.mark.parametrize("norm_type", [1, 2, torch.inf])
def test_the_norm_of_a_large_gradient_loses_no_digits(device, norm_type):
    weight = torch.nn.Parameter(torch.empty(2048, 8192, device=device).T)
    weight.grad = torch.randn(2048, 8192, generator=torch.Generator().manual_seed(0)).to(device).T
    expected = torch.linalg.vector_norm(weight.grad.double(), norm_type).item()
    assert ep_moe.clip_grad_norm_(weight, 1, norm_type).item() == pytest.approx(expected, rel=1e-5)
    assert torch.linalg.vector_norm(weight.grad.double(), norm_type).item() == pytest.approx(1, rel=1e-5)
