"""A parallelized model keeps the documents of a packed row apart, or raises on all ranks."""

import pytest
import torch
import torch.distributed as dist

from ep_moe import parallelize
from tests.families import tiny_family
from tests.training.models import (
    assert_match,
)


def _packed(device):
    rank, stock, model = dist.get_rank(), tiny_family("qwen3_moe"), parallelize(tiny_family("qwen3_moe"))
    ids, positions = torch.arange(1, 9)[None] + rank, torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])
    alone = {"logits": torch.cat([stock(part).logits for part in ids.split([3, 5], 1)], 1)}
    ids, positions, ones = ids.to(device), positions.to(device), torch.ones_like(ids, device=device)
    for inputs in ({}, {"attention_mask": ones}):  # either keeps transformers from looking for documents
        assert_match({"logits": model(ids, position_ids=positions, **inputs).logits.cpu()}, alone)
    for inputs, message in [({"use_cache": True}, "use_cache=False"), ({"attention_mask": ids < 8}, "routing_mask")]:
        with pytest.raises(ValueError, match=message):
            model(ids, position_ids=positions, **inputs)

    model = parallelize(tiny_family("qwen3_next"), fuse=False)
    with pytest.raises(ValueError, match=r"qwen3_next with sdpa attention .* \(on rank 1\)"):
        model(ids, position_ids=positions if rank else None)
    padded = torch.tensor([[0, 0, 1, 2, 3, 4, 0, 0]], device=device)
    model(ids, position_ids=padded, attention_mask=torch.tensor([[0, 1, 1, 1, 1, 1, 0, 0]], device=device))
    ids = torch.tensor([[0, 0, 5, 6, 7], [3, 4, 5, 6, 7]])
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "cache_implementation": "static", "disable_compile": True}
    expected = tiny_family("qwen3_next").generate(ids, attention_mask=ids.sign(), **options)
    assert model.generate(ids.to(device), attention_mask=ids.sign().to(device), **options).cpu().equal(expected)
    with pytest.raises(ValueError, match="a row of its own"):
        model(padded, position_ids=positions, attention_mask=torch.zeros(1, 1, 8, 8, device=device))


def _other_marks(device):
    stock, model = tiny_family("qwen3_next"), parallelize(tiny_family("qwen3_next"))
    ids, from_one = torch.arange(1, 9)[None], torch.tensor([[1, 2, 3, 1, 2, 3, 4, 5]], device=device)
    alone, ids = {"logits": torch.cat([stock(part).logits for part in ids.split([3, 5], 1)], 1)}, ids.to(device)
    for inputs in ({}, {"use_cache": False}):
        assert_match({"logits": model(ids, position_ids=from_one, **inputs).logits.cpu()}, alone, 1e-4)
    with pytest.raises(ValueError, match="a row of its own"):
        parallelize(tiny_family("qwen3_next"), fuse=False)(ids, position_ids=from_one)
    for marks in ({"cu_seq_lens_q": torch.tensor([0, 3, 8])}, {"seq_idx": (ids > 3).int()}):
        with pytest.raises(ValueError, match="need position_ids"):
            model(ids, **marks)

    rows, positions = [], torch.tensor([[0, 1, 2, 0, 0, 0, 0, 0]], device=device)
    model.model.layers[0].linear_attn.out_proj.register_forward_hook(lambda _, args, out: rows.append(len(out)))
    logits = model(ids, position_ids=positions, routing_mask=ids < 5, use_cache=False).logits[:, :4].cpu()
    assert_match({"logits": logits}, {"logits": alone["logits"][:, :4]}, 1e-4)
    assert rows == [3]  # two documents, and the padding


def test_documents_that_are_marked_otherwise_and_padding(run_ranks):
    run_ranks(2, _other_marks)


def _multimodal_positions(device):
    stock, model = tiny_family("qwen3_vl_moe"), parallelize(tiny_family("qwen3_vl_moe"))
    ids, positions = torch.arange(1, 9)[None], torch.tensor([0, 1, 2, 0, 1, 2, 3, 4], device=device).expand(4, 1, -1)
    alone = {"logits": torch.cat([stock(part).logits for part in ids.split([3, 5], 1)], 1)}
    assert_match({"logits": model(ids.to(device), position_ids=positions, use_cache=False).logits.cpu()}, alone)
    with pytest.raises(ValueError, match="lack the text's axis"):
        model(ids.to(device), position_ids=positions[1:], use_cache=False)


def test_multimodal_positions_need_the_texts_axis(run_ranks):
    run_ranks(2, _multimodal_positions)


def test_packed_rows_are_kept_apart_or_refused_on_all_ranks(run_ranks):
    run_ranks(2, _packed)
