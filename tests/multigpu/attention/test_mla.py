"""MLA with its heads split over two ranks."""

import pytest
import torch

from tests.attention.layers import YARN, rope_of, sequences, serve, small_mla, transformers_outputs
from tests.oracles import assert_near

LENGTHS = [33, 5, 20]


@torch.no_grad()
def _sharded_outputs(device, dtype, options):
    layer, inputs = small_mla(device, dtype, **options).shard_heads(), sequences(LENGTHS, device, dtype)
    assert (layer.num_heads, layer.kv_b_proj.weight.untyped_storage().size()) == (2, 2 * 22 * 24 * dtype.itemsize)
    outputs = serve(layer, inputs), torch.cat([layer(x[None])[0] for x in inputs])
    return [out.float().cpu().numpy() for out in outputs]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {"rope": rope_of(YARN), "bias": True}), (torch.bfloat16, {"q_lora_rank": None})],
    ids=["fp32", "bf16"],
)
def test_paged_and_dense_equal_transformers(run_ranks, dtype, options):
    expected = transformers_outputs(small_mla("cpu", dtype, **options), sequences(LENGTHS, "cpu", dtype))
    first, second = run_ranks(2, _sharded_outputs, dtype, options)
    for ours, theirs in zip(first, second, strict=True):
        assert (ours == theirs).all()
        assert_near(torch.from_numpy(ours), expected, dtype)


def _refusals(device):
    with pytest.raises(ValueError, match="num_heads is 3, expected a multiple of the group's 2 ranks"):
        small_mla(device, heads=3).shard_heads()
    layer = small_mla(device).shard_heads()
    with pytest.raises(ValueError, match="already split"):
        layer.shard_heads()
    with pytest.raises(RuntimeError, match="no backward"):
        layer(sequences([3], device)[0][None])


def test_every_rank_refuses_what_cannot_work(run_ranks):
    run_ranks(2, _refusals)
