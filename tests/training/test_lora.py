"""Adapters against experts whose matrices have the update added, in one process."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ep_moe import add_lora, load_adapters, save_adapters
from tests.integrations.experts_classes import assert_same, build, routed_tokens
from tests.moe.layers import random_tokens, results_of, small_moe
from tests.oracles import assert_all_near, in_fp64, moe_loop, skip_interpreted_bf16, with_gradients
from tests.training.models import FIXTURES, assert_equal, fill_adapters, fixture_layer, weights_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_output_and_gradients(any_device, dtype, poisoned, request):
    skip_interpreted_bf16(any_device, dtype, request)
    moe = fill_adapters(add_lora(small_moe(any_device, dtype, experts=3), 4, alpha=6))
    x = random_tokens(11, any_device, dtype)
    exact = in_fp64({"x": x, **dict(moe.named_parameters())})
    merged = {
        f"experts.{name}_proj": exact[f"experts.{name}_proj"]
        + 1.5 * exact[f"experts.lora.{name}_b"] @ exact[f"experts.lora.{name}_a"]
        for name in ("gate_up", "down")
    }
    actual = results_of(moe, x)
    assert set(actual) == {"out", "x", *(f"experts.lora.{name}" for name, _ in moe.experts.lora.named_parameters())}
    assert_all_near(actual, with_gradients(moe_loop(exact["x"], exact | merged, 2), exact), dtype)


@pytest.mark.parametrize("name", ["GptOssExperts", "NemotronHExperts", "Qwen3MoeExperts"])
def test_transposed_biased_and_ungated_experts(device, name):
    inputs, stock = routed_tokens(9, device), build(name).to(device)
    adapted = add_lora(build(name).to(device), 3)
    assert_same({"out": adapted(*inputs)}, {"out": stock(*inputs)})
    lora = fill_adapters(adapted).lora
    first = stock.gate_up_proj if stock.has_gate else stock.up_proj
    for matrix, update in ((first, lora.gate_up_b @ lora.gate_up_a), (stock.down_proj, lora.down_b @ lora.down_a)):
        matrix.data += update.mT if stock.is_transposed else update
    assert_same({"out": adapted(*inputs)}, {"out": stock(*inputs)})


def test_frozen_weights_get_no_gradient_gemm(device):
    shapes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            out = operator(*args, **kwargs or {})
            if "weight_grad" in str(operator):
                shapes.append(out.shape)
            assert "fused_experts" not in str(operator)
            return out

    moe = add_lora(small_moe(device), 4)
    with Watch():
        moe(random_tokens(5, device)).sum().backward()
    assert sorted(shapes) == sorted(parameter.shape for parameter in moe.experts.lora.parameters())


def test_adapters_save_on_their_own(tmp_path):
    moe, file = fill_adapters(add_lora(small_moe("cpu"), 2, alpha=8)), tmp_path / "adapters"
    save_adapters(file, moe)
    assert file.stat().st_size < 1000 + sum(parameter.nbytes for parameter in moe.experts.lora.parameters())
    loaded, x = load_adapters(file, small_moe("cpu")), random_tokens(5, "cpu")
    assert_equal(weights_of(loaded), weights_of(moe))
    assert torch.equal(loaded(x), moe(x))
    for model, message in [(add_lora(small_moe("cpu"), 2), "alpha 8.0"), (small_moe("cpu", experts=4), "has shape")]:
        with pytest.raises(ValueError, match=message):
            load_adapters(file, model)


def test_version_1_opens():
    lora = load_adapters(FIXTURES / "adapters-v1.safetensors", fixture_layer()).experts.lora
    assert (lora.rank, lora.alpha, lora.down_b.flatten().tolist()) == (1, 2.0, [0, 1, 2, 3, 4, 5, 6, 7])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda moe: add_lora(moe, 0), "rank is 0"),
        (lambda moe: add_lora(moe, 2, alpha=-1), "alpha is -1"),
        (lambda moe: add_lora(add_lora(moe, 2), 2), "already has adapters"),
        (lambda moe: save_adapters("unused", moe), "has no adapters"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(small_moe("cpu"))
