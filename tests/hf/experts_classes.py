"""Finds and builds every experts class in the installed transformers, and compares one with its own eager code."""

import copy
import importlib
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from tests.tiny_models import randomize

EXPERTS, HIDDEN, WIDTH, TOP_K = 6, 24, 20, 3
LIMIT = 1.5  # low enough for clamps to bite

_DECORATED = re.compile(r"^@use_experts_implementation\b.*?^class (\w+)", re.MULTILINE | re.DOTALL)
CLASSES = {
    name: f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in _DECORATED.findall(path.read_text(encoding="utf-8"))
}

# Every spelling that the families have for the few settings that experts read.
_SETTINGS = {
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], EXPERTS),
    **dict.fromkeys(["hidden_size", "moe_hidden_size", "moe_latent_size"], HIDDEN),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "expert_ffn_hidden_size"], WIDTH),
    **dict.fromkeys(["swiglu_limit", "mlp_gate_softcap", "mlp_up_softcap"], LIMIT),
    **dict.fromkeys(["rms_norm_eps", "post_norm_eps"], 1e-5),
    "hidden_act": "silu",
    "hidden_activation": "gelu_pytorch_tanh",
    "mlp_hidden_act": "relu2",
    "swiglu_alpha": 1.702,
    "swiglu_limits": [LIMIT],
    "limit_after_act": True,
    "_experts_implementation": "eager",
}


def experts_class(name):
    return getattr(importlib.import_module(CLASSES[name]), name)


def build(cls, **settings):
    """An instance with random weights, of a class or of the class in transformers with that name."""
    cls = experts_class(cls) if isinstance(cls, str) else cls
    extra = {"layer_idx": 0} if "layer_idx" in inspect.signature(cls.__init__).parameters else {}
    return randomize(cls(SimpleNamespace(**(_SETTINGS | settings)), **extra))


def on_our_kernels(module):
    ours = copy.deepcopy(module)
    ours.config._experts_implementation = "ep_moe"
    return ours


def routed_tokens(tokens, device, seed=0):
    """Hidden states large enough to cross gpt-oss's limit of 7, and a routing that leaves the last expert idle."""
    generator = torch.Generator().manual_seed(seed)
    hidden = 5 * torch.randn(tokens, HIDDEN, generator=generator)
    ids = torch.rand(tokens, EXPERTS - 1, generator=generator).topk(TOP_K).indices
    weights = torch.rand(tokens, TOP_K, generator=generator)
    return hidden.to(device), ids.to(device), weights.to(device)


def output_and_gradients(module, hidden, ids, weights, forward=None):
    leaves = {"hidden": hidden.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    out = (module if forward is None else forward)(leaves["hidden"], ids, leaves["weights"])
    leaves |= dict(module.named_parameters())
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return {"out": out.detach(), **dict(zip(leaves, torch.autograd.grad(out, leaves.values(), direction), strict=True))}


def assert_same(actual, expected, tolerance=2e-5):
    """No element is off by more than `tolerance` times the largest of its tensor."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        bound = tolerance * tensor.abs().max().item() if tensor.numel() else 0.0
        torch.testing.assert_close(actual[name], tensor, rtol=0, atol=bound, msg=lambda m, name=name: f"{name}: {m}")


def assert_matches_eager(module, device):
    module = module.to(device)
    inputs = routed_tokens(19, device)
    assert_same(output_and_gradients(on_our_kernels(module), *inputs), output_and_gradients(module, *inputs))
