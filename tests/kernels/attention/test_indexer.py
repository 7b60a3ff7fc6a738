"""The indexer's operators against known answers and fp64 oracles."""

import math

import pytest
import torch

from ep_moe.kernels import expand_pools, index_scores, select_pools, update_pools
from ep_moe.kernels.attention.indexer import search
from ep_moe.kernels.attention.indexer.store import store_token_keys
from tests.attention import sparse_oracles as oracles
from tests.attention.oracles import turned
from tests.oracles import assert_near

pytestmark = pytest.mark.usefixtures("poisoned")


def pools_of(k, gates, chunks, ape, *norm):
    """Feed one sequence in chunks to a cache of one block, and return its keys and its tail."""
    keys, tail = k.new_full((1, 4, k.shape[1]), torch.nan), k.new_full((1, 2, *ape.shape), torch.nan)
    for slots in torch.arange(len(k), device=k.device).split(chunks):
        update_pools(keys, tail, k[slots], gates[slots], slots, ape, *norm)
    return keys[0], tail[0]


def test_eleven_tokens_make_two_pools_and_a_tail(any_device):
    t, d = torch.arange(11, device=any_device)[:, None], torch.arange(128, device=any_device)
    k, gates = 0.01 * t + 0.002 * (d % 19 - 9), -0.2 + 0.07 * t - 0.001 * (d % 23)
    keys, tail = pools_of(
        k, gates, [3, 8], (0.03 * t[:4] - 0.0005 * d).bfloat16().float(), 0.75 + 0.002 * d, 0.001 * d - 0.1
    )
    assert keys[:2, [0, 127]].flatten().tolist() == pytest.approx([-1.307992, 0.8189] * 2, abs=2e-5)
    assert keys[2:].isnan().all()
    assert torch.equal(tail[:, :3], torch.stack([k[8:], gates[8:]]))


def test_each_channel_has_its_own_softmax(any_device):
    k = torch.tensor([[1.0, -1]] + [[-1, 1]] * 3, device=any_device)
    gates = torch.zeros_like(k)
    gates[0, 0] = math.log(3)
    keys, _ = pools_of(k, gates, [4], 0 * k, k.new_ones(2), k.new_zeros(2))
    assert keys[0].tolist() == pytest.approx([0, 0.5], abs=2e-5)


@pytest.mark.parametrize("pool", [3, 4])
def test_pools_of_packed_requests_in_any_chunking(any_device, dtype, pool):
    torch.manual_seed(0)
    k, gates = torch.randn(2, 2, 13, 20).to(any_device, dtype)
    weights = torch.randn(pool, 20).to(k), *torch.randn(2, 20).to(k)
    keys, tail = k.new_full((6, 2, 20), torch.nan), k.new_full((6, 2, pool, 20), torch.nan)
    table, position = torch.tensor([[4, 0, 2], [1, 5, 3]], device=any_device), torch.arange(13, device=any_device)
    slots = table[:, position // (2 * pool)] * 2 * pool + position % (2 * pool)
    for first, second in zip(position.split([1, 1, 5, 6]), position.split([2, 9, 1, 1]), strict=True):
        packed = [
            torch.cat([part[0, first], part[1, second], -part.new_ones(1, *part.shape[2:])])
            for part in (k, gates, slots)
        ]
        update_pools(keys, tail, *packed, *weights)
    for request in range(2):
        stored = keys[table[request]].flatten(0, 1)
        assert_near(stored[: 13 // pool], oracles.pooled(k[request], gates[request], *weights))
        assert stored[13 // pool :].isnan().all()


@pytest.mark.parametrize("interleaved", [False, True])
def test_token_keys_and_queries_turn_their_first_channels(any_device, dtype, interleaved):
    torch.manual_seed(0)
    k, q, weight, bias = (torch.randn(shape).to(any_device, dtype) for shape in ((3, 20), (3, 5, 20), 20, 20))
    slots, positions = torch.tensor([[5, -1, 0], [100000, 0, 7]], device=any_device)
    normed, keys = oracles.layer_norm(k, weight, bias)[:, None], k.new_full((2, 4, 20), torch.nan)
    expected = [torch.cat([turned(x[..., :6], positions, interleaved=interleaved), x[..., 6:]], 2) for x in (normed, q)]
    turns = 10000.0 ** -(torch.arange(3, device=any_device).double() / 3) / (2 * math.pi)
    store_token_keys(keys, q, k, slots, weight, bias, 1e-6, positions, turns, 1.0, interleaved)
    assert_near(keys.view(8, 1, 20)[[5, 0]], expected[0][[0, 2]])
    assert keys.isnan().sum() == 6 * 20
    assert_near(q, expected[1])


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [0.5403, 0, 0.8415, 0]), (True, [0.5403, 0.8415, 0, 0])])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_the_rope_layout_is_the_indexers_own(any_device, interleaved, expected, dtype):
    x, one = torch.tensor([1.0, 0, 0, 0], device=any_device), torch.ones(1, dtype=torch.int32, device=any_device)
    x, expected = x.to(dtype), torch.tensor(expected).to(dtype).tolist()
    keys, q = x.new_zeros(1, 2, 4), x.clone().view(1, 1, 4)
    turns = x.new_tensor([1, 0.01], dtype=torch.float64) / (2 * math.pi)
    store_token_keys(keys, q, x[None], one, 0 * x, x, 1e-6, one, turns, 1.0, interleaved)
    assert keys[0, 1].tolist() + q[0, 0].tolist() == pytest.approx(2 * expected, abs=1e-4)


def test_scores_hide_the_pools_that_are_not_complete(any_device):
    t, h, j, d = (torch.arange(size, device=any_device) for size in (5, 2, 3, 128))
    q = 0.01 * (t[:, None, None] + 1) + 0.02 * h[:, None] + 0.0001 * d
    weights, keys = 0.25 + 0.1 * t[:, None] - 0.05 * h, 0.03 * (j[:, None] + 1) - 0.0002 * d
    scores = index_scores(q, weights, keys[:, None], j[None], t + 5, 1 / 8, pool_size=4, requests=0 * t)
    assert scores.isfinite().sum(1).tolist() == [1, 1, 1, 2, 2]
    assert scores[0].tolist() == pytest.approx([0.0029472, -math.inf, -math.inf], abs=1e-6)
    assert scores[4].tolist() == pytest.approx([0.0222726, 0.0618426, -math.inf], abs=1e-6)


def test_a_negative_product_adds_nothing(any_device):
    q, one = torch.tensor([[[1.0, 0], [-1, 0]]], device=any_device), torch.ones(1, 1, device=any_device).int()
    assert index_scores(q, q.new_ones(1, 2), 2 * q[:, :1], 0 * one, one[0], 1.0, pool_size=1).item() == 2


def assert_scores(case):
    scores, expected = index_scores(**case), oracles.scores(**case)
    assert torch.equal(scores == -torch.inf, expected == -torch.inf)
    assert_near(*(part.nan_to_num(torch.nan, neginf=0) for part in (scores, expected)), torch.float32)


@pytest.mark.parametrize("requests", [None, [2, 2, 0, 1, 1, 2]], ids=["decodes", "mixed"])
def test_random_scores(any_device, dtype, requests):
    assert_scores(oracles.scores_case([207, 210, 0, 2, 9, 100], requests, 5, 20, 3, 5, any_device, dtype))


def hard_rows(width, k):
    """Scores that take each way through the selection, and how many of each row are visible."""
    torch.manual_seed(0)
    noise, index = torch.randn(width), torch.arange(width)
    signed_zeros = 0 * noise - (index % 3 == 0).float()
    signed_zeros[index % 3 == 1] *= -1
    special = noise.where(index % (width // 3) != 1, torch.nan).where(index != 5, torch.inf)
    rows = [
        (noise, width), (noise, k + 1), (noise, k), (noise, 2), (noise, 0), (-noise.abs(), width - 1),
        (noise.round(), width), (signed_zeros, width), (special, width), (noise.where(index == 9, -torch.inf), width),
        (noise + 9 * (index % 256 < k - 1), width), (index.float(), width // 2),
    ]  # fmt: skip
    scores, counts = zip(*rows, strict=True)
    return torch.stack(scores).where(index < torch.tensor(counts)[:, None], torch.inf), counts


def assert_selection(width, k, device):
    scores, counts = hard_rows(width, k)
    chosen = select_pools(scores.to(device), 4 * torch.tensor(counts, device=device) + 3, k, pool_size=4)
    assert chosen.dtype == torch.int32
    assert chosen.tolist() == oracles.best(scores, counts, k)


def test_selection_takes_the_lower_pool_on_a_tie(any_device):
    assert_selection(400, 7, any_device)


def test_selection_from_fewer_pools_than_are_wanted(any_device):
    scores, lengths = torch.ones(1, 2, device=any_device), torch.tensor([2], device=any_device)
    assert select_pools(scores, lengths, 3, pool_size=1).tolist() == [[0, 1, -1]]


def test_expansion_and_its_tails(any_device):
    pools, lengths = torch.arange(511, -1, -1, device=any_device), torch.arange(2049, 2054, device=any_device)
    rows = expand_pools(pools.expand(5, -1), lengths, pool_size=4)
    assert rows[:, :2048].tolist() == [[4 * pool + i for pool in range(511, -1, -1) for i in range(4)]] * 5
    assert rows[:, 2048:].tolist() == [[2048, -1, -1], [2048, 2049, -1], [2048, 2049, 2050], [-1] * 3, [2052, -1, -1]]
    pools, lengths = pools.new_tensor([[-1, 1]]), lengths.new_tensor([7])
    assert expand_pools(pools, lengths, pool_size=3, tail=False).tolist() == [[-1, -1, -1, 3, 4, 5]]


def test_a_search_in_tiles_gives_the_slots_of_the_best_pools(any_device, monkeypatch):
    monkeypatch.setattr(search, "_SCORES_AT_ONCE", 64)
    lengths, requests = [43, 3, 30, 38, 39, 40, 0], [0, 1, 2, 3, 3, 3, 3]
    case = oracles.scores_case(lengths, requests, 16, 16, 2, 4, any_device, torch.float32)
    contexts = search.Contexts(case["block_table"], case["requests"], case["lengths"], 3)
    slots = search.search(case["q"], case["weights"], case["keys"], contexts, 6, 2, True)
    chosen, tables = oracles.best(oracles.scores(**case), [n // 2 for n in lengths], 3), case["block_table"].tolist()
    for row, pools, n, b in zip(slots.tolist(), chosen, lengths, requests, strict=True):
        positions = [2 * pool + i for pool in pools for i in range(2)] + [n - 1 if n % 2 else -1]
        assert row == [tables[b][p // 8] * 8 + p % 8 if p >= 0 else -1 for p in positions]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("weights", lambda weights: weights[:, :1]),
        ("keys", lambda keys: keys.half()),
        ("keys", lambda keys: keys.transpose(0, 1)),
        ("block_table", lambda table: table - 99),
        ("lengths", lambda lengths: lengths + 99),
        ("requests", lambda requests: requests + 1),
        ("pool_size", lambda size: 0),
    ],
)
def test_bad_arguments_of_the_scores_are_named(name, spoil):
    case = oracles.scores_case([9, 4], [0, 1], 2, 8, 2, 2, "cpu", torch.float32)
    with pytest.raises(ValueError, match=name):
        index_scores(**case | {name: spoil(case[name])})


def test_other_bad_arguments_are_named():
    k, lengths = torch.ones(17, 2), torch.tensor([7])
    with pytest.raises(ValueError, match="slots must be -1 to 15"):
        pools_of(k, k, [17], k[:4], k[0], k[0])
    with pytest.raises(ValueError, match="count is 8193"):
        select_pools(k[:1], lengths, 8193, pool_size=4)
    with pytest.raises(ValueError, match="pools must be below"):
        expand_pools(torch.tensor([[1]]), lengths, pool_size=4)
