"""Which gates are fused, and that one which only looks like ours is not."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ep_moe.hf import gates
from ep_moe.kernels.common.activations import Activation
from tests.hf.experts_classes import (
    LIMIT,
    WIDTH,
    assert_matches_eager,
    assert_same,
    build,
    experts_class,
    on_our_kernels,
    output_and_gradients,
    routed_tokens,
)


@pytest.fixture(autouse=True)
def _nothing_probed_yet():
    gates._cached_match.cache_clear()
    torch.compiler.reset()


def fused_as(module):
    return gates.fusable_activation(module, 2 * WIDTH if module.has_gate else WIDTH)


def with_gate(gate):
    """Experts whose eager code calls `gate(module, gate, up)`."""

    class Custom(experts_class("DeepseekV4Experts")):
        def _apply_gate(self, gate_up):
            return gate(self, *gate_up.chunk(2, dim=-1))

    return build(Custom)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("GraniteMoeExperts", {}, Activation("silu")),
        ("GraniteMoeExperts", {"hidden_act": "swish"}, Activation("silu")),
        ("GraniteMoeExperts", {"hidden_act": "gelu"}, Activation("gelu")),
        ("GraniteMoeExperts", {"hidden_act": "gelu_new"}, Activation("gelu_tanh")),
        ("GraniteMoeExperts", {"hidden_act": "gelu_10"}, None),
        ("GraniteMoeExperts", {"hidden_act": "quick_gelu"}, None),
        ("GraniteMoeExperts", {"hidden_act": "relu2"}, None),
        ("GraniteMoeExperts", {"hidden_act": "prelu"}, None),
        ("Gemma4TextExperts", {}, Activation("gelu_tanh")),
        ("Lfm2MoeExperts", {}, Activation("silu")),
        ("DeepseekV4Experts", {}, Activation("silu", LIMIT)),
        ("DeepseekV4Experts", {"swiglu_limit": float("inf")}, Activation("silu")),
        ("GptOssExperts", {"swiglu_limit": 7.0}, Activation("gpt_oss", 7.0, interleaved=True)),
        ("MiniMaxM3VLExperts", {}, Activation("gpt_oss", LIMIT)),
        ("MiniMaxM3VLExperts", {"swiglu_alpha": 1.7}, None),
        ("NemotronHExperts", {}, Activation("relu2")),
        ("NemotronHExperts", {"mlp_hidden_act": "silu"}, None),
    ],
)
def test_stock_gates(name, settings, expected, device):
    module = build(name, **settings)
    assert fused_as(module) == expected
    assert_matches_eager(module, device)


def _straight_through(module, gate, up):
    gate = gate + (gate.clamp(max=module.limit) - gate).detach()
    return F.silu(gate) * up.clamp(-module.limit, module.limit)


LOOKALIKES = {
    "clamp after the activation": lambda m, g, u: F.silu(g).clamp(max=m.limit) * u.clamp(-m.limit, m.limit),
    "clamp far out": lambda m, g, u: F.silu(g.clamp(max=6e4)) * u,
    "soft cap far out": lambda m, g, u: F.silu(g) * 1e4 * torch.tanh(u / 1e4),
    "halves swapped": lambda m, g, u: F.silu(u) * g,
    "reads the config": lambda m, g, u: F.silu(g) * u * m.config.swiglu_limit,
    "same values, other gradient": _straight_through,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_not_fused(name, device):
    module = with_gate(LOOKALIKES[name])
    assert fused_as(module) is None
    assert_matches_eager(module, device)


def test_a_learned_gate_is_not_fused_even_while_it_equals_ours(device):
    module = with_gate(lambda m, g, u: g * torch.sigmoid(m.beta * g) * u)
    module.beta = nn.Parameter(torch.ones(()))
    assert fused_as(module) is None
    assert_matches_eager(module, device)


def test_changes_after_the_first_call_are_seen(device):
    module = build("DeepseekV4Experts")
    assert fused_as(module) == Activation("silu", LIMIT)
    module.limit = 3
    assert fused_as(module) == Activation("silu", 3.0)
    module.act_fn = nn.GELU(approximate="tanh")
    assert fused_as(module) == Activation("gelu_tanh", 3.0)
    module.act_fn.register_forward_hook(lambda _module, _inputs, out: 2 * out)
    assert_matches_eager(module, device)


@pytest.mark.parametrize(
    "mode",
    [torch.inference_mode, lambda: torch.device("meta"), lambda: torch.autocast("cpu", torch.bfloat16)],
    ids=["inference", "meta", "autocast"],
)
def test_the_first_call_may_come_in_any_mode(mode):
    module = build("DeepseekV4Experts").to("meta")
    with mode():
        assert fused_as(module) == Activation("silu", LIMIT)


def test_the_first_call_may_come_under_checkpointing(device):
    module = build("MixtralExperts").to(device)
    ours, inputs = on_our_kernels(module), routed_tokens(19, device)
    actual = output_and_gradients(ours, *inputs, lambda *args: checkpoint(ours, *args, use_reentrant=False))
    assert_same(actual, output_and_gradients(module, *inputs))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("MixtralExperts", {}), ("MixtralExperts", {"hidden_act": "mish"}), ("GptOssExperts", {}), ("Lfm2MoeExperts", {})],
)
@pytest.mark.parametrize("dynamic", [None, True])
def test_the_first_call_may_be_compiled_whole(name, settings, dynamic, device):
    module = build(name, **settings).to(device)
    ours, inputs = on_our_kernels(module), routed_tokens(19, device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    assert_same(output_and_gradients(ours, *inputs, compiled), output_and_gradients(module, *inputs))
    assert gates._cached_match.cache_info().misses == 1


def test_compiled_code_is_shared_only_between_equal_gates(device):
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    run = torch.compile(lambda module, *args: module(*args), fullgraph=True, backend=backend)
    inputs = routed_tokens(19, device)
    counts = []
    for settings in ({}, {}, {"swiglu_limit": 3.0}, {"swiglu_limit": 4.0}, {"hidden_act": "gelu"}):
        module = build("DeepseekV4Experts", **settings).to(device)
        assert_same({"out": run(on_our_kernels(module), *inputs)}, {"out": module(*inputs)})
        counts.append(len(graphs))
    assert counts == [1, 1, 2, 3, 4]


def test_one_compiled_graph_may_hold_different_gates(device):
    layers = [build("DeepseekV4Experts", swiglu_limit=limit).to(device) for limit in (1.0, 2.0)]
    ours, inputs = [on_our_kernels(layer) for layer in layers], routed_tokens(19, device)
    outs = torch.compile(lambda: [layer(*inputs) for layer in ours], fullgraph=True, backend="aot_eager")()
    assert_same(dict(enumerate(outs)), {index: layer(*inputs) for index, layer in enumerate(layers)})


@pytest.mark.gpu
@torch.no_grad()
def test_probing_neither_syncs_nor_breaks_a_capture():
    module = build("MixtralExperts").cuda()
    ours, inputs = on_our_kernels(module), routed_tokens(19, "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    gates._cached_match.cache_clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ours(*inputs)
    for tensor, fresh in zip(inputs, routed_tokens(19, "cuda", seed=1), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_same({"out": out}, {"out": module(*inputs)})
