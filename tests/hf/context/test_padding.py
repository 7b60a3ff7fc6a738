"""tests/multigpu/hf/context compares padded rows with one process."""

import pytest
import torch

from ep_moe.hf.context.padding import _after_the_end


@pytest.mark.gpu
def test_padding_after_heads_as_wide_as_gemma_4s_saves_no_scores(device):
    q, k, v = (torch.randn(4096, heads, 512, device=device).bfloat16().requires_grad_() for heads in (4, 2, 2))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        _after_the_end(q, k, v, 0.05, None, None)
    assert max(sizes) <= q.numel()
