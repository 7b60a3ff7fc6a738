"""`fused_experts` with LoRA, against the loop over experts whose matrices have the updates added."""

from unittest.mock import Mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ep_moe.kernels import fused_experts
from ep_moe.kernels.experts import fused
from tests.kernels.cases import experts_case
from tests.marks import slow_on_cpu
from tests.oracles import assert_all_near, experts_loop, in_fp64, with_gradients

NAMES = "gate_up_a", "gate_up_b", "down_a", "down_b"


def with_adapters(case, rank, trains_base=False):
    generator, factors = torch.Generator().manual_seed(1), []
    for matrix in (case["gate_up_proj"], case["down_proj"]):
        experts, outputs, inputs = matrix.requires_grad_(trains_base).shape
        for shape in ((experts, rank, inputs), (experts, outputs, rank)):
            factors.append((torch.randn(shape, generator=generator) * shape[2] ** -0.5).to(matrix.device))
    return case | {name: factor.requires_grad_() for name, factor in zip(NAMES, factors, strict=True)}


def check(case, expected_pairs=None, **activation):
    def ours(**case):
        lora = tuple(case.pop(name) for name in NAMES)
        return fused_experts(**case, lora=lora, lora_scale=0.6, expected_pairs=expected_pairs, **activation)

    def oracle(**case):
        for name in ("gate_up", "down"):
            case[f"{name}_proj"] = case[f"{name}_proj"] + 0.6 * case.pop(f"{name}_b") @ case.pop(f"{name}_a")
        return experts_loop(**case, **activation)

    exact = in_fp64(case)
    actual, expected = with_gradients(ours(**case), case), with_gradients(oracle(**exact), exact)
    assert_all_near(actual, expected, case["x"].dtype)
    with torch.no_grad():
        assert_all_near({"out": ours(**case)}, expected, case["x"].dtype)


@pytest.mark.parametrize("rank", [3, slow_on_cpu(16), slow_on_cpu(80)])
def test_output_and_gradients(any_device, dtype, poisoned, rank):
    case = with_adapters(experts_case(9, 40, 24, 3, 2, any_device, dtype), rank)
    case["ids"][0] = -1
    check(case)


def test_trained_weights_and_rows_that_were_not_saved(any_device, poisoned):
    check(with_adapters(experts_case(9, 40, 24, 2, 2, any_device, bias=True), 20, trains_base=True), expected_pairs=5)


@pytest.mark.parametrize(("after", "gemms"), [(torch.neg, 1), (torch.sin, 2)])
def test_recomputation_runs_the_second_gemm_only_if_its_result_is_saved(
    any_device, poisoned, monkeypatch, after, gemms
):
    case = with_adapters(experts_case(9, 40, 24, 3, 2, any_device), 3)
    operands = {name: tensor for name, tensor in case.items() if name not in NAMES}

    def layer():
        return after(fused_experts(**operands, lora=tuple(case[name] for name in NAMES)))

    expected = with_gradients(layer(), case)
    monkeypatch.setattr(fused, "linear", second := Mock(wraps=fused.linear))
    torch.testing.assert_close(with_gradients(checkpoint(layer, use_reentrant=False), case), expected, rtol=0, atol=0)
    assert second.call_count == gemms


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["plain", "wide-rank", "ungated", "gpt-oss"])
def test_every_kind_of_tile(gpu_path, poisoned, form):
    case = experts_case(700, 264, 136, 4, 2, "cuda", torch.bfloat16, gated=form != "ungated", bias=form == "gpt-oss")
    case["ids"][case["ids"] == 1] = -1  # an expert without rows
    activation = {"activation": "relu2"} if form == "ungated" else {}
    if form == "gpt-oss":
        activation = {"activation": "gpt_oss", "interleaved": True}
        for name in ("gate_up_proj", "down_proj"):
            case[name] = case[name].detach().mT.contiguous().mT
    check(with_adapters(case, 80 if form == "wide-rank" else 16), **activation)


def test_little_more_than_the_pre_activations_is_saved(device):
    case = with_adapters(experts_case(64, 128, 96, 2, 2, device), 16)
    inputs, saved = {tensor.data_ptr() for tensor in case.values()}, []
    lora = tuple(case.pop(name) for name in NAMES)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        fused_experts(**case, lora=lora)
    pre_activations = 64 * 2 * 2 * 96 * 4
    assert pre_activations < sum(t.nbytes for t in saved if t.data_ptr() not in inputs) < 1.1 * pre_activations


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [("gate_up_a", (3, 4, 39), "a of gate_up_proj"), ("down_b", (3, 40, 5), "b of down_proj")],
)
def test_a_wrong_shape_is_named(name, shape, cause):
    case = with_adapters(experts_case(2, 40, 24, 3, 2, "cpu"), 4) | {name: torch.zeros(shape)}
    lora = tuple(case.pop(name) for name in NAMES)
    with pytest.raises(ValueError, match=f"lora's {cause} has shape"):
        fused_experts(**case, lora=lora)
