"""A small seeded layer, and its comparison with the per-expert loop."""

import torch
from torch import nn

from ep_moe import Experts, MoE, Router
from tests.oracles import in_fp64, moe_loop, with_gradients

HIDDEN = 32


def small_moe(device, dtype=torch.float32, *, experts=8, top_k=2, shared=True, **routing):
    torch.manual_seed(0)
    router = Router(HIDDEN, experts, top_k, **routing)
    linear = nn.Linear(HIDDEN, HIDDEN, bias=False) if shared else None
    return MoE(router, Experts(HIDDEN, 16, experts), shared=linear).to(device, dtype)


def random_tokens(count, device, dtype=torch.float32, seed=1):
    return torch.randn(count, HIDDEN, generator=torch.Generator().manual_seed(seed)).to(device, dtype).requires_grad_()


def results_of(layer, x, call=None, seed=0):
    return with_gradients((layer if call is None else call)(x), {"x": x, **dict(layer.named_parameters())}, seed)


def expected_of(layer, x, seed=0):
    exact = in_fp64({"x": x, **dict(layer.named_parameters())})
    names = ("top_k", "score", "normalize", "scale", "num_groups", "top_groups", "bias")
    routing = {name: getattr(layer.router, name) for name in names}
    return with_gradients(moe_loop(exact["x"], exact, **routing), exact, seed)
