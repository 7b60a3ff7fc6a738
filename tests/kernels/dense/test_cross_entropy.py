"""`linear_cross_entropy` against the whole logits in fp64."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ep_moe.kernels import linear_cross_entropy
from ep_moe.kernels.dense import cross_entropy
from tests.oracles import assert_all_near, in_fp64, with_gradients


def head_case(tokens, hidden, vocabulary, device, dtype=torch.float32, bias=False):
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, std=1.0):
        return (std * torch.randn(shape, generator=generator)).to(device, dtype).requires_grad_()

    targets = torch.randint(vocabulary, (tokens,), generator=generator)
    targets[1::3] = -100
    case = {"hidden": normal(tokens, hidden), "weight": normal(vocabulary, hidden, std=hidden**-0.5)}
    return case | {"targets": targets.to(device)} | ({"bias": normal(vocabulary)} if bias else {})


def oracle(hidden, weight, targets, bias=0, scale=1.0, softcap=None, reduction="none"):
    logits = scale * (hidden @ weight.T + bias)
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    chosen = logits.gather(1, targets.clamp(min=0).long()[:, None])[:, 0]
    losses = (logits.exp().sum(1).log() - chosen).where(targets != -100, 0)
    return losses.sum() if reduction == "sum" else losses


def check(case, operator=linear_cross_entropy, **options):
    actual, exact = with_gradients(operator(**case, **options), case), in_fp64(case)
    expected = with_gradients(oracle(**exact, **options), exact)
    assert actual["out"].dtype == torch.float32
    assert_all_near(actual, expected, case["hidden"].dtype)
    with torch.no_grad():
        assert_all_near({"out": operator(**case, **options)}, expected, case["hidden"].dtype)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK_BYTES", 0)
    monkeypatch.setattr(cross_entropy, "_MIN_CHUNK_ROWS", 2)


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("options", [{}, {"scale": 0.7, "softcap": 2.0}], ids=["plain", "capped"])
def test_losses_and_gradients(any_device, dtype, poisoned, small_chunks, reduction, options):
    check(head_case(8, 24, 77, any_device, dtype, bias=bool(options)), reduction=reduction, **options)


def test_a_vocabulary_of_several_blocks(any_device):
    case = head_case(3, 8, 2 * 16384 + 3, any_device, torch.float16)
    check(case | {"targets": case["targets"].int()})


@pytest.mark.parametrize("vocabulary", [1025, 1087])
def test_the_last_tokens_of_an_odd_vocabulary(any_device, dtype, poisoned, small_chunks, vocabulary):
    case = head_case(6, 24, vocabulary, any_device, dtype, bias=True)
    case["targets"][0], case["targets"][5] = vocabulary - 1, 1024
    check(case, reduction="sum", softcap=2.0)


def test_a_cap_far_above_the_logits_costs_no_precision(any_device):
    check(head_case(3, 8, 50, any_device), softcap=500.0)


@pytest.mark.parametrize("frozen", ["hidden", "weight"])
def test_one_operand_is_frozen(any_device, poisoned, frozen):
    case = head_case(5, 24, 40, any_device)
    case[frozen].requires_grad_(False)
    check(case)


@pytest.mark.parametrize(
    ("reduction", "trains", "gemms"), [("sum", True, 3), ("none", True, 4), ("sum", False, 2), ("none", False, 2)]
)
def test_only_targets_and_trained_weights_cost_gemms(monkeypatch, reduction, trains, gemms):
    monkeypatch.setattr("ep_moe.kernels.common.ops.in_dispatch_mode", lambda: False)  # so that it sees inside
    case = head_case(30, 24, 40, "cpu")
    case["weight"].requires_grad_(trains)
    in_place = {torch.ops.aten.addmm_: lambda total, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        linear_cross_entropy(**case, reduction=reduction).sum().backward()
    assert counter.get_total_flops() == gemms * 2 * 20 * 24 * 40


@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("tokens", [0, 4])
def test_a_mean_over_no_targets_leaves_gradients_of_zero(any_device, poisoned, reduction, tokens):
    case = head_case(tokens, 8, 9, any_device, bias=True)
    case["targets"].fill_(-100)
    case["hidden"].data.fill_(torch.nan)
    losses = linear_cross_entropy(**case, reduction=reduction)
    (losses.sum() / 0).backward()
    assert not losses.any() and not any(case[name].grad.any() for name in ("hidden", "weight", "bias"))


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_fp16_keeps_the_gradient_of_unlikely_tokens(any_device, reduction):
    case = head_case(4, 8, 9, any_device, torch.float16, bias=True)
    case["bias"].data[-1], case["targets"][:] = -16, 0
    exact = in_fp64(case)
    for function, operands in ((linear_cross_entropy, case), (oracle, exact)):
        (4096 * function(**operands, reduction=reduction).sum()).backward()
    assert case["bias"].grad[-1].item() == pytest.approx(exact["bias"].grad[-1].item(), rel=1e-2)


def test_a_retained_graph_gives_the_same_gradients_again(device):
    case = head_case(5, 8, 9, device)
    loss = linear_cross_entropy(**case, reduction="sum")
    first, second = (torch.autograd.grad(3 * loss, case["weight"], retain_graph=True)[0] for _ in range(2))
    assert first.equal(second)


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_it_compiles_into_one_graph(device, reduction):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
    check(head_case(5, 24, 40, device, bias=True), compiled, reduction=reduction)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"targets": torch.tensor([0, 9, 1])}, "outside the vocabulary of 9"),
        ({"targets": torch.tensor([0, -1, 1])}, "outside the vocabulary of 9"),
        ({"targets": torch.zeros(3)}, "targets has dtype"),
        ({"weight": torch.zeros(9, 7)}, r"weight has shape \[9, 7\]"),
        ({"bias": torch.zeros(8)}, r"bias has shape \[8\]"),
        ({"softcap": 0}, "softcap is 0"),
        ({"reduction": "mean"}, "reduction is 'mean'"),
    ],
)
def test_bad_input_is_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        linear_cross_entropy(**head_case(3, 8, 9, "cpu") | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [49155, 151936])
def test_a_real_vocabulary(small_chunks, monkeypatch, vocabulary):
    monkeypatch.setattr(cross_entropy, "_MIN_CHUNK_ROWS", 40)
    check(head_case(130, 128, vocabulary, "cuda", torch.bfloat16), reduction="sum")


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_targets():
    case = {name: tensor.detach() for name, tensor in head_case(9, 32, 100, "cuda", torch.bfloat16).items()}
    linear_cross_entropy(**case)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        losses = linear_cross_entropy(**case)
    case["targets"].copy_(case["targets"].roll(1))
    graph.replay()
    assert_all_near({"out": losses}, {"out": oracle(**in_fp64(case))}, torch.bfloat16)
