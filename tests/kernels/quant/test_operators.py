"""The weight-only operators and the modules against fp64, on the references and on the kernels."""

import copy

import pytest
import torch

from ep_moe.kernels import grouped_gemm
from ep_moe.kernels.quant import QuantizedWeight, encode_q8_0, quantized_experts, quantized_linear
from ep_moe.moe.quantized import QuantizedExperts, QuantizedLinear
from ep_moe.parallel import Dispatcher
from tests.kernels.quant.cases import check_experts, experts_case, normal, random_weight
from tests.oracles import assert_near, experts_loop

pytestmark = pytest.mark.usefixtures("poisoned", "many_tokens")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 2e-4)])
def test_known_answer_of_bf16_weights(any_device, dtype, tolerance):
    index = torch.arange(64, device=any_device)
    weight = (0.002 * (index[:, None] % 11 - 5) + 0.001 * (index % 13 - 6)).bfloat16()
    x = 0.02 * (index % 17 - 8) + 0.005 * index[:16, None]
    y = grouped_gemm(x.to(dtype), weight[None].to(dtype), torch.tensor([0, 16], device=any_device))
    assert [y[0, 0].item(), y[15, 63].item()] == pytest.approx([0.0078424, 0.0278614], abs=tolerance)


def test_known_answer_of_q4_k(any_device):
    nibble = 1 + torch.arange(37) % 15
    head = torch.tensor([0x00, 0x3C, 0, 0, *[1] * 4, *[0] * 4, *[1] * 4])
    data = torch.cat([head.expand(37, -1), 17 * nibble[:, None].expand(-1, 128)], 1).to(any_device, torch.uint8)
    u = torch.tensor([[1], [-0.5], [0.25]])
    y = quantized_linear(u.to(any_device).expand(-1, 256), QuantizedWeight.from_gguf(data, "Q4_K"))
    torch.testing.assert_close(y.cpu(), 256 * u * nibble, atol=1e-3, rtol=0)


def test_known_answer_of_q8_0(any_device):
    weight = QuantizedWeight.from_gguf(encode_q8_0(torch.ones(1, 32, device=any_device)), "Q8_0")
    y = quantized_linear(torch.full((32,), 2.0, device=any_device), weight)
    assert y.tolist() == [64 * 127 * torch.tensor(1 / 127).half().item()]  # the scale is stored in fp16


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_the_last_fp8_block_may_be_partial(any_device, dtype):
    ones = torch.ones(576, 256, device=any_device)
    scales = torch.arange(1.0, 6, device=any_device)[:, None].repeat(1, 2)
    y = quantized_linear(ones[0].to(dtype) / 256, QuantizedWeight.from_fp8(ones.to(torch.float8_e4m3fn), scales))
    assert y.tolist() == [1 + row // 128 for row in range(576)]


def test_every_fp8_code_is_decoded(any_device):
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8, device=any_device)
    values, one = codes[:, None].view(torch.float8_e4m3fn), torch.ones(1, 1, device=any_device)
    assert torch.equal(quantized_linear(one.half(), QuantizedWeight.from_fp8(values, one, (256, 1))), values.half().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    ("format", "depth"),
    {"FP8": 300, "Q8_0": 288, "Q4_K": 512, "Q6_K": 768, "MXFP4": 288, "NVFP4": 288, "INT4": 384, "NF4": 320}.items(),
)
def test_linear(any_device, format, depth, dtype):
    weight, exact = random_weight(format, 21, depth, device=any_device)
    x, bias = normal(3, 2, 2 * depth, device=any_device, dtype=dtype)[..., ::2], normal(42, device=any_device)[::2]
    y = quantized_linear(x, weight, bias)
    assert y.dtype == dtype
    assert_near(y, x.double() @ exact.T + bias)
    assert quantized_linear(x[:0], weight).shape == (0, 2, 21)


def test_every_nvfp4_scale_is_decoded(any_device):
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn)
    parts = torch.full((127, 16), 0xF1, dtype=torch.uint8), scales[:, None].repeat(1, 2), torch.tensor(0.25)
    weight = QuantizedWeight.from_nvfp4(*parts).to(any_device)
    for dtype in (torch.float16, torch.bfloat16) if weight.values.is_cuda else (torch.float16,):
        out = quantized_linear(torch.eye(32, device=any_device, dtype=dtype)[-2:], weight)
        assert torch.equal(out.float().cpu(), torch.tensor([[0.5], [-6]]) * scales.float() / 4)


@pytest.mark.parametrize("block", [(16, 64), (1, 32), (5, 7), (32, 512)])
def test_any_fp8_block_size(triton_device, half, block):
    weight, exact = random_weight("FP8", 60, 530, device=triton_device, block=block)
    x = normal(3, 530, device=triton_device, dtype=half)
    assert_near(quantized_linear(x, weight), x.double() @ exact.T)


@pytest.mark.parametrize(
    ("formats", "sizes"),
    [(("Q4_K", "Q6_K"), (256, 256, 1)), (("Q8_0", "FP8"), (32, 24, 3)), (("NVFP4", "NVFP4"), (64, 32, 2))],
)
def test_experts_of_mixed_formats(any_device, formats, sizes):
    check_experts(*experts_case(formats, 7, *sizes, 1, any_device, torch.float16))


@pytest.mark.parametrize("sizes", [(13, 72, 40, 12, 7), (40, 33, 17, 1, 1), (2, 40, 160, 1, 1)])
def test_experts_of_odd_sizes_whose_gate_and_up_have_their_own_scales(any_device, sizes):
    case, exact = experts_case(("FP8", "FP8"), *sizes, any_device, torch.float16)
    for arguments in (case, exact):  # the first of two ranks
        arguments["ids"] = arguments["ids"].where(arguments["ids"] < 6, -1)
    check_experts(case, exact)


@pytest.mark.parametrize(
    ("activation", "limit"), [("silu", 1), ("gelu", None), ("gelu_tanh", None), ("gpt_oss", 1.5), ("relu2", None)]
)
def test_activations_and_biases(any_device, activation, limit):
    case = experts_case(("Q8_0", "Q8_0"), 6, 32, 32, 2, 2, any_device, torch.float16, activation != "relu2", bias=True)
    check_experts(*case, activation=activation, limit=limit)


def test_max_pairs_and_skipped_tokens(any_device):
    case, exact = experts_case(("FP8", "FP8"), 7, 33, 17, 2, 2, any_device, torch.float16)
    case["ids"][::2] = -1
    case["x"][::2] = torch.nan
    out = check_experts(case, exact)
    pairs = int(((case["ids"] >= 0) & (case["ids"] < 2)).sum())
    assert torch.equal(quantized_experts(**case, max_pairs=pairs), out)
    if any_device.type == "cpu":
        with pytest.raises(ValueError, match="max_pairs"):
            quantized_experts(**case, max_pairs=pairs - 1)
    case["ids"][:] = -1
    assert not quantized_experts(**case, max_pairs=0).any()
    assert quantized_experts(**case | {name: case[name][:0] for name in ("x", "ids", "weights")}).shape == (0, 33)


def _modules(device):
    case, exact = experts_case(("Q8_0", "FP8"), 5, 32, 24, 4, 2, device, bias=True)
    routed = [case.pop(name) for name in ("x", "ids", "weights")]
    weight, values = random_weight("FP8", 9, 32, device=device)
    bias = normal(9, device=device)
    return [
        (QuantizedExperts(**case), routed, experts_loop(**exact)),
        (QuantizedLinear(weight, bias), routed[:1], exact["x"] @ values.T + bias),
    ]


def test_modules_survive_casts_and_state_dicts(device):
    for module, (x, *routing), expected in _modules(device):
        assert_near(module(x, *routing), expected)
        with torch.autocast(device.type, torch.bfloat16):
            assert module(x, *routing).dtype == torch.bfloat16
        cast = copy.deepcopy(module).to(torch.bfloat16)
        assert all(map(torch.equal, cast.buffers(), module.buffers()))
        assert_near(cast(x.bfloat16(), *routing), expected)
        empty = copy.deepcopy(module).to("meta").to_empty(device=device)
        empty.load_state_dict(module.state_dict())
        assert torch.equal(empty(x, *routing), module(x, *routing))


def test_modules_compile_into_one_graph(device):
    torch.compiler.reset()
    for module, inputs, _ in _modules(device):
        assert torch.equal(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), module(*inputs))


def test_bad_input_is_named():
    (experts, (x, ids, weights), _), (linear, _, _) = _modules("cpu")
    gate_up, down = experts.gate_up_proj, experts.down_proj
    split = QuantizedExperts(gate_up, down, dispatcher=Dispatcher(8))
    for call, message in [
        (lambda: linear(x[:, :31]), r"x has shape \[5, 31\], expected \[..., 32\]"),
        (lambda: linear(x.long()), "x has dtype"),
        (lambda: linear(x.to("meta")), "x has device meta"),
        (lambda: quantized_linear(x, x), "weight is a Tensor, expected a QuantizedWeight"),
        (lambda: QuantizedLinear(down), r"weight has shape \[4, 32, 24\], expected \[out, in\]"),
        (lambda: QuantizedLinear(linear.weight, x[0]), r"bias has shape \[32\], expected \[9\]"),
        (lambda: QuantizedExperts(gate_up, down, activation="relu2"), r"gate_up_proj .* expected \[4, 24, 32\]"),
        (lambda: QuantizedExperts(gate_up, down, down_bias=x), "down_bias has shape"),
        (lambda: experts(x[:, :31], ids, weights), r"x has shape \[5, 31\]"),
        (lambda: experts(x, ids[:4], weights), "ids has shape"),
        (lambda: quantized_experts(x, gate_up, down, ids, weights, max_pairs=-1), "max_pairs is -1"),
        (lambda: quantized_linear(x, linear.weight, fp8_activations="off"), "fp8_activations is 'off'"),
        (lambda: quantized_experts(x, gate_up, down, ids, weights, fp8_activations="off"), "fp8_activations is 'off'"),
        (lambda: QuantizedExperts(gate_up, down, fp8_activations="off"), "fp8_activations is 'off'"),
        (lambda: split(x, ids, weights), "hold 4 experts, expected this rank's 8"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
