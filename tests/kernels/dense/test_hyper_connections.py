"""Hyper-connections against their definition, in fp64."""

import pytest
import torch

from ep_moe.kernels.dense.hyper_connections import Mixing, read_streams, write_streams
from tests.oracles import assert_near


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(("count", "width"), [(3, 1100), pytest.param(4, 4096, marks=pytest.mark.gpu)])
def test_read_and_write(any_device, dtype, count, width):
    torch.manual_seed(0)
    streams, update, gain = (torch.randn(shape).to(dtype) for shape in ((2, count, width), (2, width), (width,)))
    logits, base, scale = torch.randn(2, count * (count + 2)), torch.randn(count * (count + 2)), torch.rand(3) + 0.5
    expected_in, expected_out = [], []
    for x, y, m in zip(streams.double(), update.double(), logits.double(), strict=True):
        m = (
            m / (x.square().mean() + 0.1).sqrt() * scale.repeat_interleave(torch.tensor([count, count, count**2]))
            + base
        )
        c = m[2 * count :].view(count, count).softmax(1) + 1e-3
        for iteration in range(5):
            c = c / (c.sum(1)[:, None] + 1e-3) if iteration else c
            c = c / (c.sum(0) + 1e-3)
        expected_in.append(torch.rms_norm((m[:count].sigmoid() + 1e-3) @ x, [width], gain.double(), 0.1))
        expected_out.append(c.T @ x + torch.outer(2 * m[count : 2 * count].sigmoid(), y))

    streams, update, gain, logits, base, scale = (
        t.to(any_device) for t in (streams, update, gain, logits, base, scale)
    )
    block_input, weights = read_streams(streams, logits, Mixing(base, scale, 5, 1e-3), gain, 0.1)
    assert_near(block_input, torch.stack(expected_in))
    assert_near(write_streams(streams, update, weights), torch.stack(expected_out))
