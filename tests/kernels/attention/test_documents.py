"""`document_attention` against a softmax over each token's own keys, in fp64."""

import pytest
import torch

from ep_moe.kernels.attention import documents
from ep_moe.kernels.attention.documents import Documents, document_attention
from ep_moe.kernels.attention.sinks import add_sinks, sinks_grad
from tests.kernels.dense.test_layers import leaves
from tests.oracles import assert_all_near, assert_near, in_fp64, with_gradients

DTYPES = [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def oracle(q, k, v, lengths, window, sinks=None):
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(q.device)
    distance = (torch.arange(len(q))[:, None] - torch.arange(len(q))).to(q.device)
    visible = (document[:, None] == document) & (distance >= 0) & (distance < (window or len(q)))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    weights = (0.2 * torch.einsum("qhd,khd->hqk", q, k)).exp() * visible
    total = weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, v)


def check(device, dtype, lengths, window=None, sinks=False, widths=(32, 32)):
    tokens, (key, value), more = sum(lengths), widths, {"sinks": (8,)} if sinks else {}
    case = leaves(device, dtype, q=(tokens, 8, key), k=(tokens, 2, key), v=(tokens, 2, value), **more)
    out = document_attention(**case, documents=Documents.of(lengths, device), scale=0.2, window=window)
    exact = in_fp64(case)
    expected = with_gradients(oracle(**exact, lengths=lengths, window=window), exact)
    assert_all_near(with_gradients(out, case), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("lengths", [[150, 1, 3, 70], [20, 20, 20]], ids=["uneven", "even"])
def test_each_token_sees_its_own_document(device, dtype, lengths, window, sinks):
    check(device, dtype, lengths, window, sinks)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("window", "sinks"), [(5, False), (None, True)], ids=["window", "sinks"])
@pytest.mark.parametrize("lengths", [[7, 8, 9], [20, 20]], ids=["uneven", "even"])
def test_a_hook_may_repack_what_is_saved(device, dtype, lengths, window, sinks):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        check(device, dtype, lengths, window, sinks)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("widths", [(192, 128), (20, 12), (16, 24), (264, 264)], ids=str)
def test_heads_of_any_widths(device, dtype, widths):
    check(device, dtype, [9, 30], widths=widths)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[8192], [8192, 100]], ids=str)
def test_heads_as_wide_as_gemma_4s_save_no_scores(device, lengths):
    tokens, sizes = sum(lengths), []
    case = leaves(device, torch.bfloat16, q=(tokens, 4, 512), k=(tokens, 2, 512), v=(tokens, 2, 512))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
        document_attention(**case, documents=Documents.of(lengths, device), scale=0.05)
    assert max(sizes) <= case["q"].numel()


@pytest.mark.parametrize("width", [24, 64])
def test_sinks_join_a_finished_softmax(any_device, width):
    scores, values = torch.randn(50, 3, 7, dtype=torch.float64), torch.randn(7, width, dtype=torch.float64)
    sinks, d_out = torch.randn(3, dtype=torch.float64, requires_grad=True), torch.randn(50, 3, width).double()
    expected = torch.cat([scores, sinks[:, None].expand(50, 3, 1)], 2).softmax(2)[..., :7] @ values
    plain = scores.softmax(2) @ values, scores.logsumexp(2).T, sinks.detach(), d_out
    out, lse, own, d_own = (tensor.to(any_device, torch.float32) for tensor in plain)
    out, lse = add_sinks(out, lse, own)
    assert_near(out, expected)
    assert_near(sinks_grad(d_own, out, lse, own), torch.autograd.grad(expected, sinks, d_out)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[1] * 32, [333], [256, 256]], ids=len)
@pytest.mark.parametrize("widths", [(64, 64), (192, 128), (20, 12)], ids=str)
def test_sinks_on_documents_of_one_length(device, lengths, widths):
    check(device, torch.bfloat16, lengths, sinks=True, widths=widths)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_more_documents_than_one_call_takes(device, dtype, monkeypatch):
    monkeypatch.setattr(documents, "_DOCUMENTS_PER_CALL", 3)
    check(device, dtype, [4, 9, 2, 1, 1, 1, 17], sinks=True)
