"""The Gluon kernels for packed weights, which have no interpreter: against fp64, and against the widened copy."""

import pytest
import torch

from ep_moe.bench.measure import graphed, peak_gib
from ep_moe.kernels import fused_experts, quantized_experts, quantized_linear
from ep_moe.kernels.quant import QuantizedWeight, operators, packed
from tests.kernels.quant.cases import FORMATS, check_experts, experts_case, normal, random_weight
from tests.kernels.quant.test_training import GPT_OSS, adapted, check_against_fp64, training_case
from tests.oracles import assert_near, with_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper", "poisoned")]
BF16, FP16 = torch.bfloat16, torch.float16
DECODED = [format for format in FORMATS if format != "Q6_K"]
FOUR_BIT = ["Q4_K", "MXFP4", "NVFP4", "INT4", "NF4"]


@pytest.fixture
def never_widened(monkeypatch):
    monkeypatch.setattr(packed, "widen_into", lambda *_: pytest.fail("the weight was widened"))


@pytest.mark.parametrize(
    ("format", "depth", "dtype", "options"),
    [
        *((format, 768, BF16, {}) for format in DECODED),
        *((format, 320, FP16, {}) for format in DECODED if format != "Q4_K"),
        ("Q4_K", 256, FP16, {}),
        ("MXFP4", 64, BF16, {}),
        ("INT4", 384, BF16, {"group": 128}),
        ("INT4", 192, BF16, {"group": 96, "scale_dtype": FP16}),
        ("FP8", 320, BF16, {"block": (5, 32)}),
    ],
)
def test_every_weight_is_decoded_exactly(device, never_widened, format, depth, dtype, options):
    weight, exact = random_weight(format, 328, depth, device=device, **options)
    rows = torch.eye(depth, device=device, dtype=dtype).repeat(-(-400 // depth), 1)
    out = quantized_linear(rows, weight, fp8_activations=False)
    assert torch.equal(out[:depth].T, exact.float().to(dtype))


def test_the_least_and_the_largest_mxfp4_scales(device, never_widened):
    blocks = torch.full((256, 2, 16), 0x72, dtype=torch.uint8, device=device)  # 1 and 6
    exponents = torch.arange(256, device=device).clamp(1, 252)[:, None].repeat(1, 2)
    weight = QuantizedWeight.from_mxfp4(blocks, exponents.to(torch.uint8))
    powers = torch.tensor([2.0 ** (e - 127) for e in exponents[:, 0].tolist()], dtype=torch.float64, device=device)
    out = quantized_linear(torch.eye(64, device=device, dtype=BF16).repeat(8, 1), weight)
    assert torch.equal(out[:2].double(), torch.tensor([[1], [6]], device=device) * powers)


@pytest.mark.parametrize(
    ("format", "sizes", "options"),
    [
        *((format, (700, 768, 512, 5, 2), {}) for format in DECODED),
        ("MXFP4", (700, 320, 448, 5, 2), GPT_OSS | {"limit": None}),
        ("NVFP4", (700, 320, 448, 5, 2), {}),
        ("NF4", (9, 64, 192, 5, 2), {"activation": "relu2"}),
    ],
)
def test_lora_gradients(device, change_gpu, never_widened, format, sizes, options):
    change_gpu(multiprocessors=5)  # many tiles for each program
    case, matrices, wide = training_case(format, sizes, device, BF16, options.get("activation") != "relu2")
    case["ids"][case["ids"] == 1] = -1  # an expert with no rows
    check_against_fp64(case, matrices, wide, **options)


def test_training_in_a_graph_equals_that_on_the_widened_copy_in_less_memory(device):
    case, matrices, _ = training_case("NF4", (2048, 2048, 768, 32, 2), device, BF16, rank=16)
    case = {name: tensor for name, tensor in case.items() if "bias" not in name}
    d_out, leaves = normal(2048, 2048, device=device, dtype=BF16), [t for t in case.values() if t.requires_grad]

    def step(operator=quantized_experts, matrices=matrices):
        out = adapted(operator, case, matrices)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out)

    copies = {name: weight.dequantize(BF16) for name, weight in matrices.items()}
    assert peak_gib(step) * 2**30 - torch.cuda.memory_allocated() < copies["gate_up_proj"].nbytes
    replay = graphed(step)
    for _ in range(10):
        case["ids"].copy_(case["ids"].roll(1, 0))
        torch.testing.assert_close(replay(), step(fused_experts, copies), rtol=0, atol=0)


@pytest.mark.parametrize(("format", "sizes"), [("MXFP4", (700, 256, 96, 3, 2)), ("NF4", (3000, 256, 128, 3, 2))])
def test_odd_rows_and_many_tokens_are_widened(device, format, sizes):
    case, matrices, _ = training_case(format, sizes, device, BF16)
    copies = {name: weight.dequantize(BF16) for name, weight in matrices.items()}
    actual = with_gradients(adapted(quantized_experts, case, matrices), case)
    torch.testing.assert_close(actual, with_gradients(adapted(fused_experts, case, copies), case), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("format", "hidden", "width", "dtype", "options"),
    [
        *((format, 768, 256, BF16, {}) for format in FOUR_BIT),
        ("Q4_K", 512, 256, FP16, {"activation": "relu2"}),
        ("NF4", 1344, 64, BF16, {}),  # each stage is used twice
        ("MXFP4", 320, 192, BF16, GPT_OSS),
        ("NVFP4", 320, 192, BF16, GPT_OSS),
        ("NVFP4", 320, 64, FP16, {}),
        ("INT4", 320, 64, FP16, {}),
        ("NF4", 320, 384, FP16, {}),
    ],
)
@pytest.mark.parametrize("tokens", [20, 40])  # for tiles of 8 rows, and of 16
def test_few_rows_of_which_one_expert_has_several_tiles(device, tokens, format, hidden, width, dtype, options):
    gated = options.get("activation") != "relu2"
    case, exact = experts_case((format, format), tokens, hidden, width, 13, 2, device, dtype, gated, bias=True)
    case["ids"][:, 1] = exact["ids"][:, 1] = 4
    out = check_experts(case, exact, **options)
    assert all(torch.equal(quantized_experts(**case, **options), out) for _ in range(20))


@pytest.mark.parametrize("options", [{"group": 128}, {"group": 64, "scale_dtype": FP16}, {"group": 256}])
def test_few_rows_with_other_int4_groups(device, options):
    up, exact_up = random_weight("INT4", 1, 512, 512, device=device, **options)
    down, exact_down = random_weight("INT4", 1, 512, 512, device=device, seed=1, **options)
    x, ids = normal(3, 512, device=device, dtype=BF16), torch.zeros(3, 1, dtype=torch.int64, device=device)
    out = quantized_experts(x, up, down, ids, ids + 1.0, activation="relu2")
    assert_near(out, (x.double() @ exact_up[0].T).relu().square() @ exact_down[0].T)


@pytest.mark.parametrize(
    ("format", "tokens", "dtype", "options"),
    [
        ("NF4", 1500, BF16, {}),
        ("NVFP4", 1500, BF16, GPT_OSS),
        ("MXFP4", 1400, BF16, GPT_OSS | {"interleaved": False}),
        ("INT4", 1700, FP16, {"activation": "relu2"}),
    ],
)
def test_many_rows_whose_last_tiles_have_every_height(device, change_gpu, format, tokens, dtype, options):
    """Both matrices have an odd number of steps, and the hidden size ends within a tile."""
    change_gpu(multiprocessors=5)  # many tiles for each program
    gated = options.get("activation") != "relu2"
    case, exact = experts_case((format, format), tokens, 576, 704, 7, 2, device, dtype, gated, bias=True)
    shares = torch.tensor([0.02, 0.08, 0.15, 0, 0.2, 0.55], device=device)
    ids = torch.searchsorted(tokens * shares.cumsum(0), torch.arange(tokens, device=device))
    case["ids"][:, 0], case["ids"][:, 1] = ids, torch.where(case["ids"][:, 1] > 1, 6, -1)
    out = check_experts(case, exact | {"ids": case["ids"]}, **options)
    assert all(torch.equal(quantized_experts(**case, **options), out) for _ in range(20))


@pytest.mark.parametrize(
    ("sizes", "dtype", "options"),
    [
        ((4, 400, 144, 48, 3), BF16, GPT_OSS),
        ((1, 2320, 1040, 3, 1), torch.float32, {"activation": "relu2"}),
        ((1, 16, 32, 40, 20), FP16, {}),
    ],
)
def test_fp8_experts_on_a_token_or_two_need_no_sort(device, monkeypatch, sizes, dtype, options):
    monkeypatch.setattr(operators, "sort_at_most", lambda *_: pytest.fail("the pairs were sorted"))
    case, exact = experts_case(("FP8", "FP8"), *sizes, device, dtype, options.get("activation") != "relu2", bias=True)
    out = check_experts(case, exact, **options)
    replay = graphed(lambda: quantized_experts(**case, **options))
    assert all(torch.equal(replay(), out) for _ in range(20))
