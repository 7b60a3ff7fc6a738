"""Activation checkpointing that keeps attention's output. tests/multigpu has the transfers that it keeps."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from ep_moe import selective_checkpoint_contexts
from ep_moe._utils.selective_checkpoint import kept_output
from ep_moe._utils.torch_compat import in_backward
from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.hf.documents import keeps_documents_apart
from tests.hf.fusion.models import POSITIONS, assert_same_training, own_loss, stock_and_fused

SELECTIVE = {"use_reentrant": False, "context_fn": selective_checkpoint_contexts}


@pytest.fixture
def attention_calls(monkeypatch):
    calls, attention = [], F.scaled_dot_product_attention

    def counted(q, *args, **kwargs):
        calls.append(in_backward())
        return attention(q, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counted)
    return calls


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "afmoe"])
def test_gradients_are_stock_and_attention_runs_once(device, attention_calls, family, packed):
    stock, model = stock_and_fused(family, device)
    if packed and not keeps_documents_apart(model):
        pytest.skip("this release of transformers ignores the family's positions")
    enable_activation_checkpointing(model, **SELECTIVE)
    inputs = {"position_ids": torch.tensor(POSITIONS, device=device)} if packed else {}
    assert_same_training(stock, model, own_loss(device, **inputs))
    assert attention_calls and not any(attention_calls)


def test_dropout_and_padding_are_recomputed(device):
    mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 10 + [0] * 2], device=device)
    for settings, inputs in (({"attention_dropout": 0.5}, {}), ({}, {"attention_mask": mask})):
        stock, model = stock_and_fused("qwen3_moe", device, **settings)
        enable_activation_checkpointing(model, **SELECTIVE)
        assert_same_training(stock, model, own_loss(device, **inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("positions", [None, POSITIONS])
def test_the_16_bit_kernels_give_what_they_give_without_it(positions):
    model = stock_and_fused("qwen3_moe", "cuda")[1].bfloat16()
    loss_of, grads = own_loss("cuda", position_ids=positions and torch.tensor(positions, device="cuda")), []
    for _ in range(2):
        grads.append(torch.autograd.grad(loss_of(model), list(model.parameters())))
        enable_activation_checkpointing(model, **SELECTIVE)
    torch.testing.assert_close(*grads)


def test_the_inputs_are_freed_and_backward_can_repeat():
    x, inputs = torch.randn(3, 4, requires_grad=True), []

    def layer(x):
        a, b = x.sin(), x.detach().cos()
        inputs.append(weakref.ref(a.untyped_storage()))
        return kept_output(lambda a, b: (a[:, 1:].T @ b).exp(), a, b).square().sum()

    (expected,) = torch.autograd.grad(layer(x), x)
    loss = checkpoint(layer, x, **SELECTIVE)
    gc.collect()
    assert inputs[-1]() is None
    for _ in range(2):
        assert torch.autograd.grad(loss, x, retain_graph=True)[0].equal(expected)


def test_an_output_that_the_layer_changes_in_place():
    x = torch.randn(5, requires_grad=True)

    def layer(function, x):
        return kept_output(function, 2 * x).mul_(3).square().sum()

    actual = torch.autograd.grad(checkpoint(layer, torch.sin, x, **SELECTIVE), x)
    torch.testing.assert_close(actual, torch.autograd.grad(layer(torch.sin, x), x), atol=0, rtol=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):  # as autograd itself would
        checkpoint(layer, torch.exp, x, **SELECTIVE).backward()
