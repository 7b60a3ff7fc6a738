"""Recurrent layers on packed rows, against stock transformers on each document alone."""

import random

import pytest
import torch

from ep_moe.hf.compat import enable_activation_checkpointing
from ep_moe.hf.documents import keeps_documents_apart
from ep_moe.hf.fusion import recurrent
from tests.families import VOCAB
from tests.hf.fusion.models import assert_same_training, own_loss, results, stock_and_fused
from tests.marks import slow_on_cpu
from tests.training.models import assert_match

ROWS = [[1, 9, 2, 12], [13, 1, 10]]


def _packed_loss(device):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in ROWS]).to(device)
    return lambda model: model(_ids(device), position_ids=positions, use_cache=False).logits.logsumexp(2).sum()


def _ids(device):
    return torch.randint(1, VOCAB, (2, 24), generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(
    ("family", "reentrant"),
    [("qwen3_next", None), ("qwen3_5_moe", False), ("kimi_linear", None), slow_on_cpu("qwen3_next", True)],
)
def test_each_document_trains_as_if_alone(device, monkeypatch, family, reentrant):
    monkeypatch.setattr(recurrent, "_FREE_PADDING", 2)  # for several batches
    stock, model = stock_and_fused(family, device)
    assert keeps_documents_apart(model) and not keeps_documents_apart(stock)
    if reentrant is not None:
        enable_activation_checkpointing(model, use_reentrant=reentrant)
    documents = _ids(device).flatten().split([length for row in ROWS for length in row])

    def alone(model):
        return sum(model(document[None], use_cache=False).logits.logsumexp(2).sum() for document in documents)

    assert_match(results(model, _packed_loss(device)), results(stock, alone), 1e-4)


def test_rows_that_are_not_packed_run_as_they_are(device):
    stock, model = stock_and_fused("qwen3_next", device)
    mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 12], device=device)
    padded = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    for inputs in (padded, {"position_ids": torch.arange(12, device=device)[None]}):
        assert_same_training(stock, model, own_loss(device, **inputs))


def test_a_layer_that_drops_the_documents_is_an_error(device):
    def drop(module, args, kwargs):
        return args, {name: value for name, value in kwargs.items() if "ep_moe" not in name}

    _, model = stock_and_fused("qwen3_next", device)
    model.model.layers[0].register_forward_pre_hook(drop, with_kwargs=True)
    with pytest.raises(RuntimeError, match="where the documents start"):
        _packed_loss(device)(model)


@pytest.mark.parametrize("seed", range(5))
def test_batches_are_few_and_hold_little_padding(seed):
    draw = random.Random(seed)
    lengths = [int(2 ** draw.uniform(0, 13)) for _ in range(draw.randint(1, 400))]
    batches, x = recurrent._Batches(lengths, torch.device("cpu")), torch.arange(1.0, sum(lengths) + 1)[None, :, None]
    parts = list(batches.spread(x))
    assert len(parts) < 20 and batches.collect(parts).equal(x[0])
    assert all(part.numel() <= 1.25 * part.count_nonzero() + 256 for part in parts)
