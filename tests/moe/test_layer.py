"""`MoE` on one rank, alone and under torch's transformations."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from ep_moe import Experts, MoE, Router
from tests.moe.layers import HIDDEN, expected_of, random_tokens, results_of, small_moe
from tests.oracles import assert_all_near, assert_near, experts_loop, in_fp64, with_gradients


@pytest.mark.parametrize("tokens", [0, 13])
@pytest.mark.parametrize("normalize", [True, False])
def test_output_and_gradients(any_device, poisoned, tokens, normalize):
    layer, x = small_moe(any_device, normalize=normalize), random_tokens(tokens, any_device)
    assert_all_near(results_of(layer, x), expected_of(layer, x), torch.float32)


def test_in_bf16(device):
    layer, x = small_moe(device, torch.bfloat16), random_tokens(300, device, torch.bfloat16)
    assert_all_near(results_of(layer, x), expected_of(layer, x), torch.bfloat16)


@pytest.mark.parametrize("options", [{"activation": "relu2"}, {"activation": "gpt_oss", "limit": 0.5}], ids=str)
def test_experts_pass_on_their_activation_and_biases(device, options):
    experts, x = Experts(HIDDEN, 16, 3, bias=True, device=device, **options), random_tokens(9, device)
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    ids, weights = torch.randint(3, (9, 2), device=device), torch.rand(9, 2, device=device)
    gate_up, down, *biases = in_fp64(experts.named_parameters()).values()
    assert_near(experts(x, ids, weights), experts_loop(x.double(), gate_up, down, ids, weights, *biases, **options))


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64, torch.float32])
def test_padding_changes_nothing_even_if_it_is_nan(device, mask_dtype):
    layer, x = small_moe(device), random_tokens(6, device)
    mask = torch.tensor([[1, 1, 0, 1, 0], [0, 1, 1, 1, 0]], device=device).bool()

    def padded(x):
        out = layer(x.new_full((2, 5, HIDDEN), torch.nan).index_put((mask,), x), mask.to(mask_dtype))
        assert not out[~mask].any()
        return out[mask]

    assert_all_near(results_of(layer, x, padded), expected_of(layer, x), torch.float32)


def test_autocast(device):
    layer, x = small_moe(device), random_tokens(50, device)
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x)
    actual = results_of(layer, x, lambda _: out)
    assert (actual["out"].dtype, actual["experts.down_proj"].dtype) == (torch.bfloat16, torch.float32)
    assert_all_near(actual, expected_of(layer, x), torch.bfloat16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    layer, x = small_moe(device), random_tokens(13, device)
    leaves = [x, *layer.parameters()]
    expected = torch.autograd.grad(layer(x).square().sum(), leaves)
    checkpoint(layer, x, use_reentrant=reentrant).square().sum().backward()
    for leaf, gradient in zip(leaves, expected, strict=True):
        assert_near(leaf.grad, gradient)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_compiles_into_one_graph_for_all_token_counts(device, dtype):
    torch.compiler.reset()
    layer = small_moe(device, dtype)
    # On the CPU, Inductor would need a C++ compiler.
    compiled = torch.compile(layer, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    for turn, tokens in enumerate([13, 40, 7, 300]):
        x = random_tokens(tokens, device, dtype)
        with torch.compiler.set_stance("default" if turn < 2 else "fail_on_recompile"):
            assert_all_near(results_of(layer, x, compiled), expected_of(layer, x), dtype)


def test_it_compiles_with_a_float_mask(device):
    torch.compiler.reset()
    layer, x, mask = small_moe(device), random_tokens(3, device), torch.tensor([1.0, 0, 1], device=device)
    out = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, mask)
    assert_near(out, expected_of(layer, x)["out"] * mask[:, None])


@pytest.mark.parametrize("transform", ["export", "vmap"])
def test_a_backward_that_forward_could_not_foresee(any_device, transform):
    layer, x = small_moe(any_device), random_tokens(6, any_device)
    expected = expected_of(layer, x)
    layer.requires_grad_(False)
    if transform == "export":
        out = torch.export.export(layer, (x.detach(),)).module()(x)
    else:
        out = torch.vmap(layer.experts)(*(part.unflatten(0, (2, 3)) for part in (x, *layer.router(x)[:2])))
        out = out.flatten(0, 1) + layer.shared(x)
    assert_all_near(with_gradients(out, {"x": x}), expected, torch.float32)


def test_forward_mode_is_refused():
    layer, x = small_moe("cpu"), torch.ones(3, HIDDEN)
    ids, weights, _ = layer.router(x)
    for call in (layer, layer.router, lambda x: layer.experts(x, ids, weights)):
        with pytest.raises(ValueError, match="reverse mode only"):
            torch.func.jvp(call, (x,), (x,))


def test_it_can_be_built_on_the_meta_device():
    with torch.device("meta"):
        layer = MoE(Router(8, 4, 2, selection_bias=True), Experts(8, 6, 4))
    layer.to_empty(device="cpu")
    layer.router.reset_parameters()
    layer.experts.reset_parameters()
    assert {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "router.weight": (4, 8),
        "router.bias": (4,),
        "experts.gate_up_proj": (4, 12, 8),
        "experts.down_proj": (4, 8, 6),
    }
    assert 0 < layer(torch.randn(3, 8)).abs().max() < 10


def test_bad_input_is_named():
    layer, x = small_moe("cpu"), torch.zeros(2, 3, HIDDEN)
    for arguments, message in [
        ((x[..., :16],), r"x has shape \[2, 3, 16\], expected \[..., 32\]"),
        ((x.long(),), "x has dtype torch.int64"),
        ((x.half(),), "gate_up_proj has dtype torch.float32, expected torch.float16"),
        ((x.to("meta"),), "x has device meta, expected cpu"),
        ((x, torch.ones(3, 2)), r"mask has shape \[3, 2\], expected \[2, 3\]"),
        ((x, torch.full((2, 3), -torch.inf)), "mask must be 1 for real tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(*arguments)
    with pytest.raises(ValueError, match="num_experts is 4 in router but 5 in experts"):
        MoE(Router(8, 4, 2), Experts(8, 6, 5))
