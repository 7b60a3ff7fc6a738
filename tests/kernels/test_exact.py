"""Exact mode's operators: right against fp64, and with the same bits for a row whatever is beside it.

Triton's interpreter multiplies with NumPy, whose order follows the shapes. So bits are compared on `device` alone.
"""

import json
from itertools import accumulate

import pytest
import torch

from ep_moe import kernels
from ep_moe.bench.quantized import random_weight
from ep_moe.kernels.attention.documents import Documents, document_attention
from ep_moe.kernels.attention.exact import Paged, attend_to_cache, store
from ep_moe.kernels.dense.linear import exact_linear
from ep_moe.kernels.dense.logprobs import exact_logprobs
from ep_moe.kernels.quant import quantized_experts
from tests.oracles import assert_all_near, assert_near, in_fp64, with_gradients
from tests.processes import output_of

on_gpu = pytest.mark.gpu


def normal(device, dtype, *shape, std=1.0):
    generator = torch.Generator(device).manual_seed(sum(shape))
    return (std * torch.randn(shape, generator=generator, device=device)).to(dtype)


def test_a_linear_layer_and_its_gradients_are_right(any_device, poisoned):
    shapes = {"x": (3, 13, 70), "weight": (75, 70), "bias": (75,)}
    case = {name: normal(any_device, torch.float32, *shape).requires_grad_() for name, shape in shapes.items()}
    wide = in_fp64(case)
    expected = with_gradients(wide["x"] @ wide["weight"].T + wide["bias"], wide)
    assert_all_near(with_gradients(exact_linear(**case), case), expected, torch.float32)


@pytest.mark.parametrize(
    "rows, columns, depth",
    [(70, 50, 70), *(pytest.param(2100, *sizes, marks=on_gpu) for sizes in [(5120, 2048), (130, 2920)])],
)
def test_a_row_of_a_linear_layer_has_its_own_bits(device, rows, columns, depth):
    x, weight = normal(device, torch.bfloat16, rows, depth), normal(device, torch.bfloat16, columns, depth)
    whole = exact_linear(x, weight, wide=True)
    assert_near(whole, x.double() @ weight.double().T, torch.float16)
    for count in (1, 17, 64, 256, 700):
        assert torch.equal(exact_linear(x[-count:], weight, wide=True), whole[-count:])
    assert torch.equal(exact_linear(x, weight[16:48], wide=True), whole[:, 16:48])


def test_log_probabilities_do_not_depend_on_the_logits_dtype_or_order(any_device):
    logits = normal(any_device, torch.float16, 4, 9001, std=4)
    logits[1, ::2], logits[2, 5], logits[3, 7] = -torch.inf, torch.nan, torch.inf
    ids = torch.tensor([[1, 3], [9, 8], [0, 1], [0, 1]], device=any_device)
    ours = exact_logprobs(logits, ids, 1 / 6)
    expected = (logits[:2].double() / 6).log_softmax(1).gather(1, ids[:2])
    torch.testing.assert_close(ours[:2].double(), expected, atol=1e-6, rtol=0)
    assert ours[2:].isnan().all()
    assert torch.equal(exact_logprobs((logits.float() * (1 / 6)).flip(1), 9000 - ids)[:2], ours[:2])


def attention_loop(q, k, v, sinks, lengths, window):
    outs = []
    for q, k, v in zip(*(x.split(lengths) for x in (q, k, v)), strict=True):  # noqa: B020
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        distance = torch.arange(len(q), device=q.device)[:, None] - torch.arange(len(q), device=q.device)
        weights = (0.2 * torch.einsum("tnd,snd->nts", q, k)).exp() * ((distance >= 0) & (distance < (window or 10**6)))
        total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        outs.append(torch.einsum("nts,snd->tnd", weights / total, v))
    return torch.cat(outs)


def attention_case(device, dtype, lengths, heads, kv_heads, width, has_sinks):
    tokens = sum(lengths)
    keys = normal(device, dtype, 2, tokens, kv_heads, width)
    case = {"q": normal(device, dtype, tokens, heads, width), "k": keys[0], "v": keys[1]}
    return case | {"sinks": normal(device, dtype, heads) if has_sinks else None}


def through_the_cache(case, lengths, window, block_size, chunk):
    """Each document in chunks, or with `chunk` None as decodes. A window's table starts at the first block in use."""
    q, k, v, sinks = case.values()
    counts = [-(-length // block_size) for length in lengths]
    cache = q.new_full((sum(counts), 2, k.shape[1], block_size, k.shape[2]), torch.nan)
    order, out = torch.randperm(len(cache), generator=torch.Generator().manual_seed(0)), torch.empty_like(q)

    def ints(values):
        return torch.as_tensor(values).to(q.device, torch.int32, copy=True)

    for first, length, blocks in zip([0, *accumulate(lengths)], lengths, order.split(counts), strict=False):
        slots = (blocks[:, None] * block_size + torch.arange(block_size)).flatten()[:length]
        store(cache, k[first : first + length], v[first : first + length], ints(slots))
        for start in range(0, length, chunk or 1):
            end, freed = min(start + (chunk or 1), length), max(start + 1 - (window or length), 0) // block_size
            paged = Paged(cache, ints(blocks[None, freed:]), ints([end - freed * block_size]), ints(range(start, end)))
            rows, starts = slice(first + start, first + end), chunk and ints([0, end - start])
            attend_to_cache(out[rows], q[rows], starts, paged, 0.2, window, sinks)
    return out


@pytest.mark.parametrize("window, has_sinks", [(None, False), (21, True)])
def test_attention_and_its_gradients_are_right(any_device, window, has_sinks, poisoned):
    lengths = [1, 41, 7]
    case = attention_case(any_device, torch.float32, lengths, 3, 1, 12, has_sinks)
    leaves = {name: x.clone().requires_grad_() for name, x in case.items() if x is not None}
    wide = in_fp64(leaves)
    expected = with_gradients(attention_loop(**(case | wide), lengths=lengths, window=window), wide)
    documents = Documents.of(lengths, any_device)
    ours = document_attention(**(case | leaves), documents=documents, scale=0.2, window=window, exact=True)
    assert_all_near(with_gradients(ours, leaves), expected, torch.float32)
    assert_near(through_the_cache(case, lengths, window, 4, 30), expected["out"])


@pytest.mark.parametrize(
    "lengths, heads, window, block_size",
    [
        ([70, 3], (6, 2, 12), 9, 4),
        pytest.param([700, 1, 130], (32, 4, 128), None, 64, marks=on_gpu),
        pytest.param([256, 256], (16, 16, 128), None, 16, marks=on_gpu),
        pytest.param([500, 90], (64, 8, 64), 128, 16, marks=on_gpu),
    ],
)
def test_decode_prefill_and_training_attend_with_the_same_bits(device, lengths, heads, window, block_size):
    case = attention_case(device, torch.bfloat16, lengths, *heads, has_sinks=window is not None)
    leaves = {name: x.clone().requires_grad_() for name, x in case.items() if x is not None}
    documents = Documents.of(lengths, device)
    trained = document_attention(**(case | leaves), documents=documents, scale=0.2, window=window, exact=True)
    for chunk in (None, 37):
        assert torch.equal(through_the_cache(case, lengths, window, block_size, chunk), trained)
    wide = in_fp64(leaves)
    expected = with_gradients(attention_loop(**(case | wide), lengths=lengths, window=window), wide)
    assert_all_near(with_gradients(trained, leaves), expected, torch.bfloat16)


@on_gpu
@pytest.mark.parametrize("kind", ["plain", "lora", "gpt_oss", "MXFP4", "NF4", "INT4", "FP8"])
def test_a_token_has_its_own_bits_in_every_kernel_of_the_experts(device, kind):
    x = normal(device, torch.bfloat16, 8192, 1024)
    matrices = [normal(device, torch.bfloat16, 8, *shape, std=0.04) for shape in ((1024, 1024), (1024, 512))]
    weights, ids, _ = kernels.fused_topk(x, normal(device, torch.float32, len(x), 8), 2, True)
    run, options = kernels.fused_experts, {"exact": True}
    if kind.isupper():
        run, matrices = quantized_experts, [random_weight(kind, matrix) for matrix in matrices]
    if kind in ("lora", "NF4"):
        shapes = (8, 1024), (1024, 8), (8, 512), (1024, 8)
        options |= {"lora": [normal(device, torch.float32, 8, *shape, std=0.1) for shape in shapes], "lora_scale": 0.7}
    if kind in ("gpt_oss", "MXFP4"):
        bias = normal(device, torch.bfloat16, 8, 1024)
        options |= {"activation": "gpt_oss", "limit": 3.0, "gate_up_bias": bias, "down_bias": bias}
    trained = run(x.clone().requires_grad_(), *matrices, ids, weights, **options)
    for count in (1, 20, 100, 600, len(x)):
        assert torch.equal(run(x[:count], *matrices, ids[:count], weights[:count], **options), trained[:count]), count


@pytest.mark.slow
def test_the_kernels_build_for_an_h100_without_spills_whatever_the_token_count():
    report = json.loads(output_of("tests.kernels.build_exact"))
    assert [
        kernel for kernel in report["kernels"] if kernel["spilled_bytes"] or kernel["shared_bytes"] > 227 * 1024
    ] == []
    assert report["new_for_other_lengths"] == []
