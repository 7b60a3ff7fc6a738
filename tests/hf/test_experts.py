"""Single experts modules from transformers, against their own eager code."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from ep_moe.hf.experts import experts_forward, is_experts, per_expert_tensors
from tests.hf.experts_classes import (
    CLASSES,
    EXPERTS,
    HIDDEN,
    assert_matches_eager,
    assert_same,
    build,
    on_our_kernels,
    output_and_gradients,
    routed_tokens,
)

# One class for each weight layout. The last two apply a norm to each expert's output, and are new in transformers.
LAYOUTS = ["MixtralExperts", "GptOssExperts", "NemotronHExperts"]
LAYOUTS += [name for name in ("MuseSparkExperts", "ErgoExperts") if name in CLASSES]


def test_the_sweep_finds_the_families():
    assert len(CLASSES) >= 54


@pytest.mark.parametrize("name", CLASSES)
def test_output_and_gradients_match_eager(name, device):
    assert_matches_eager(build(name), device)


@pytest.mark.parametrize("name", CLASSES)
def test_slices_of_the_per_expert_tensors_add_up_to_the_whole(name, device):
    whole = build(name).to(device)
    assert is_experts(whole)
    hidden, ids, weights = routed_tokens(19, device)
    total = 0
    for start, stop in ((0, 2), (2, EXPERTS)):
        part = build(name).to(device)
        for tensor in map(part.get_parameter, per_expert_tensors(part)):
            tensor.data = tensor.data[start:stop]
        total = total + experts_forward(part, hidden, ids - start, weights)
    assert_same({"out": total}, {"out": whole(hidden, ids, weights)})


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("absent", [-1, EXPERTS])
def test_absent_experts_add_nothing_and_get_no_gradient(name, absent, device):
    module = build(name).to(device)
    hidden, ids, weights = routed_tokens(19, device)
    gone = ids == 1
    gone[0] = True
    actual = output_and_gradients(on_our_kernels(module), hidden, ids.masked_fill(gone, absent), weights)
    expected = output_and_gradients(module, hidden, ids, weights, lambda x, i, w: module(x, i, w * ~gone))
    assert_same(actual, expected)


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_tokens_give_zero_gradients(name, device):
    module = on_our_kernels(build(name)).to(device)
    results = output_and_gradients(module, *routed_tokens(0, device))
    assert results["out"].shape == (0, HIDDEN)
    assert not any(tensor.any() for tensor in results.values())


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("hidden_dtype", "weight_dtype", "autocast"),
    [
        (torch.bfloat16, torch.bfloat16, False),
        (torch.float32, torch.bfloat16, False),
        (torch.bfloat16, torch.float32, False),
        (torch.float32, torch.float32, True),
    ],
)
def test_mixed_precision_returns_the_dtype_of_the_hidden_states(name, hidden_dtype, weight_dtype, autocast, device):
    module = build(name).bfloat16().float().to(device)
    hidden, ids, weights = routed_tokens(19, device)
    hidden = hidden.bfloat16().float()
    expected = module(hidden, ids, weights)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        out = on_our_kernels(module).to(weight_dtype)(hidden.to(hidden_dtype), ids, weights)
    assert out.dtype == hidden_dtype
    assert_same({"out": out.float()}, {"out": expected}, tolerance=2e-2)


def test_other_modules_are_not_experts():
    assert not is_experts(nn.Linear(2, 2))


def test_quantised_experts_are_refused():
    module = build("MixtralExperts")
    module.gate_up_proj = nn.Parameter(module.gate_up_proj.to(torch.float8_e4m3fn), requires_grad=False)
    with pytest.raises(ValueError, match=r"gate_up_proj has dtype torch\.float8_e4m3fn"):
        per_expert_tensors(module)
    with pytest.raises(ValueError, match="quantised"):
        experts_forward(module, *routed_tokens(2, "cpu"))


def test_unknown_state_for_each_expert_is_refused():
    module = build("MixtralExperts")
    module.register_buffer("scales", torch.ones(EXPERTS))
    with pytest.raises(ValueError, match=r"MixtralExperts\.scales has shape"):
        per_expert_tensors(module)


def test_importing_the_package_does_not_import_transformers():
    code = "import sys, ep_moe, ep_moe.hf.experts; print('transformers' in sys.modules)"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).strip() == "False"
