"""The order of a batch, and its metadata."""

import itertools

import numpy as np
import pytest
import torch

from ep_moe.attention import MetadataBuilder, reorder_batch
from tests.attention.layers import cache_for, expected_of, sequences, small_mla
from tests.oracles import assert_near


def _builder(**options):
    return MetadataBuilder(20, 16, **{"max_num_seqs": 4, "max_model_len": 100} | options)


def _assert_fields(part, **expected):
    actual = {name: getattr(part, name) for name in expected}
    assert {name: value.tolist() if torch.is_tensor(value) else value for name, value in actual.items()} == expected


@pytest.mark.parametrize(
    ("tokens", "threshold", "expected"),
    [
        ([1, 3, 1, 2], 1, [(1, 2)]),
        ([1, 3, 1, 2], 2, [(1, 3)]),
        ([1, 3, 1, 2], 5, []),
        ([4, 4, 1, 1], 1, [(0, 3), (1, 2)]),
    ],
)
def test_known_swaps(tokens, threshold, expected):
    swaps = []
    assert reorder_batch(tokens, lambda *pair: swaps.append(pair), threshold) is bool(expected)
    assert swaps == expected


def test_every_batch_ends_with_its_decodes_first():
    for tokens in map(list, itertools.product([1, 5], repeat=6)):

        def swap(i, j, tokens=tokens):
            tokens[i], tokens[j] = tokens[j], tokens[i]

        reorder_batch(tokens, swap)
        assert tokens == sorted(tokens)


@pytest.mark.parametrize("form", [list, np.array, torch.tensor])
def test_a_mixed_batch_with_speculative_tokens_and_padding(device, form):
    tables = [[3, 7], [1, -1], [5, -1], [9, 2]]
    arguments = map(form, ([2, 1, 3, 3], [17, 1, 3, 18], tables))
    batch = _builder(num_speculative_tokens=1, device=device).build(*arguments, num_input_tokens=11)
    _assert_fields(batch, num_actual_tokens=9, num_input_tokens=11, num_decodes=2, num_decode_tokens=3, num_prefills=2)
    _assert_fields(batch, slot_mapping=[63, 112, 16, 80, 81, 82, 159, 32, 33, -1, -1], query_start_loc=[0, 2, 3, 6, 9])
    _assert_fields(batch.decode, input_positions=[15, 16, 0], block_table=[[3, 7], [1, 0]], seq_lens=[17, 1])
    _assert_fields(
        batch.prefill, input_positions=[0, 1, 2, 15, 16, 17], query_start_loc=[0, 3, 6], context_lens=[0, 15]
    )
    _assert_fields(batch.prefill, block_table=[[5, 0], [9, 2]], seq_lens=[3, 18], max_seq_lens=18, max_query_len=3)
    assert (batch.slot_mapping.device.type, batch.slot_mapping.dtype) == (device.type, torch.int32)


def test_empty_parts_are_none():
    assert _builder().build([1], [5], [[0]]).prefill is None
    batch = _builder().build([5], [5], [[0]])
    assert batch.decode is batch.prefill.chunked_context is None


def test_known_chunks():
    batch = _builder(workspace_tokens=100).build([2, 2, 2], [72, 2, 22], [range(5), [5], [6, 7]])
    context = batch.prefill.chunked_context
    _assert_fields(context, starts=[[0, 0, 0], [48, 48, 48]], chunk_seq_lens=[[48, 0, 20], [22, 0, 0]])
    _assert_fields(context, cu_seq_lens=[[0, 48, 48, 68], [0, 22, 22, 22]], seq_tot=[68, 22], max_seq_lens=[48, 22])


@pytest.mark.parametrize(("seqs", "length", "expected"), [(4, 100, 800), (64, 100, 4096), (4, 10**5, 131072)])
def test_the_default_workspace(seqs, length, expected):
    assert _builder(max_num_seqs=seqs, max_model_len=length).workspace_tokens == expected


@pytest.mark.parametrize("speculative", [0, 2])
def test_static_metadata_is_refilled_in_place(device, speculative):
    layer, inputs = small_mla(device), sequences([12, 12], device)
    builder, cache = _builder(num_speculative_tokens=speculative, device=device), cache_for(layer, 20, 16)
    with torch.inference_mode():
        captured = builder.build_static([], [], [], batch_size=3)
    done = [0, 0]
    for counts in ([1, 1 + speculative], [1 + speculative], [1, 1]):
        lengths = [before + count for before, count in zip(done, counts, strict=False)]
        builder.build_static(counts, lengths, [[4], [2]][: len(counts)], batch_size=3)
        new = [slice(before, length) for before, length in zip(done, lengths, strict=False)]
        x = inputs[0].new_full((captured.num_input_tokens, inputs[0].shape[1]), torch.nan)
        x[: sum(counts)] = torch.cat([inputs[b][part] for b, part in enumerate(new)])
        with torch.no_grad():
            out = layer.step(x, cache, captured)
        assert_near(out[: sum(counts)], torch.cat([expected_of(layer, inputs[b])[part] for b, part in enumerate(new)]))
        assert not out[sum(counts) :].any()
        done[: len(counts)] = lengths
    assert cache.latent.isfinite().all(3).sum() == sum(done)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _builder(workspace_tokens=15), "workspace_tokens is 15, expected at least 16"),
        (
            lambda: _builder(workspace_tokens=31).build([2, 2], [3, 3], [[0], [1]]),
            "workspace_tokens is 31.* 2 prefills",
        ),
        (lambda: _builder().build([2, 1], [2, 1], [[0], [1]]), "request 0 is a prefill before a decode"),
        (lambda: _builder().build([1], [1, 1], [[0]]), "1, 2 and 1 entries"),
        (lambda: _builder().build([0], [1], [[0]]), r"query_lens\[0\] is 0"),
        (lambda: _builder().build([1.5], [2], [[0]]), "query_lens has .* float64"),
        (lambda: _builder().build([3], [2], [[0]]), r"seq_lens\[0\] is 2"),
        (lambda: _builder().build([1], [101], [range(7)]), "max_model_len, 100"),
        (lambda: _builder().build([1], torch.ones(1, device="meta"), [[0]]), "seq_lens is on meta"),
        (lambda: _builder().build([1, 1], [1, 17], [[0], [1]]), r"block_tables\[1\] is too short"),
        (lambda: _builder().build([1], [1], np.array([[20]])), "ids 0 to 19"),
        (lambda: _builder().build([1, 1], [3, 3], [[6], [6]]), "two new tokens in one slot of block 6"),
        (lambda: _builder(max_num_seqs=1).build([1, 1], [1, 1], [[0], [1]]), "max_num_seqs"),
        (lambda: _builder().build([3], [3], [[0]], num_input_tokens=2), "num_input_tokens is 2"),
        (lambda: _builder().build_static([2], [2], [[0]], batch_size=2), "2 new tokens"),
        (lambda: _builder().build_static([1, 1], [1, 1], [[0], [1]], batch_size=1), "batch_size is 1"),
    ],
)
def test_a_bad_batch_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
