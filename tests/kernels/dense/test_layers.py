"""The norm, RoPE and gated activation of training, against their definitions in fp64."""

import json

import pytest
import torch

from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.dense.gated import gated_activation
from ep_moe.kernels.dense.rms_norm import add_rms_norm
from ep_moe.kernels.dense.rope import norm_and_rope
from tests.marks import slow_on_cpu
from tests.oracles import activate, assert_all_near, in_fp64, with_gradients
from tests.processes import output_of


def leaves(device, dtype, **shapes):
    generator = torch.Generator().manual_seed(0)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: tensor.to(device, dtype).requires_grad_() for name, tensor in drawn.items()}


def check(ours, oracle, case):
    def joined(results):
        return torch.cat([result.flatten() for result in results])

    exact, dtype = in_fp64(case), next(iter(case.values())).dtype
    assert_all_near(with_gradients(joined(ours(**case)), case), with_gradients(joined(oracle(**exact)), exact), dtype)


def rms(x, gain, eps):
    return gain * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize("shape", [(2, 5, 40), (29, 2050), slow_on_cpu((4, 700, 2048))], ids=str)
def test_norm_with_the_residual(any_device, dtype, poisoned, shape):
    def oracle(x, update, weight):
        return rms(x + 0.3 * update, 1 + weight, 0.1), x + 0.3 * update

    case = leaves(any_device, dtype, x=shape, update=shape, weight=shape[-1:])
    check(lambda x, update, weight: add_rms_norm(x, update, 0.3, weight, 1.0, 0.1), oracle, case)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("tokens", [0, 7])
def test_norm_alone_on_a_view(any_device, poisoned, tokens, trains):
    case = leaves(any_device, torch.float32, x=(tokens, 30), weight=(24,))
    case["weight"].requires_grad_(trains)
    check(
        lambda x, weight: add_rms_norm(x[:, 3:27], None, 1.0, weight, 0.0, 1e-6)[:1],
        lambda x, weight: [rms(x[:, 3:27], weight, 1e-6)],
        case,
    )


def turned(x, cos, sin, half):
    out = x.clone()
    for low in range(half):
        high, cos_at, sin_at = low + half, cos[:, :, None].double(), sin[:, :, None].double()
        out[..., low] = x[..., low] * cos_at[..., low] - x[..., high] * sin_at[..., low]
        column = high % cos.shape[2]
        out[..., high] = x[..., high] * cos_at[..., column] + x[..., low] * sin_at[..., column]
    return out


@pytest.mark.parametrize("normed", [True, False], ids=["normed", "plain"])
@pytest.mark.parametrize(
    ("width", "half", "table", "rows"),
    [(128, 64, 128, 1), (64, 32, 32, 2), (24, 3, 6, 2), slow_on_cpu(256, 32, 64, 1), slow_on_cpu(96, 24, 48, 2)],
)
def test_rope(any_device, dtype, poisoned, normed, width, half, table, rows):
    cos, sin = (t.detach() for t in leaves(any_device, dtype, cos=(rows, 3, table), sin=(rows, 3, table)).values())
    gains = {"q_gain": (width,), "k_gain": (width,)} if normed else {}
    case = leaves(any_device, dtype, q=(2, 3, 10, width), k=(2, 2, 3, width), **gains)

    def ours(q, k, **gains):
        results = norm_and_rope(q, k.transpose(1, 2), cos, sin, half, tuple(gains.values()) or None, 1.0, 0.1)
        return [x.transpose(1, 2) for x in results]

    def oracle(q, k, q_gain=None, k_gain=None):
        q, k = (rms(q, 1 + q_gain, 0.1), rms(k, 1 + k_gain, 0.1)) if normed else (q, k)
        return [turned(x, cos, sin, half).transpose(1, 2) for x in (q, k.transpose(1, 2))]

    check(ours, oracle, case)


@pytest.mark.gpu
def test_rope_on_more_tokens_than_programs():
    cos, sin = (t.detach() for t in leaves("cuda", torch.bfloat16, cos=(1, 3000, 16), sin=(1, 3000, 16)).values())
    check(
        lambda q, k, gain: norm_and_rope(q, k, cos, sin, 8, (gain, gain), 0.0, 0.1),
        lambda q, k, gain: [turned(rms(x, gain, 0.1), cos, sin, 8) for x in (q, k)],
        leaves("cuda", torch.bfloat16, q=(2, 3000, 4, 16), k=(2, 3000, 2, 16), gain=(16,)),
    )


@pytest.mark.parametrize(("name", "limit", "width"), [("silu", None, 1030), ("gelu_tanh", 1.0, 24)])
def test_gated_activation(any_device, dtype, poisoned, name, limit, width):
    check(
        lambda gate, up: [gated_activation(gate, up, Activation(name, limit))],
        lambda gate, up: [activate(torch.cat([gate, up], 2).flatten(0, 1), name, limit)],
        leaves(any_device, dtype, gate=(2, 3, width), up=(2, 3, width)),
    )


def test_they_compile_into_one_graph(triton_device, monkeypatch):
    for module in ("gated", "rms_norm", "rope"):  # the compiler cannot read Triton's switch for its interpreter
        monkeypatch.setattr(f"ep_moe.kernels.dense.{module}.use_kernel", lambda tensor: tensor.dtype != torch.float64)

    def layer(x, weight):
        normed, total = add_rms_norm(x, x.sin(), 0.5, weight, 0.0, 0.1)
        table = weight.detach().expand(1, 3, 8)
        q, k = norm_and_rope(normed, total, table, table, 4, (weight, weight), 0.0, 0.1)
        return [gated_activation(q, k, Activation("silu"))]

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    check(
        compiled,
        lambda x, weight: layer(x.cpu(), weight.cpu()),
        leaves(triton_device, torch.float32, x=(1, 3, 2, 8), weight=(8,)),
    )


@pytest.mark.timeout(600)
@pytest.mark.slow_on_cpu
def test_the_training_kernels_build_for_an_h100_once_and_within_their_registers():
    report = json.loads(output_of("tests.kernels.dense.build_training"))
    assert len({kernel["name"] for kernel in report["kernels"]}) >= 12
    assert not report["new_for_other_lengths"]
    for kernel in report["kernels"]:
        before = report["spilled_without_lora"].get(kernel["name"], 0)
        assert kernel["spilled_bytes"] <= (before + 8 if before else 0), kernel
        assert not kernel["serialized"], kernel
