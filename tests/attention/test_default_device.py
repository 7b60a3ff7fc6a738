"""Attention runs where its inputs are, whatever `torch.set_default_device` says."""

import pytest
import torch

from tests.attention.layers import sequences, serve, small_mla
from tests.attention.sparse_layers import Stack, small_sparse


@torch.no_grad()
@pytest.mark.parametrize("family", ["dense", "glm", "deepseek"])
def test_serving_ignores_the_default_device(family):
    def new_layer():
        return small_mla("cpu") if family == "dense" else Stack(small_sparse(family, "cpu"))

    first, second, inputs = new_layer(), new_layer(), sequences([30, 1, 12], "cpu")
    with torch.device("meta"):
        out = serve(first, inputs, speculative=0)
    assert torch.equal(out, serve(second, inputs, speculative=0))
