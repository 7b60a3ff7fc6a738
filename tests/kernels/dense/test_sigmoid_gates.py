import pytest
import torch

from ep_moe.kernels.dense.sigmoid_gates import gate_heads, gate_rows
from tests.oracles import assert_near


def _noise(device, dtype, *shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


@pytest.mark.parametrize("width", [48, 2048])
def test_gate_rows(any_device, dtype, width):
    out, x, weight = _noise(any_device, dtype, (3, width), (3, width), (1, width))
    weight *= width**-0.5
    expected = out.double() / (1 + torch.exp(-(x.double() * weight.double()).sum(1, keepdim=True)))
    assert_near(gate_rows(out, x, weight), expected)


@pytest.mark.parametrize(("heads", "width"), [(3, 12), (9, 256)])
def test_gate_heads(any_device, dtype, heads, width):
    out, gate, kv = _noise(any_device, dtype, (3, heads, width), (3, heads, width), (3, 2 * width))
    expected = out.double() / (1 + torch.exp(-gate.double()))
    assert_near(gate_heads(out, torch.cat([torch.cat([gate * torch.nan, gate], 2).flatten(1), kv], 1)), expected)
