"""`fused_experts` and `unfused_experts` against the per-expert loop."""

import functools
from unittest import mock

import pytest
import torch

from ep_moe.kernels import fused_experts, unfused_experts
from ep_moe.kernels.gemm import mainloop, tiles, weight_grad
from tests.kernels.cases import check_experts, experts_case
from tests.marks import slow_on_cpu
from tests.oracles import activate, assert_all_near, assert_near, experts_loop, in_fp64, with_gradients

pytestmark = pytest.mark.usefixtures("poisoned")

ACTIVATIONS = {
    "swiglu": {},
    "clamped": {"limit": 1.25},
    "geglu": {"activation": "gelu"},
    "geglu_tanh": {"activation": "gelu_tanh"},
    "gpt_oss": {"activation": "gpt_oss", "limit": 1.25, "interleaved": True},
    "relu2": {"activation": "relu2"},
}


def activation_case(name, *shape):
    case = experts_case(*shape, gated=name != "relu2", bias=name in ("gpt_oss", "geglu"))
    if name == "gpt_oss":  # stored [E, in, out], as that family does
        for matrix in ("gate_up_proj", "down_proj"):
            case[matrix] = case[matrix].detach().mT.contiguous().mT.requires_grad_()
    return case


@pytest.mark.parametrize("shape", [(13, 72, 40, 12, 7), (13, 33, 17, 6, 2), (5, 1, 1, 1, 1)], ids=str)
def test_any_sizes(any_device, dtype, shape):
    check_experts(experts_case(*shape, any_device, dtype))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(any_device, name):
    check_experts(activation_case(name, 19, 40, 24, 3, 2, any_device), **ACTIVATIONS[name])


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.slow_on_cpu
def test_activations_on_large_tiles(triton_device, gpu_path, half, name):
    # Expert 1 is empty, expert 2 has several tiles of rows, and every size ends inside a tile.
    tokens = 330 if triton_device.type == "cuda" or name == "swiglu" else 110
    case = activation_case(name, tokens, 264, 136, 3, 2, triton_device, half)
    case["ids"] = case["ids"].where(case["ids"] != 1, 2)
    check_experts(case, **ACTIVATIONS[name])


@pytest.mark.parametrize("rows_per_expert", [slow_on_cpu(1), 6, slow_on_cpu(16), 36])
def test_each_decode_tile(triton_device, many_tokens, half, rows_per_expert):
    check_experts(experts_case(2 * rows_per_expert, 264, 136, 4, 2, triton_device, half))


@pytest.mark.slow_on_cpu
def test_wide_experts_on_narrow_tokens(triton_device, gpu_path, half):
    case = experts_case(270, 24, 2048, 2, 2, triton_device, half)
    case["ids"][::7, 0] = -1
    check_experts(case)


@pytest.mark.parametrize("interleaved", [False, slow_on_cpu(True)])
@pytest.mark.parametrize("hidden", [264, 260])
def test_tokens_are_gathered_without_the_padding_of_their_rows(triton_device, gpu_path, half, hidden, interleaved):
    case = experts_case(90, hidden, 72, 3, 2, triton_device, half)
    for name in ("x", "gate_up_proj"):
        padded = torch.nn.functional.pad(case[name].detach(), (0, 272 - hidden), value=torch.nan)
        case[name] = padded[..., :hidden].requires_grad_()
    case["ids"][::7, 0] = -1
    check_experts(case, interleaved=interleaved)


@pytest.mark.gpu
def test_tokens_as_wide_as_deepseeks():
    check_experts(experts_case(2500, 7168, 256, 3, 2, "cuda", torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize("interleaved", [False, True])
def test_thousands_of_rows_that_end_in_half_a_tile(interleaved):
    case = experts_case(4160, 136, 72, 4, 2, "cuda", torch.bfloat16, bias=True)
    case["ids"] = torch.tensor([[0, 3]] * 4159 + [[1, 3]], device="cuda")  # 4159, 1, 0 and 4160 rows
    check_experts(case, interleaved=interleaved)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["swiglu", "geglu", "gpt_oss"])
def test_experts_that_end_at_each_warpgroups_first_and_last_row(gpu_path, name):
    rows = torch.tensor([1, 64, 65, 0, 128, 129, 192, 193, 384, 385])
    case = activation_case(name, rows.sum().item(), 392, 200, len(rows), 1, "cuda", torch.bfloat16)
    case["ids"] = torch.repeat_interleave(rows)[torch.randperm(rows.sum(), generator=torch.manual_seed(0)), None].cuda()
    check_experts(case, **ACTIVATIONS[name])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 32, 256, 3001])
@pytest.mark.parametrize("shape", [(2048, 768, 128, 8), (1024, 512, 32, 8), (2048, 3584, 8, 2)], ids=str)
def test_model_shapes_with_skewed_routing(shape, tokens):
    case = experts_case(tokens, *shape, "cuda", torch.bfloat16)
    popularity = torch.arange(1, shape[2] + 1.0) ** -1.5
    case["ids"] = popularity.expand(tokens, -1).multinomial(shape[3], generator=torch.Generator().manual_seed(0)).cuda()
    check_experts(case)


@pytest.mark.gpu
def test_fp16_on_large_tiles():
    check_experts(experts_case(700, 264, 136, 3, 2, "cuda", torch.float16))


def test_ids_out_of_range_do_nothing(any_device):
    case = experts_case(19, 40, 24, 3, 2, any_device, bias=True)
    case["ids"][::2, 0], case["ids"][::3, 1], case["ids"][1, 0] = -1, 3, 2**32
    with torch.no_grad():
        case["weights"][0] = case["x"][0] = torch.nan  # token 0 has no expert here
    result = check_experts(case)
    assert not result["out"][0].any()
    assert not result["x"][0].any()
    assert not result["weights"][::2, 0].any()


@pytest.mark.parametrize("ids", [[[4, -1, 2]], [[2**32, 5, 24]], [[-1, 24, -7]], [[3, 3, 0], [-1, 3, 23]]], ids=str)
@pytest.mark.parametrize("name", ["swiglu", "clamped", "geglu_tanh"])
@torch.no_grad()
def test_inference_on_a_token_or_two(any_device, name, ids):
    case = activation_case(name, len(ids), 40, 24, 24, 3, any_device) | {"ids": torch.tensor(ids, device=any_device)}
    case["weights"][(case["ids"] < 0) | (case["ids"] >= 24)] = torch.nan
    assert_near(fused_experts(**case, **ACTIVATIONS[name]), experts_loop(**in_fp64(case), **ACTIVATIONS[name]))


@pytest.mark.parametrize("tokens", [0, 4])
def test_no_work_gives_zeros_and_zero_gradients(any_device, dtype, tokens):
    case = experts_case(tokens, 40, 24, 3, 2, any_device, dtype, bias=True)
    case["ids"].fill_(-1)
    for max_pairs in (None, 0):
        for name, result in with_gradients(fused_experts(**case, max_pairs=max_pairs), case).items():
            assert torch.equal(result, torch.zeros_like(case.get(name, case["x"]))), name


def test_an_expert_named_twice_counts_twice(any_device):
    case = experts_case(19, 40, 24, 3, 2, any_device)
    case["ids"] = case["ids"][:, :1].expand(-1, 2).int()
    check_experts(case)


@pytest.mark.parametrize("tokens", [9, 300])
def test_any_strides(triton_device, many_tokens, half, tokens):
    case = experts_case(tokens, 40, 24, 3, 2, triton_device, half)
    for name, tensor in case.items():
        spaced = torch.stack([torch.zeros_like(tensor), tensor.detach()], -1)
        case[name] = spaced[..., 1].requires_grad_(tensor.requires_grad)
    check_experts(case)


def test_the_broadcast_gradient_of_a_sum(any_device):
    case = experts_case(19, 40, 24, 3, 2, any_device)
    exact = in_fp64(case)
    fused_experts(**case).sum().backward()
    experts_loop(**exact).sum().backward()
    names = ("x", "gate_up_proj", "down_proj", "weights")
    assert_all_near({n: case[n].grad for n in names}, {n: exact[n].grad for n in names}, torch.float32)


@pytest.mark.parametrize("name", ["x", "gate_up_proj", "down_proj", "weights", "gate_up_bias", "down_bias"])
def test_one_gradient_alone(device, name):
    case = experts_case(19, 40, 24, 3, 2, device, bias=True)
    case = {key: tensor.detach().requires_grad_(key == name) for key, tensor in case.items()}
    assert set(check_experts(case)) == {"out", name}


def test_max_pairs_shrinks_the_buffers(any_device):
    case = experts_case(19, 40, 24, 3, 2, any_device, bias=True)
    case["ids"][5:] = -1
    check_experts(case, functools.partial(fused_experts, max_pairs=10))


@pytest.mark.parametrize(("name", "expected"), [("swiglu", 10), ("gpt_oss", 1), slow_on_cpu("relu2", 0)])
def test_rows_past_the_expected_ones_are_computed_again(any_device, name, expected):
    case = activation_case(name, 19, 40, 24, 3, 2, any_device)
    case["ids"][::4, 0] = -1
    experts = functools.partial(fused_experts, expected_pairs=expected)
    check_experts(case, experts, **ACTIVATIONS[name])
    out = experts(**case, **ACTIVATIONS[name])  # torch 2.11 frees what was saved along with the output
    assert len(out.grad_fn.saved_tensors[11]) == expected * 3 // 2


@pytest.mark.gpu
@pytest.mark.parametrize("expected", [1001, 3000])
def test_large_tiles_with_rows_past_the_expected_ones(expected):
    case = experts_case(2000, 512, 256, 3, 2, "cuda", torch.bfloat16)
    case["ids"][::4] = -1
    check_experts(case, functools.partial(fused_experts, expected_pairs=expected))


def test_every_gemm_has_tiles_for_the_expected_rows_and_not_for_the_room(triton_device, many_tokens, monkeypatch):
    choose = mock.Mock(wraps=tiles.choose_tiles)
    for module in (mainloop, weight_grad):
        monkeypatch.setattr(module, "choose_tiles", choose)
    case = experts_case(19, 40, 24, 3, 2, triton_device)
    case["ids"][6:] = -1
    check_experts(case, functools.partial(fused_experts, expected_pairs=12))
    assert {call.args[0] for call in choose.call_args_list} == {12 / 3}


def test_too_small_a_max_pairs_is_refused():
    with pytest.raises(ValueError, match="max_pairs"):
        fused_experts(**experts_case(19, 40, 24, 3, 2, "cpu"), max_pairs=37)


def test_nan_in_one_token_stays_in_that_token(triton_device, gpu_path, half):
    # Either way, the rows and the summed axis end inside a tile that is not their first.
    sizes = (330, 264, 136) if triton_device.type == "cuda" else (140, 72, 72)
    case = experts_case(*sizes, 3, 2, triton_device, half)
    case["ids"][:, 0], case["ids"][:, 1], case["ids"][7] = 0, 2, 1
    clean = with_gradients(fused_experts(**case), case)
    with torch.no_grad():
        case["x"][7] = torch.nan
    for name, result in with_gradients(fused_experts(**case), case).items():
        hit = 1 if name.endswith("proj") else 7
        others = torch.arange(len(result)) != hit
        assert result[hit].isnan().all(), name
        assert torch.equal(result[others], clean[name][others]), name


def test_a_gate_that_is_not_fused(any_device):
    case = experts_case(19, 40, 24, 3, 2, any_device, bias=True)
    case["ids"][::2, 0] = -1
    check_experts(case, functools.partial(unfused_experts, gate=activate))


def test_backward_keeps_only_inputs_indices_and_pre_activations(device):
    case, saved = experts_case(19, 40, 24, 3, 2, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda t: t):
        fused_experts(**case)
    inputs = {tensor.data_ptr() for tensor in case.values()}
    assert [t.shape for t in saved if t.is_floating_point() and t.data_ptr() not in inputs] == [(19 * 2, 2 * 24)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: {"x": c["x"][0]}, r"x has shape \[40\], expected \[tokens, hidden\]"),
        (lambda c: {"x": c["x"][:, :8]}, r"gate_up_proj has shape \[3, 48, 40\], expected \[experts, 2F, 8\]"),
        (lambda c: {"x": c["x"].half()}, "gate_up_proj has dtype torch.float32, expected torch.float16 as x has"),
        (lambda c: {"x": c["x"].long()}, "x has dtype torch.int64"),
        (lambda c: {"down_proj": c["down_proj"].mT}, "down_proj has shape"),
        (lambda c: {"down_proj": c["down_proj"][:, :, :5]}, r"gate_up_proj has shape .* expected \[3, 10, 40\]"),
        (lambda c: {"down_proj": c["down_proj"].to("meta")}, "down_proj has device meta, expected cpu"),
        (lambda c: {"ids": c["ids"].float()}, "ids has dtype torch.float32"),
        (lambda c: {"ids": c["ids"][:3]}, "ids has shape"),
        (lambda c: {"weights": c["weights"][:, :1]}, "weights has shape"),
        (lambda c: {"down_bias": c["x"]}, "down_bias has shape"),
        (lambda c: {"activation": "swish"}, "activation is 'swish', expected one of 'silu'"),
        (lambda c: {"limit": 0}, "limit is 0.0"),
        (lambda c: {"activation": "relu2", "limit": 7}, "no gate"),
    ],
)
def test_bad_input_is_named(change, message):
    case = experts_case(5, 40, 24, 3, 2, "cpu")
    with pytest.raises(ValueError, match=message):
        fused_experts(**case | change(case))


def test_backward_overwrites_what_was_saved_only_on_its_last_use(any_device):
    case = experts_case(7, 16, 8, 2, 2, any_device)
    out = fused_experts(**case)
    pre = next(tensor for tensor in out.grad_fn.saved_tensors if tensor is not None and tensor.shape == (14, 16))
    before = pre.clone()
    (first,) = torch.autograd.grad(out.sum(), case["x"], retain_graph=True)
    assert pre.equal(before)
    (second,) = torch.autograd.grad(out.sum(), case["x"])
    assert first.equal(second) and not pre.equal(before)
