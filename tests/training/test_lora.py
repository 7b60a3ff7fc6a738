"""Adapters against experts whose matrices have the update added, in one process."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from ep_moe import RoutingRecord, add_lora, load_adapters, save_adapters, update_balance
from tests.faults import contents, flip
from tests.hf.experts_classes import assert_same, build, routed_tokens
from tests.moe.layers import random_tokens, results_of, small_moe
from tests.oracles import assert_all_near, in_fp64, moe_loop, skip_interpreted_bf16, with_gradients
from tests.tiny_models import tiny_model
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


def test_adapters_compile_into_one_graph(device):
    moe, x = fill_adapters(add_lora(small_moe(device), 4)), random_tokens(5, device)
    compiled = torch.compile(moe, fullgraph=True, backend="aot_eager")
    assert_same({"out": compiled(x)}, {"out": moe(x)})


def test_frozen_weights_get_no_gradient_gemm(device):
    shapes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            out = operator(*args, **kwargs or {})
            if "fused_experts_backward" in str(operator):
                shapes.extend(gradient.shape for gradient in out if gradient.ndim == 3)
            assert "grouped" not in str(operator)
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


def test_other_trained_weights_are_saved_too(tmp_path):
    moe = add_lora(small_moe("cpu", selection_bias=True), 2).train()
    moe.shared.requires_grad_()
    moe(random_tokens(5, "cpu")).sum().backward()
    torch.optim.SGD(moe.parameters(), lr=1).step()
    update_balance(moe)
    moe.zero_grad()
    save_adapters(tmp_path / "first", moe.requires_grad_(False))
    save_adapters(tmp_path / "again", load_adapters(tmp_path / "first", small_moe("cpu", selection_bias=True)))
    assert moe.router.bias.any()
    assert_equal(
        load_adapters(tmp_path / "again", small_moe("cpu", selection_bias=True)).state_dict(), moe.state_dict()
    )
    assert {name for name in load_file(tmp_path / "again") if "lora" not in name} == {"shared.weight", "router.bias"}
    with pytest.raises(ValueError, match=r"holds router\.bias, which the model does not have"):
        load_adapters(tmp_path / "first", small_moe("cpu"))


def test_version_2_opens():
    moe = load_adapters(FIXTURES / "adapters-v2.safetensors", fixture_layer())
    assert (moe.experts.lora.down_b.flatten().tolist(), moe.router.bias.tolist()) == ([*range(8)], [4, 3, 2, 1])


def test_a_file_that_was_saved_through_a_wrapper_opens(tmp_path):
    tensors = {f"module.{name}": tensor for name, tensor in load_file(FIXTURES / "adapters-v1.safetensors").items()}
    save_file(tensors, tmp_path / "file", {"format": "ep_moe adapter file", "version": "1", "rank": "1", "alpha": "2"})
    assert load_adapters(tmp_path / "file", fixture_layer()).experts.lora.down_b.flatten().tolist() == [*range(8)]


def test_a_file_replaces_only_one_of_its_own_format(tmp_path):
    moe, record = add_lora(small_moe("cpu"), 2), RoutingRecord.load(FIXTURES / "routing-v1.safetensors")
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    (tmp_path / "adapters").touch()
    for _ in range(2):
        save_adapters(tmp_path / "adapters", moe)
        record.save(tmp_path / "routing")
    before = contents(tmp_path)
    for name in ("model.safetensors", "config.json", "routing", "."):
        with pytest.raises(FileExistsError, match="is not an ep_moe adapter file"):
            save_adapters(tmp_path / name, moe)
    with pytest.raises(FileExistsError, match="adapters' exists"):
        record.save(tmp_path / "adapters")
    assert contents(tmp_path) == before
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="for the model in that folder"):
        save_adapters(tmp_path / "model.safetensors", moe)


def test_a_damaged_file_is_refused(tmp_path):
    save_adapters(file := tmp_path / "adapters", add_lora(small_moe("cpu"), 2, alpha=4))
    good = file.read_bytes()
    for byte in (len(good) - 1, good.index(b'"4.0"') + 1):
        file.write_bytes(good)
        flip(file, 8 * byte)
        with pytest.raises(ValueError, match="is damaged"):
            load_adapters(file, small_moe("cpu"))
