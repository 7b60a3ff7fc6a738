"""What only a GPU can show: bf16, every tile, FP8 tensor cores, graphs, and offsets past 2^31."""

import pytest
import torch

from ep_moe.bench.measure import graphed
from ep_moe.kernels.quant import QuantizedWeight, quantized_experts, quantized_linear
from tests.kernels.quant.cases import FORMATS, check_experts, experts_case, normal, random_weight, rounded_to_fp8
from tests.oracles import activate, assert_near, experts_loop

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


@pytest.mark.parametrize("tokens", [9, 70, 700])
@pytest.mark.parametrize("format", FORMATS)
def test_every_tile_in_bf16_repeats_bit_for_bit(device, poisoned, format, tokens):
    case, exact = experts_case((format, format), tokens, 1280, 1024, 4, 2, device, BF16)
    out = check_experts(case, exact)
    assert all(torch.equal(quantized_experts(**case, fp8_activations=False), out) for _ in range(20))


@pytest.mark.parametrize("format", FORMATS)
def test_the_path_of_other_gpus(device, poisoned, change_gpu, format):
    change_gpu(multiprocessors=3, mma="mma")
    weight, exact = random_weight(format, 200, 768, device=device)
    x = normal(75, 768, device=device, dtype=BF16)
    assert_near(quantized_linear(x, weight, fp8_activations=False), x.double() @ exact.T)


@pytest.mark.parametrize(("rows", "depth", "dtype"), [(576, 1024, BF16), (331, 400, BF16), (5000, 128, torch.float16)])
def test_linear_on_fp8_tensor_cores(device, hopper, poisoned, rows, depth, dtype):
    weight, exact = random_weight("FP8", rows, depth, device=device)
    x, bias = normal(1111, depth, device=device, dtype=dtype), normal(rows, device=device, dtype=dtype)
    x[:, 128:256] *= 4
    x[5], x[6, 3], x[7, 3] = 0, torch.nan, torch.inf
    y, finite = quantized_linear(x, weight, bias), x.isfinite().all(1)
    assert_near(y[finite], rounded_to_fp8(x[finite]) @ exact.T + bias)
    assert not y[~finite].isfinite().any()


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((3000, 1024, 640, 12, 7), {}),
        ((500, 400, 128, 5, 2), {"activation": "gpt_oss", "limit": 1.5}),
        ((500, 256, 384, 5, 2), {"activation": "relu2"}),
    ],
)
def test_experts_on_fp8_tensor_cores(device, hopper, poisoned, sizes, options):
    gated = options.get("activation") != "relu2"
    case, exact = experts_case(("FP8", "FP8"), *sizes, device, BF16, gated, bias=True)
    ids = case["ids"]
    ids[ids == 1] = -1  # an expert with no rows
    x, expected = rounded_to_fp8(exact["x"]), torch.zeros_like(exact["x"])
    for expert in range(sizes[3]):
        token, slot = torch.where(ids == expert)
        inner = activate(x[token] @ exact["gate_up_proj"][expert].T + exact["gate_up_bias"][expert], **options)
        rows = rounded_to_fp8(inner) @ exact["down_proj"][expert].T + exact["down_bias"][expert]
        expected.index_add_(0, token, rows * exact["weights"][token, slot, None])
    out, pairs = quantized_experts(**case, **options), int(((ids >= 0) & (ids < sizes[3])).sum())
    assert_near(out, expected)
    assert all(torch.equal(quantized_experts(**case, **options, max_pairs=pairs), out) for _ in range(20))


def test_a_width_that_splits_a_block_stays_weight_only(device, poisoned):
    case, exact = experts_case(("FP8", "FP8"), 700, 256, 192, 4, 2, device, BF16)
    assert_near(quantized_experts(**case), experts_loop(**exact))


@pytest.mark.parametrize(("format", "tokens"), [("FP8", 9), ("FP8", 700), ("Q4_K", 9)])
def test_a_graph_replay_sees_new_tokens_and_routing(device, format, tokens):
    case, _ = experts_case((format, format), tokens, 1280, 1024, 4, 2, device, BF16)
    table, _ = random_weight(format, 1280, 1280, device=device)

    def step():
        x = case["x"] + table.select_rows(case["ids"][:, 1].abs()).dequantize(BF16)
        return quantized_experts(**case | {"x": quantized_linear(x, table)})

    replay = graphed(step)
    before = replay().clone()
    case["x"].normal_()
    case["ids"].copy_(case["ids"].roll(1, 0))
    assert torch.equal(replay(), step())
    assert not torch.equal(replay(), before)


@pytest.mark.parametrize(("format", "tokens"), [*((format, 9) for format in FORMATS), ("FP8", 80_000)])
def test_an_expert_past_two_to_the_31_bytes(device, format, tokens):
    """The first expert is a copy of the last. A lone one would take other kernels, which round differently."""
    case, _ = experts_case((format, format), tokens, 1280, 1024, 1, 1, device, BF16)
    experts, many = 2**31 // case["down_proj"].values.nbytes + 2, {}
    for name in ("gate_up_proj", "down_proj"):
        weight = case[name]
        values, scales = (part.new_zeros(experts, *part.shape[1:]) for part in (weight.values, weight.scales))
        values[:: experts - 1], scales[:: experts - 1] = weight.values, weight.scales
        many[name] = QuantizedWeight(format, values, scales, weight.block_size)
    first, last = (torch.where(case["ids"] == 0, expert, -1) for expert in (0, experts - 1))
    expected = quantized_experts(**case | many | {"ids": first})
    assert expected.any() and torch.equal(quantized_experts(**case | many | {"ids": last}), expected)


@pytest.mark.parametrize("fp8_activations", [False, True])
def test_rows_past_two_to_the_31_elements(device, fp8_activations):
    weight, _ = random_weight("FP8", 1280, 1280, device=device)
    x = torch.randn(2**31 // 1280 + 1000, 1280, device=device, dtype=BF16)
    last, alone = (quantized_linear(rows, weight, fp8_activations=fp8_activations)[-2000:] for rows in (x, x[-2000:]))
    assert torch.equal(last, alone)
