"""Expert maps, permute and unpermute."""

import itertools
import random

import pytest
import torch

from ep_moe.kernels import moe_permute, moe_permute_unpermute_supported, moe_unpermute
from ep_moe.parallel import determine_expert_map
from tests.marks import slow_on_cpu
from tests.oracles import assert_all_near, assert_near, in_fp64, with_gradients

pytestmark = pytest.mark.usefixtures("poisoned")


def test_expert_maps():
    def owned(rank, strategy):
        count, expert_map, mask = determine_expert_map(4, rank, 10, strategy)
        assert (expert_map.dtype, mask) == (torch.int32, None)
        assert expert_map[expert_map >= 0].tolist() == list(range(count))
        return (expert_map >= 0).nonzero().flatten().tolist()

    assert [owned(rank, "linear") for rank in range(4)] == [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]
    assert [owned(rank, "round_robin") for rank in range(4)] == [[0, 4, 8], [1, 5, 9], [2, 6], [3, 7]]
    assert determine_expert_map(1, 0, 10) == (10, None, None)
    with pytest.raises(ValueError, match="expert_placement_strategy is 'random'"):
        determine_expert_map(2, 0, 10, "random")
    with pytest.raises(ValueError, match="ep_rank is 2, expected 0 to 1"):
        determine_expert_map(2, 2, 10)


def test_the_expert_mask_covers_shared_experts():
    count, expert_map, mask = determine_expert_map(2, 1, 4, num_fused_shared_experts=2, return_expert_mask=True)
    assert (count, expert_map.tolist(), mask.tolist()) == (2, [-1, -1, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1, 0])
    assert mask.dtype == torch.int32


@pytest.mark.parametrize(
    ("ids", "expert_map", "offsets", "inverse", "pairs"),
    [
        ([[0], [-1], [1], [4], [2]], [0, 1, -1, -1], [0, 1, 2], [0, 3, 1, 4, 2], [0, 2, 5, 5, 5]),
        ([[0]] * 5, [0, 1, -1, -1], [0, 5, 5], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]),
        ([[3, 0], [2, 1], [1, 3]], [-1, -1, 0, 1], [0, 1, 3], [1, 3, 0, 4, 5, 2], [2, 0, 5, 6, 6, 6]),
    ],
)
def test_known_answers(any_device, ids, expert_map, offsets, inverse, pairs):
    assert moe_permute_unpermute_supported() is True
    ids, expert_map = (torch.tensor(values, dtype=torch.int32, device=any_device) for values in (ids, expert_map))
    x = torch.arange(1.0, 3 * len(ids) + 1, device=any_device).view(-1, 3)
    rows, scale, *indices = moe_permute(x, None, ids, 4, 2, expert_map)
    assert scale is None
    assert [index.tolist() for index in indices] == [offsets, inverse, pairs]
    assert [index.dtype for index in indices] == [torch.int64, torch.int32, torch.int32]
    tokens = [pair // ids.shape[1] for pair in pairs[: offsets[-1]]]
    assert torch.equal(rows[: len(tokens)], x[tokens])

    rows[len(tokens) :] = torch.nan
    out = torch.empty_like(x)
    assert moe_unpermute(out, rows, torch.ones(ids.shape, device=any_device), indices[1], indices[0]) is None
    assert out.tolist() == [(x[token] * tokens.count(token)).tolist() for token in range(len(x))]


def sorted_by_definition(ids, experts, local, expert_map):
    def key(expert):
        if not 0 <= expert < experts:
            return 2 * experts
        return expert if expert_map is None else expert_map[expert] if expert_map[expert] >= 0 else experts + expert

    keys = [key(expert) for expert in ids]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    offsets = [0, *itertools.accumulate(keys.count(expert) for expert in range(local))]
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return [offsets, inverse, order[: offsets[-1]] + [len(keys)] * (len(keys) - offsets[-1])]


def check_random(tokens, hidden, experts, top_k, ranks, device, dtype):
    torch.manual_seed(tokens)
    x, weights = torch.randn(tokens, hidden).to(device, dtype), torch.rand(tokens, top_k).softmax(1).to(device)
    ids = torch.randint(-1, experts + 1, (tokens, top_k)).to(device)
    local, expert_map, _ = determine_expert_map(ranks, ranks // 2, experts, "round_robin")
    listed = None if expert_map is None else expert_map.tolist()
    expert_map = None if expert_map is None else expert_map.to(device)
    rows, _, offsets, inverse, pairs = moe_permute(x, None, ids, experts, local, expert_map)
    expected = sorted_by_definition(ids.flatten().tolist(), experts, local, listed)
    assert [offsets.tolist(), inverse.tolist(), pairs.tolist()] == expected
    valid = int(offsets[-1])
    assert torch.equal(rows[:valid], x[pairs[:valid] // top_k])

    rows[:valid] = torch.randn(valid, hidden, device=device)
    out = torch.empty_like(x)
    moe_unpermute(out, rows, weights, inverse, offsets)
    terms = rows.double()[inverse].where((inverse < valid)[:, None], 0).view(tokens, top_k, hidden)
    assert_near(out, (terms * weights[..., None]).sum(1))


@pytest.mark.parametrize("shape", [(0, 8, 4, 2, 2), (1, 1, 1, 1, 1), (13, 33, 12, 7, 2), (9, 2100, 20, 11, 3)], ids=str)
def test_any_sizes(any_device, dtype, shape):
    check_random(*shape, any_device, dtype)


@pytest.mark.parametrize(("experts", "ranks"), [slow_on_cpu(3, 1), (300, 4)])
def test_many_pairs(any_device, experts, ranks):
    check_random(70, 5, experts, 61, ranks, any_device, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 33, 1024, 5000])
def test_model_sizes(tokens):
    sizes = list(itertools.product([2048, 7168], [16, 64, 256], [2, 6, 8], [1, 4, 16]))
    for size in random.Random(tokens).sample(sizes, 6):
        check_random(tokens, *size, "cuda", torch.bfloat16)


def test_the_ranks_outputs_add_up(any_device):
    torch.manual_seed(0)
    x, weights = torch.randn(9, 6, device=any_device), torch.rand(9, 3, device=any_device)
    ids, outputs = torch.randint(7, (9, 3), device=any_device), x.new_empty(3, 9, 6)
    for rank, out in enumerate(outputs):
        local, expert_map, _ = determine_expert_map(3, rank, 7)
        rows, _, offsets, inverse, _ = moe_permute(x, None, ids, 7, local, expert_map.to(any_device))
        moe_unpermute(out, rows, weights, inverse, offsets)
    assert_near(outputs.sum(0), x.double() * weights.double().sum(1, keepdim=True))


def test_fp8_rows_and_their_scales(any_device):
    bits = torch.arange(256, dtype=torch.uint8, device=any_device).view(4, 64)  # NaN included
    ids = torch.tensor([[1], [-1], [0], [1]], device=any_device)
    scales = torch.arange(8.0, device=any_device).view(4, 2)
    rows, permuted, *_ = moe_permute(bits.view(torch.float8_e4m3fn), scales, ids, 2)
    assert rows.dtype == torch.float8_e4m3fn
    assert torch.equal(rows.view(torch.uint8)[:3], bits[[2, 0, 3]])
    assert torch.equal(permuted, scales[[2, 0, 3, 3]])
    for scale in (scales[0, 0], scales[0]):
        assert moe_permute(bits.float(), scale, ids, 2)[1] is scale


def test_any_strides(any_device):
    x = torch.arange(24.0, device=any_device).view(6, 4).T
    ids = torch.tensor([[1, 0, 1, 0], [0, 1, 2, 2]], device=any_device).T
    mine, out = torch.zeros(6, 8, device=any_device).T, torch.zeros(4, 12, device=any_device)
    rows, _, _, inverse, _ = moe_permute(x, None, ids, 3, permuted_hidden_states=mine)
    assert rows is mine
    assert torch.equal(rows, x[[0, 1, 3, 0, 1, 2, 2, 3]])
    moe_unpermute(out[:, ::2], rows, torch.ones(2, 4, device=any_device).T, inverse)
    assert torch.equal(out[:, ::2], 2 * x)
    assert not out[:, 1::2].any()


def test_gradients(any_device):
    torch.manual_seed(0)
    ids = torch.randint(-1, 4, (9, 3), device=any_device)
    case = {"x": torch.randn(9, 6), "weights": torch.rand(9, 3)}
    case = {name: tensor.to(any_device).requires_grad_() for name, tensor in case.items()}
    rows, _, offsets, inverse, _ = moe_permute(case["x"], None, ids, 4)
    out = torch.zeros(9, 6, device=any_device)
    moe_unpermute(out, 2 * rows, case["weights"], inverse, offsets)
    exact = in_fp64(case)
    expected = 2 * exact["x"] * (exact["weights"] * (ids >= 0)).sum(1, keepdim=True)
    assert_all_near(with_gradients(out, case), with_gradients(expected, exact), torch.float32)


def test_bad_input_is_named():
    x, ids = torch.zeros(3, 4), torch.zeros(3, 2, dtype=torch.int32)
    for arguments, message in [
        ((x, None, ids[:2], 4), r"topk_ids has shape \[2, 2\], expected \[3, top_k\]"),
        ((x, None, ids.short(), 4), "topk_ids has dtype torch.int16"),
        ((x, None, ids, 4, 5), "n_local_expert is 5, expected 0 to 4"),
        ((x, None, ids, 4, 2, ids[0]), "the length of expert_map is 2, expected at least 4"),
        ((x, None, ids, 4, -1, None, x), r"permuted_hidden_states has shape \[3, 4\], expected \[6, 4\]"),
        ((x, x[:2], ids, 4), "a1q_scale has shape"),
        ((x, None, ids, 10**5), "the limit on experts"),
    ]:
        with pytest.raises(ValueError, match=message):
            moe_permute(*arguments)
    with pytest.raises(ValueError, match=r"permuted_hidden_states has dtype torch\.float16"):
        moe_unpermute(x, torch.zeros(6, 4).half(), ids.float(), ids.flatten())
    with pytest.raises(ValueError, match="the number of permuted rows is 5, expected at least 6"):
        moe_unpermute(x, torch.zeros(5, 4), ids.float(), ids.flatten())
