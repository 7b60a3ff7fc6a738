"""The norms between the blocks of a Gemma layer, against fp64."""

import pytest
import torch

from ep_moe.kernels.dense.sandwich_norm import Update, sandwich_norm
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.mark.parametrize("width", [33, pytest.param(2816, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("after", ["attention", "experts"])
def test_sandwich_norm(any_device, dtype, width, after):
    torch.manual_seed(0)
    stream, first, second = torch.randn(3, 2, width, device=any_device).to(dtype)
    weights = torch.randn(6, width, device=any_device).to(dtype).unbind()

    def norm(x, weight):
        return torch.rms_norm(x.double(), [width], weight.double(), 0.1)

    if after == "attention":
        update, factors = Update((first,), None, weights[3]), (1.0, 0.3, 1.0)
        expected = stream + norm(first, weights[3])
    else:
        update, factors = Update((first, second), weights[4:], weights[3], stream.new_tensor([0.75])), (1.0,)
        expected = 0.75 * (stream + norm(norm(first, weights[4]) + norm(second, weights[5]), weights[3]))
    outs = sandwich_norm(stream, update, weights[: len(factors)], factors, 0.1)
    assert_near(stream, expected)
    for out, weight, factor in zip(outs, weights[: len(factors)], factors, strict=True):
        assert_near(out, factor * norm(expected, weight))
