"""Plain fp64 definitions of what the library computes. They import nothing from it."""

import math

import pytest
import torch

# Error against fp64, relative to the result's norm: a few roundings of each type.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def assert_near(actual, expected, dtype=None, name=""):
    assert actual.shape == expected.shape, name
    tolerance = TOLERANCE[dtype or actual.dtype]
    actual, expected = actual.detach().double(), expected.detach().to(actual.device).double()
    error = actual - expected
    assert error.norm() <= tolerance * expected.norm(), f"{name}: relative error {error.norm() / expected.norm():.2e}"
    if error.numel():  # a single wrong value would vanish in the norm
        assert error.abs().max() <= 4 * tolerance * expected.abs().max(), f"{name}: largest error {error.abs().max()}"


def skip_interpreted_bf16(device, dtype, request):
    if dtype == torch.bfloat16 and device.type == "cpu" and "reference" not in request.node.name:
        pytest.skip("Triton's interpreter has no bf16")


def activate(pre, activation="silu", limit=None, interleaved=False):
    if activation == "relu2":
        return pre.clamp(min=0) ** 2
    gate, up = (pre[:, 0::2], pre[:, 1::2]) if interleaved else pre.chunk(2, 1)
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "silu":
        return gate / (1 + torch.exp(-gate)) * up
    if activation == "gpt_oss":
        return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1)
    if activation == "gelu":
        return gate * (1 + torch.erf(gate / math.sqrt(2))) / 2 * up
    return gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2 * up


def experts_loop(x, gate_up_proj, down_proj, ids, weights, gate_up_bias=None, down_bias=None, **activation):
    out = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(gate_up_proj.unbind(), down_proj.unbind(), strict=True)):
        token, slot = torch.nonzero(ids == expert, as_tuple=True)
        pre = x[token] @ gate_up.T + (0 if gate_up_bias is None else gate_up_bias[expert])
        rows = activate(pre, **activation) @ down.T + (0 if down_bias is None else down_bias[expert])
        out = out.index_add(0, token, rows * weights[token, slot, None])
    return out


def route(logits, top_k, score="softmax", normalize=True, scale=1.0, num_groups=1, top_groups=1, bias=None):
    scores = logits.softmax(1) if score == "softmax" else logits.sigmoid()
    size = logits.shape[1] // num_groups
    chosen = []
    for merit in (scores if bias is None else scores + bias).tolist():
        worth = [sum(sorted(merit[g * size : (g + 1) * size])[-2:]) for g in range(num_groups)]
        groups = sorted(range(num_groups), key=lambda g: -worth[g])[:top_groups]
        chosen.append(sorted((e for e in range(len(merit)) if e // size in groups), key=lambda e: -merit[e])[:top_k])
    ids = torch.tensor(chosen, dtype=torch.int64, device=logits.device).view(-1, top_k)
    weights = scores.gather(1, ids)
    return ids, scale * (weights / weights.sum(1, keepdim=True) if normalize else weights)


def moe_loop(x, parameters, top_k, **routing):
    """An `MoE` with the parameters of that name, whose shared expert, if it has one, is a linear layer."""
    ids, weights = route(x @ parameters["router.weight"].T, top_k, **routing)
    out = experts_loop(x, parameters["experts.gate_up_proj"], parameters["experts.down_proj"], ids, weights)
    return out + x @ parameters["shared.weight"].T if "shared.weight" in parameters else out


def in_fp64(tensors):
    """Leaves with the same values, by name."""
    return {
        name: tensor.detach().double().requires_grad_() if tensor.is_floating_point() else tensor
        for name, tensor in dict(tensors).items()
    }


def with_gradients(out, inputs, seed=0):
    """The output, and the gradient of each named input under a seeded gradient of the output."""
    d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(seed)).bfloat16().to(out)
    wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
    return {"out": out.detach(), **dict(zip(wanted, torch.autograd.grad(out, [*wanted.values()], d_out), strict=True))}


def assert_all_near(actual, expected, dtype):
    for name, tensor in actual.items():
        assert_near(tensor, expected[name], dtype, name)


def repacking_saved_tensors():
    """Backward gets each saved tensor's values in every other element of a new one."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda saved: torch.stack([saved.detach(), torch.zeros_like(saved)], -1), lambda packed: packed[..., 0]
    )
