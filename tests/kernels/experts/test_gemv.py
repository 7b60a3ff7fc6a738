"""The kernels for a token or two, and the residual norm, against fp64."""

import json

import pytest
import torch

from ep_moe.kernels import fused_experts
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.dense.norm import add_and_norm
from ep_moe.kernels.dense.norm_gemv import norm_and_project
from ep_moe.kernels.experts.gemv import _weighted_sum, choose_and_run, gemv_experts, project
from tests.kernels.cases import experts_case
from tests.oracles import activate, assert_near
from tests.processes import output_of

pytestmark = pytest.mark.usefixtures("poisoned")
gpu = pytest.mark.gpu


def randn(device, dtype, *shape):
    return (torch.randn(shape, device=device) * (shape[-1] ** -0.5 if len(shape) > 1 else 1)).to(dtype)


@pytest.mark.parametrize("form", ["plain", "wide", "gated"])
@pytest.mark.parametrize(
    ("tokens", "height", "width"),
    [(1, 74, 300), (1, 2, 9000), (3, 6, 33), (3, 1030, 24), pytest.param(1, 5120, 2048, marks=gpu)],
)
def test_project(any_device, dtype, form, tokens, height, width):
    torch.manual_seed(0)
    x, weight = randn(any_device, dtype, tokens * width).view(tokens, -1), randn(any_device, dtype, height, width)
    bias = randn(any_device, dtype, height)
    out = project(x, weight, bias, activation=Activation("silu", 1.5) if form == "gated" else None, wide=form == "wide")
    expected = x.double() @ weight.double().T + bias.double()
    assert out.dtype == (torch.float32 if form == "wide" else dtype)
    assert_near(out, activate(expected, "silu", 1.5) if form == "gated" else expected)


@gpu
@pytest.mark.parametrize("tokens", [2, 64])
def test_a_head_with_granites_odd_vocabulary(device, tokens):
    x, weight = randn(device, torch.bfloat16, tokens, 1024), randn(device, torch.bfloat16, 49155, 1024)
    out = project(x, weight, wide=True)
    assert out.is_contiguous()
    assert_near(out, x.double() @ weight.double().T)


@pytest.mark.parametrize(
    ("tokens", "top_k", "hidden", "width", "has_base"),
    [
        (1, 3, 33, 17, True),
        (2, 1, 20, 40, False),
        (1, 5, 3, 2100, False),
        pytest.param(2, 6, 2048, 1408, True, marks=gpu),
    ],
)
def test_gemv_experts(triton_device, half, tokens, top_k, hidden, width, has_base):
    torch.manual_seed(0)
    gate_up, down = randn(triton_device, half, 7, 2 * width, hidden), randn(triton_device, half, 7, hidden, width)
    x, base = randn(triton_device, half, 2 * tokens * hidden).view(2, tokens, hidden)
    weights, ids = torch.rand(tokens, 7, device=triton_device).topk(top_k)
    expected = base.double() * has_base
    for token in range(tokens):
        for expert, weight in zip(ids[token], weights[token], strict=True):
            inner = activate(x[token, None].double() @ gate_up[expert].double().T)[0]
            expected[token] += weight * (down[expert].double() @ inner)
    out = gemv_experts(x, gate_up, down, ids.int(), weights, Activation("silu"), base if has_base else None)
    assert_near(out, expected)


@pytest.mark.parametrize(
    ("experts", "top_k", "hidden", "width", "score"),
    [(7, 3, 33, 17, "softmax"), (4, 4, 20, 9, "sigmoid"), pytest.param(128, 8, 2048, 768, "softmax", marks=gpu)],
)
def test_choose_and_run(triton_device, half, experts, top_k, hidden, width, score):
    torch.manual_seed(0)
    shapes = (hidden,), (experts, 2 * width, hidden), (experts, hidden, width), (experts, 2 * width), (experts, hidden)
    x, gate_up, down, first, second = (randn(triton_device, half, *shape) for shape in shapes)
    logits = torch.randn(experts, device=triton_device).round()  # with ties, and both zeros
    ids = logits.argsort(descending=True, stable=True)[:top_k]
    weights = 1.5 * (logits.double()[ids].softmax(0) if score == "softmax" else logits.double()[ids].sigmoid())
    expected = x.double()
    for expert, weight in zip(ids, weights, strict=True):
        inner = activate((gate_up[expert].double() @ x.double() + first[expert])[None])
        expected = expected + weight * (inner @ down[expert].double().T + second[expert])
    operands, rest = (
        (x[None], gate_up, down, first, second),
        (top_k, score, score == "softmax", 1.5, Activation("silu")),
    )
    out, found = choose_and_run(operands, logits[None], *rest, x[None])
    assert found.tolist() == [ids.tolist()]
    assert_near(out, expected)
    logits[-1] = torch.nan
    assert choose_and_run(operands, logits[None], *rest, None)[0].isnan().all()


def test_a_wrong_guess_of_an_expert_changes_no_bit(triton_device, half):
    hidden, down = randn(triton_device, half, 4, 40), randn(triton_device, half, 5, 9, 40)
    ids, guesses = torch.tensor([[[4, 0, 2, 1]], [[4, 3, -9, 2**30]]], device=triton_device).int()
    operands = hidden, down, None, ids, torch.rand(1, 4, device=triton_device), None
    assert torch.equal(_weighted_sum(*operands, guesses), _weighted_sum(*operands, ids))
    assert_near(_weighted_sum(*operands, guesses), _weighted_sum(*operands).double())


@pytest.mark.parametrize(("hidden", "width"), [(33, 17), pytest.param(2880, 2880, marks=gpu)])
def test_one_token_takes_the_gemv_kernels_with_biases(triton_device, half, hidden, width, monkeypatch):
    monkeypatch.delattr("ep_moe.kernels.experts.fused.grouped_gemms")
    torch.manual_seed(0)
    shapes = (hidden,), (5, 2 * width, hidden), (5, hidden, width), (10 * width,), (5 * hidden,)
    x, gate_up, down, first, second = (randn(triton_device, half, *shape) for shape in shapes)
    first, second = first.view(-1, 5).T, second.view(-1, 5).T
    ids, weights = torch.tensor([[4, -1, 1]], device=triton_device), torch.rand(1, 3, device=triton_device)
    expected = 0
    for expert, weight in ((4, weights[0, 0]), (1, weights[0, 2])):
        inner = activate((gate_up[expert].double() @ x.double() + first[expert])[None], "gpt_oss", 1.5)
        expected += weight * (inner @ down[expert].double().T + second[expert])
    options = {"activation": "gpt_oss", "limit": 1.5, "gate_up_bias": first, "down_bias": second}
    assert_near(fused_experts(x[None], gate_up, down, ids, weights, **options), expected)


@pytest.mark.parametrize("tokens", [1, 9], ids=["gemv", "grouped_gemm"])
@pytest.mark.parametrize("trains", ["nothing", "add", "everything"])
def test_fused_experts_adds_a_strided_tensor(any_device, tokens, trains):
    case = experts_case(tokens, 16, 8, 3, 2, any_device)
    case = case if trains == "everything" else {name: tensor.detach() for name, tensor in case.items()}
    add = torch.randn(tokens, 32, device=any_device)[:, ::2].requires_grad_(trains != "nothing")
    expected = fused_experts(**case).double() + add.double()
    out = fused_experts(**case, add=add)
    assert_near(out, expected)
    if trains != "nothing":
        assert torch.equal(torch.autograd.grad(out.sum(), add)[0], torch.ones_like(add))


def test_fused_experts_refuses_to_broadcast_or_cast_what_it_adds(device):
    case = experts_case(2, 16, 8, 3, 2, device)
    with pytest.raises(ValueError, match=r"add has shape \[1, 16\]"):
        fused_experts(**case, add=case["x"][:1])
    with pytest.raises(ValueError, match=r"add has dtype torch\.float16"):
        fused_experts(**case, add=case["x"].half())


@pytest.mark.parametrize(("width", "zero_centred"), [(33, False), (7168, False), (33, True)])
def test_add_and_norm(any_device, dtype, width, zero_centred):
    torch.manual_seed(0)
    (stream, update), gain = randn(any_device, dtype, 2, 3, width), randn(any_device, dtype, width)
    expected = stream.double() + 0.3 * update.double()
    for addend in (update, None):
        out = add_and_norm(stream, addend, 0.3, gain, 1e-3, zero_centred)
        assert_near(stream, expected)
        assert_near(out, torch.rms_norm(expected, [width], gain.double() + zero_centred, 1e-3))


@pytest.mark.parametrize(
    ("height", "width", "is_plain"),
    [(131, 33, False), (3, 40, True), *(pytest.param(*sizes, True, marks=gpu) for sizes in [(5120, 2048), (32, 2880)])],
)
def test_norm_and_project(triton_device, half, height, width, is_plain):
    torch.manual_seed(0)
    stream, update, gain = randn(triton_device, half, 3 * width).view(3, 1, width)
    weight, bias, before = randn(triton_device, half, height, width), randn(triton_device, half, height), stream.clone()
    update, bias = (None, None) if height == 3 else (update, bias)
    found = norm_and_project(stream, update, 0.3, gain[0], 0.1, not is_plain, weight, bias, is_plain)
    summed = stream.double() + (0 if update is None else 0.3 * update.double())
    normed = torch.rms_norm(found[0].double(), [width], gain[0].double() + (not is_plain), 0.1)
    out = normed @ weight.double().T + (0 if bias is None else bias.double())
    for result, expected in zip(found, (summed, normed, out), strict=True):
        assert_near(result, expected)
    assert found[2].dtype == (torch.float32 if is_plain else half)
    assert torch.equal(stream, before)


def test_a_steps_kernels_build_for_an_h100_once_whatever_the_tokens():
    report = json.loads(output_of("tests.kernels.experts.build_decode_step"))
    kernels = ["add_and_norm", "norm_gemv", "prefill", "read", "reduce", "reduce_token", "rows", "rows", "split_kv"]
    kernels += ["store", "store_and_attend", "weighted_sum", "write"]
    kernels += ["reduce"]  # its second tile, for batches of more than 64
    assert sorted(name for name, *_ in report) == sorted(f"_{name}_kernel" for name in kernels)
    # The sine's slow path, which our angles never take, has 32 bytes of stack.
    assert all(spilled <= 32 and shared <= 227 * 1024 for _, _, spilled, shared in report)


@pytest.mark.slow
def test_the_kernels_of_gpt_oss_and_gemma_4_build_for_an_h100_without_spills():
    report = json.loads(output_of("tests.kernels.attention.build_windows"))
    assert len(report) == 16
    assert all(spilled <= 32 and shared <= 227 * 1024 for _, _, spilled, shared in report), report
