"""Gradients and LoRA on packed weights, against fp64 and against `fused_experts` on the widened copy."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ep_moe.kernels import fused_experts, quantized_experts, quantized_linear
from ep_moe.kernels.experts import fused
from ep_moe.kernels.gemm import mainloop
from ep_moe.kernels.quant.widen import widened
from tests.kernels.quant.cases import FORMATS, experts_case, normal, random_weight
from tests.oracles import assert_all_near, assert_near, experts_loop, in_fp64, with_gradients

pytestmark = pytest.mark.usefixtures("poisoned", "many_tokens")
FACTORS = "gate_up_a", "gate_up_b", "down_a", "down_b"
MATRICES = "gate_up_proj", "down_proj"
GPT_OSS = {"activation": "gpt_oss", "limit": 7.0, "interleaved": True}


def training_case(format, sizes, device, dtype=torch.float32, gated=True, rank=3):
    """The tensors that train, with the ids; the packed matrices; and those in fp64."""
    case, exact = experts_case((format, format), *sizes, device, dtype, gated, bias=True)
    packed, wide = ({name: source.pop(name) for name in MATRICES} for source in (case, exact))
    shapes = [shape for e, n, k in (w.shape for w in packed.values()) for shape in ((e, rank, k), (e, n, rank))]
    for seed, (name, shape) in enumerate(zip(FACTORS, shapes, strict=True)):
        case[name] = normal(*shape, device=device, seed=10 + seed) * shape[2] ** -0.5
    return {name: tensor.requires_grad_(name != "ids") for name, tensor in case.items()}, packed, wide


def adapted(operator, case, matrices, **options):
    others = {name: tensor for name, tensor in case.items() if name not in FACTORS}
    return operator(**others, **matrices, lora=tuple(case[name] for name in FACTORS), lora_scale=0.6, **options)


def check_against_fp64(case, packed, wide, expected_pairs=None, **activation):
    exact = in_fp64(case)
    merged = {f"{n}_proj": wide[f"{n}_proj"] + 0.6 * exact[f"{n}_b"] @ exact[f"{n}_a"] for n in ("gate_up", "down")}
    others = {name: tensor for name, tensor in exact.items() if name not in FACTORS}
    expected = with_gradients(experts_loop(**others, **merged, **activation), exact)
    out = adapted(quantized_experts, case, packed, expected_pairs=expected_pairs, **activation)
    assert_all_near(with_gradients(out, case), expected, case["x"].dtype)


@pytest.mark.parametrize("format", FORMATS)
def test_the_widening_kernel_equals_dequantize(triton_device, half, format):
    for depth in (512,) if format.endswith("_K") else (384, 320) if format == "NF4" else (384, 320, 96):
        weight, _ = random_weight(format, 37, depth, device=triton_device)
        assert torch.equal(widened(weight, half), weight.dequantize(half))


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_equal_those_on_the_widened_copy(device, format):
    case, packed, _ = training_case(format, (200, 256, 256, 3, 2), device, torch.bfloat16)
    copies = {name: weight.dequantize(torch.bfloat16) for name, weight in packed.items()}
    actual = with_gradients(adapted(quantized_experts, case, packed, **GPT_OSS), case)
    expected = with_gradients(adapted(fused_experts, case, copies, **GPT_OSS), case)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    with torch.no_grad():
        assert torch.equal(adapted(quantized_experts, case, packed, **GPT_OSS), expected["out"])


def test_experts_that_are_widened_in_batches_with_rows_that_were_not_saved(any_device, monkeypatch):
    monkeypatch.setattr(mainloop, "_SCRATCH_BYTES", 2 * 32 * 32 * 4)
    case, packed, wide = training_case("MXFP4", (9, 32, 32, 3, 2), any_device)
    case["ids"][case["ids"] == 1] = -1  # an expert that is never widened
    check_against_fp64(case, packed, wide, expected_pairs=4, **GPT_OSS)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu2"])
def test_every_activation(device, activation):
    check_against_fp64(
        *training_case("NF4", (9, 64, 128, 3, 2), device, gated=activation != "relu2"), activation=activation
    )


def test_gradients_without_lora_and_of_no_tokens(device):
    case, packed, wide = training_case("INT4", (9, 64, 32, 3, 2), device)
    case = {name: tensor for name, tensor in case.items() if name not in FACTORS}
    exact = in_fp64(case)
    expected = with_gradients(experts_loop(**exact, **wide), exact)
    assert_all_near(with_gradients(quantized_experts(**case, **packed), case), expected, torch.float32)
    out = quantized_experts(**case | {name: case[name][:0] for name in ("x", "ids", "weights")}, **packed)
    assert not torch.autograd.grad(out.sum(), case["down_bias"])[0].any()


def test_no_widened_weight_is_saved_and_recomputation_skips_the_second_gemm(device, monkeypatch):
    case, packed, _ = training_case("NF4", (9, 128, 128, 3, 2), device)
    saved, inputs = [], [*case.values(), *(part for w in packed.values() for part in (w.values, w.scales))]
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        adapted(quantized_experts, case, packed)
    pre_activations = 9 * 2 * 256 * 4
    assert sum(t.nbytes for t in saved if all(t is not known for known in inputs)) < 1.1 * pre_activations

    expected = with_gradients(-adapted(quantized_experts, case, packed), case)
    monkeypatch.setattr(fused, "linear", second := Mock(wraps=fused.linear))
    out = checkpoint(lambda: -adapted(quantized_experts, case, packed), use_reentrant=False)
    torch.testing.assert_close(with_gradients(out, case), expected, rtol=0, atol=0)
    assert second.call_count == 1


def test_training_compiles_into_one_graph(device):
    torch.compiler.reset()
    case, packed, _ = training_case("MXFP4", (9, 64, 32, 3, 2), device)
    weight, _ = random_weight("NF4", 5, 64, device=device)

    def layer():
        return quantized_linear(adapted(quantized_experts, case, packed, **GPT_OSS), weight, case["down_bias"][0, :5])

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled(), case), with_gradients(layer(), case), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["FP8", "INT4"])
def test_linear(any_device, format):
    weight, values = random_weight(format, 21, 96, device=any_device)
    case = {"x": normal(2, 3, 96, device=any_device), "bias": normal(21, device=any_device)}
    exact = in_fp64({name: tensor.requires_grad_() for name, tensor in case.items()})
    expected = with_gradients(exact["x"] @ values.T + exact["bias"], exact)
    assert_all_near(with_gradients(quantized_linear(weight=weight, **case), case), expected, torch.float32)


def test_interleaved_gates_without_gradients(any_device):
    case, exact = experts_case(("MXFP4", "MXFP4"), 6, 32, 96, 2, 2, any_device, torch.float16, bias=True)
    assert_near(quantized_experts(**case, **GPT_OSS), experts_loop(**exact, **GPT_OSS))


def test_a_factor_of_the_wrong_shape_is_named():
    case, packed, _ = training_case("INT4", (9, 64, 32, 3, 2), "cpu")
    with pytest.raises(ValueError, match=r"lora's a of down_proj has shape \[3, 3, 16\], expected \[3, rank, 32\]"):
        adapted(quantized_experts, case | {"down_a": case["down_a"][..., :16]}, packed)
