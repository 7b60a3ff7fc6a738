"""What only a GPU can show of the sampler: millions of draws, graphs, host syncs and offsets past 2³¹."""

import pytest
import torch

from ep_moe.kernels import sample, sample_logits
from ep_moe.kernels.sampling.operators import MAX_VOCAB
from tests.kernels.sampling.cases import VOCABULARIES, assert_drawn_from, draw, kept_tokens, random_logits
from tests.kernels.test_gpu import capture, no_host_sync
from tests.oracles import assert_near

pytestmark = pytest.mark.gpu
SETTINGS = [(50, 0.9), (0, 0.9), (0, 0.3), (1, 1.0), (3000, 0.95), (0, 1.0), (700, 1.0), (0, 0.0)]


def mixed_batch(rows, seed):
    generator = torch.Generator("cuda").manual_seed(seed)
    logits = 3 * torch.randn(rows, 151936, device="cuda", generator=generator)
    k, p = torch.tensor(SETTINGS, device="cuda")[(torch.arange(rows) + seed) % len(SETTINGS)].T
    return [logits.bfloat16(), logits.softmax(1), k.int(), p.contiguous(), torch.arange(rows, device="cuda") + seed]


def both_forms(logits, probs, k, p, seeds):
    return sample(probs, k, p, seeds=seeds), *sample_logits(logits, k, p, seeds=seeds)


@pytest.mark.parametrize("vocab", VOCABULARIES)
@pytest.mark.parametrize("form", ["probs", "logits"])
def test_wide_supports_are_drawn_in_full(vocab, form):
    scores = random_logits(vocab).bfloat16()  # the edges fall among ties
    settings = [(0, 0.9), (2000, 1.0), (50, 0.9), (0, 0.4)]
    if form == "probs":
        scores = scores.float().softmax(0)
    else:
        settings = [(*setting, 1.0, 0.0) for setting in settings]
    supports = [kept_tokens(scores, *setting) for setting in settings]
    # The rarest token of each is expected 20 times.
    draws = [max(10000, int(20 / chances[-1])) for _, chances in supports]
    for setting, (ids, chances), count in zip(settings, supports, draws, strict=True):
        drawn = draw(scores, [setting], torch.arange(count), "cuda")
        assert torch.equal(drawn.unique().cpu(), ids.sort().values)
        assert_drawn_from(drawn, ids, chances)


def test_a_row_ignores_its_batch_and_the_run():
    batch = mixed_batch(256, 0)
    with no_host_sync():
        together = both_forms(*batch)
        sample(*batch[1:4])
    for _ in range(19):
        assert all(map(torch.equal, both_forms(*batch), together))
    for rows in (1, 64):
        apart = [both_forms(*part) for part in zip(*(tensor.split(rows) for tensor in batch), strict=True)]
        assert all(map(torch.equal, map(torch.cat, zip(*apart, strict=True)), together))


def test_other_gpus_draw_the_same(change_gpu):
    batch = mixed_batch(16, 0)[1:]
    expected = sample(*batch[:3], seeds=batch[3])
    change_gpu(multiprocessors=3, has_pdl=False)
    assert torch.equal(sample(*batch[:3], seeds=batch[3]), expected)


@pytest.mark.parametrize("rows", [1, 16])
def test_a_graph_follows_new_inputs_and_survives_larger_calls(rows):
    batch = mixed_batch(rows, 0)
    graph, results = capture(lambda: both_forms(*batch))
    both_forms(*mixed_batch(300, 0))
    sentinels = [torch.full((2**power,), 7.0, device="cuda") for power in range(4, 22)]
    for seed in range(1, 9):
        for tensor, new in zip(batch, mixed_batch(rows, seed), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert all(map(torch.equal, results, both_forms(*batch)))
        assert results[0][0].item() in kept_tokens(batch[1][0], *SETTINGS[seed % len(SETTINGS)])[0]
        assert_near(results[2], batch[0].double().log_softmax(1).gather(1, results[1][:, None])[:, 0])
    assert all((sentinel == 7).all() for sentinel in sentinels)


def test_a_graph_without_seeds_draws_anew():
    batch = mixed_batch(64, 0)
    graph, ids = capture(lambda: sample(*batch[1:4]))
    graph.replay()
    first = ids.clone()
    graph.replay()
    assert not torch.equal(ids, first)


@pytest.mark.parametrize(("rows", "vocab"), [(8192, 2**18 + 64), (70000, 1000), (4, MAX_VOCAB)])
def test_offsets_past_two_to_the_31_many_rows_and_the_largest_vocabulary(rows, vocab):
    logits = torch.full((rows, vocab), -99.0, device="cuda", dtype=torch.bfloat16)
    row = torch.arange(rows, device="cuda")
    expected = vocab - 1 - row % 999
    logits[row, expected] = 0
    k, p = (row % 3).int(), torch.full((rows,), 0.9, device="cuda")
    assert torch.equal(sample_logits(logits, k, p)[0], expected)
