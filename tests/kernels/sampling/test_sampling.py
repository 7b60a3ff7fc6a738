"""The interpreter is too slow for statistics, so there seeds steer single draws to the edge of the support."""

from dataclasses import replace

import pytest
import torch

from ep_moe.kernels import sample, sample_logits
from ep_moe.kernels.common.runtime import Gpu, backend, use_kernel
from ep_moe.kernels.sampling import operators, reference
from ep_moe.kernels.sampling.operators import plan_for
from tests.kernels.sampling.cases import (
    HIGHEST,
    VOCABULARIES,
    assert_drawn_from,
    draw,
    headed_logits,
    kept_tokens,
    random_logits,
    seed_giving,
)
from tests.oracles import assert_near

pytestmark = [pytest.mark.usefixtures("poisoned"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]

EIGHTHS = torch.tensor([1 / 8, 1 / 2, 1 / 4, 1 / 8])
ONLY_THE_TOP = [(0, 0.0), (0, 0.49), (1, 0.9), (2, 0.6)]
TWO_TO_ONE = [(2, 1.0), (0, 0.5), (0, 0.6)]


@pytest.fixture(autouse=True)
def _few_programs(device, monkeypatch):
    """The interpreter's time goes by programs, not by their size."""

    def two_tiles_a_row(*arguments):
        plan = plan_for(*arguments)
        return replace(plan, summarize_tile=plan.chunks // 2)

    if device.type == "cpu":
        monkeypatch.setattr(operators, "plan_for", two_tiles_a_row)
        monkeypatch.setattr(backend(), "gpu_of", lambda device: Gpu(multiprocessors=1))


def test_known_answers(device):
    assert (draw(EIGHTHS, ONLY_THE_TOP, range(2000), device) == 1).all()
    for drawn in draw(EIGHTHS, TWO_TO_ONE, range(9000), device).view(-1, 3).T:
        assert_drawn_from(drawn, torch.tensor([1, 2]), torch.tensor([2 / 3, 1 / 3], dtype=torch.float64))


def test_known_answers_at_the_edge(triton_device):
    assert draw(EIGHTHS, ONLY_THE_TOP, [HIGHEST] * 4, triton_device).tolist() == [1] * 4
    seeds = [HIGHEST, *[seed_giving(2**62 * 3, 1)] * 2]  # token 2 spans 5/8 to 7/8 of the row
    assert draw(EIGHTHS, TWO_TO_ONE, seeds, triton_device).tolist() == [2] * 3


@pytest.mark.parametrize("vocab", VOCABULARIES)
@pytest.mark.parametrize("form", ["probs", "logits"])
def test_support_and_frequencies_in_a_mixed_batch(device, vocab, form):
    if form == "probs":
        scores = headed_logits(vocab).softmax(0)
        narrow, wide = [(5, 1.0), (20, 0.5), (-1, 0.3), (3000, 0.4)], [(vocab, 0.9), (3000, 1.0)]
    else:
        scores = headed_logits(vocab).bfloat16()
        narrow, wide = [(5, 0.9, 0.7, 0.0), (0, 1.0, 1.0, 0.8), (3000, 0.9, 1.5, 0.9)], [(0, 0.8, 1.2, 0.0)]
    settings, each = narrow + wide, 50000 if device.type == "cuda" else 100
    columns = draw(scores, settings, torch.arange(each * len(settings)), device).view(each, -1).T
    for setting, drawn in zip(settings, columns, strict=True):
        ids, chances = kept_tokens(scores, *setting)
        assert_drawn_from(drawn, ids, chances)
        if setting in narrow:
            assert set(drawn.tolist()) == set(ids.tolist())


@pytest.mark.parametrize("vocab", VOCABULARIES)
def test_top_k_ends_at_the_oracles_last_token(any_device, vocab):
    logits = random_logits(vocab).half()  # has ties
    for scores, settings in [(logits.float().softmax(0), [(6, 1.0), (50, 0.9)]), (logits, [(5, 0.99, 2.0, 0.3)])]:
        drawn = draw(scores, settings, [HIGHEST] * len(settings), any_device)
        assert drawn.tolist() == [kept_tokens(scores, *setting)[0][-1] for setting in settings]


@pytest.mark.parametrize("vocab", VOCABULARIES[1:])
def test_top_p_accepts_the_oracles_last_token_and_not_the_next(triton_device, vocab):
    probs = random_logits(vocab).half().float().softmax(0)
    kept = kept_tokens(probs, 0, 0.9)[0]
    last, dropped = kept_tokens(probs, 0, 1.0)[0][len(kept) - 1 : len(kept) + 1]

    seeds, width = torch.arange(200000), plan_for(vocab, False, False).width
    edges = torch.nn.functional.pad(probs.double().cumsum(0), (1, 0))
    chunk = (torch.searchsorted(edges, reference.uniform(seeds, None, 0) * edges[-1]) - 1) // width
    start, end = edges[chunk * width], edges[(chunk * width + width).clamp(max=vocab)]
    proposed = torch.searchsorted(edges, start + reference.uniform(seeds, None, 1) * (end - start)) - 1
    drawn = draw(probs, [(0, 0.9)], [seeds[proposed == token][0] for token in (last, dropped)], triton_device)
    assert drawn[0] == last
    assert drawn[1].item() in kept.tolist()


def test_a_k_beyond_the_shortlist_keeps_exactly_k(any_device):
    """Top-p on the renormalised mass lets the second token in or not, by half the weight of the k-th."""
    probs = (random_logits(6000) / 3).round().exp() * 3e-5  # ties by the thousand
    probs[[5, 5000]] = torch.tensor([0.3, 0.29])
    best = probs.double().sort(descending=True).values[:3000]
    short, enough = [(3000, (best[0] / (best.sum() + sign * best[-1] / 2)).item()) for sign in (1, -1)]
    assert [kept_tokens(probs, *setting)[0].tolist() for setting in (short, enough)] == [[5], [5, 5000]]
    # For the kernels, the first draw after the proposals is steered into the chunk of token 5000.
    first = 2 * plan_for(6000, False, False).proposals
    edges = probs.double().where(probs > best[-1], 0).cumsum(0)
    steered = seed_giving(int(2**64 * ((edges[5000] - 0.145) / edges[-1]).item()), first)
    seed = steered if use_kernel(probs.to(any_device)) else HIGHEST
    assert draw(probs, [short, enough], [seed, seed], any_device).tolist() == [5, 5000]


def test_rows_whose_proposals_all_fail(triton_device):
    logits = random_logits(6000) / 30
    for scores, setting in [(logits.softmax(0), (0, 0.001)), (logits, (0, 1.0, 1.0, 0.95))]:
        kept = kept_tokens(scores, *setting)[0].tolist()
        assert 1 < len(kept) < 10
        assert draw(scores, [setting], [0], triton_device).item() in kept


@pytest.mark.parametrize("rows", [1, 8])
def test_ties_go_to_the_lower_id_at_any_batch_size(any_device, rows):
    logits = torch.tensor([3.0, 2, 2, 2, 0])
    assert draw(logits, [(2, 1.0, 1.0, 0.0)], [HIGHEST] * rows, any_device).tolist() == [1] * rows


def test_ties_across_chunks_and_between_the_zeros(any_device):
    logits = torch.zeros(320)
    logits[::2] = -0.0
    settings = [(0, 1.0, 0.0, 0.0), (0, -1.0, 1.0, 0.0), (10, 0.5, 1.0, 0.0), (300, 1.0, 1.0, 1.0)]
    assert draw(logits, settings, [HIGHEST] * 4, any_device).tolist() == [0, 0, 5, 299]


def test_bad_rows_are_flagged_and_spare_the_others(any_device):
    logits = torch.full((5, 1000), -torch.inf, device=any_device)
    logits[0], logits[2:, 7], logits[3, 999], logits[4, 500] = torch.nan, 0.0, torch.nan, torch.inf
    bad = [True, True, False, True, True]
    k, p = torch.tensor([0, 5, 5, 5, 0], device=any_device).int(), torch.full((5,), 0.9, device=any_device)
    ids, logprobs = sample_logits(logits, k, p)
    assert (ids.tolist(), logprobs.isnan().tolist(), logprobs[2]) == ([0, 0, 7, 0, 0], bad, 0)

    probs, flags = logits.exp(), torch.tensor(bad, device=any_device).logical_not()
    probs[3, 999] = -0.1
    assert sample(probs, k.flip(0).roll(2), p, bad_rows=flags).tolist() == [0, 0, 7, 0, 0]
    assert flags.tolist() == bad


def test_a_setting_out_of_range_makes_a_bad_row(any_device):
    nan, inf = torch.nan, torch.inf
    settings = torch.tensor([[nan, 1, 0], [1, -1, 0], [1, nan, 0], [1, inf, 0], [1, 1, 1.5], [1, 1e-45, 0]])
    p, temperature, min_p = settings.to(any_device).T
    ids, logprobs = sample_logits(
        EIGHTHS.to(p).expand(6, 4), p.new_zeros(6).int(), p, temperature=temperature, min_p=min_p
    )
    assert (ids.tolist(), logprobs.isnan().tolist()) == ([0] * 5 + [1], [True] * 5 + [False])


def test_extreme_random_bits_never_reach_a_masked_token(any_device):
    seeds = [seed_giving(bits, index) for bits in (0, 2**64 - 1) for index in (0, 1)]
    extremes = [reference.uniform(torch.tensor([seed]), None, index % 2).item() for index, seed in enumerate(seeds)]
    assert extremes == [2**-53] * 2 + [1 - 2**-53] * 2
    logits = torch.tensor([0, -torch.inf, -100])
    assert draw(logits, [(0, 1.0, 1.0, 0.0)], seeds, any_device).tolist() == [0] * 4
    assert draw(logits.flip(0), [(0, 1.0, 1.0, 0.0), (2, 1.0, 1.0, 0.0)], seeds[1:3], any_device).tolist() == [2, 2]


def test_a_seeded_row_ignores_its_batch(device):
    def at_seven(settings, seeds):
        positions = torch.full((len(seeds),), 7, device=device)
        return draw(torch.tensor([0.1, 0.4, 0.2, 0.3]), settings, seeds, device, positions=positions).tolist()

    alone = [at_seven([(0, 1.0)], [seed])[0] for seed in range(100)]
    twice = torch.arange(100).repeat_interleave(2)
    assert at_seven([(0, 1.0), (1, 1.0)], twice)[::2] == alone
    assert at_seven([(1, 1.0), (0, 1.0)], twice)[1::2] == alone


def test_positions_and_torchs_generator_give_fresh_draws(device):
    chances, ids = torch.tensor([0.4, 0.3, 0.2, 0.1]), torch.arange(4)
    by_position = draw(chances, [(0, 1.0)], [5] * 3000, device, positions=torch.arange(3000, device=device))
    assert_drawn_from(by_position, ids, chances.double())
    arguments = (chances.to(device).expand(3000, 4), by_position.new_zeros(3000), torch.ones(3000, device=device))
    torch.manual_seed(0)
    first, second = sample(*arguments), sample(*arguments)
    assert_drawn_from(first, ids, chances.double())
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(sample(*arguments), first)


def test_logprobs_come_before_temperature_and_filters_at_any_stride(any_device, dtype, monkeypatch):
    monkeypatch.setattr(operators, "_ROWS_AT_ONCE", 2)
    logits = (random_logits(900).view(300, 3) + 50).to(any_device, dtype).T.requires_grad_()
    k, p, temperature = torch.tensor([[0, 0.9, 2], [5, 1, 0.5], [0, 1, 0]], device=any_device).T
    ids, logprobs = sample_logits(logits, k.long(), p, temperature=temperature, seeds=k.long())
    assert (ids.dtype, logprobs.dtype, logprobs.requires_grad) == (torch.int64, torch.float32, False)
    assert ids[2] == logits[2].argmax()
    assert_near(logprobs, logits.double().log_softmax(1).gather(1, ids[:, None])[:, 0])


def test_no_rows_and_one_token(any_device):
    for rows in (0, 1):
        ones = torch.ones(rows, device=any_device)
        assert sample(ones[:, None], ones.int(), ones).tolist() == [0] * rows


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"probs": torch.ones(4)}, r"probs has shape \[4\], expected \[rows, vocabulary\]"),
        ({"probs": torch.ones(2, 4).half()}, "probs has dtype torch.float16, expected torch.float32"),
        ({"probs": torch.ones(2, 0)}, "the vocabulary of probs is 0, expected 1 to 4194304"),
        ({"probs": torch.ones(()).expand(2, 2**22 + 1)}, "the vocabulary of probs is 4194305"),
        ({"top_k": torch.ones(3).int()}, r"top_k has shape \[3\], expected \[2\]"),
        ({"top_k": torch.ones(2)}, "top_k has dtype torch.float32"),
        ({"top_p": torch.ones(2, 1)}, r"top_p has shape \[2, 1\]"),
        ({"top_p": torch.ones(2, device="meta")}, "top_p has device meta"),
        ({"seeds": torch.ones(2).int()}, "seeds has dtype torch.int32"),
        ({"positions": torch.ones(1).long()}, r"positions has shape \[1\]"),
        ({"bad_rows": torch.ones(4).bool()[::2]}, "bad_rows has stride 2"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        sample(**{"probs": torch.ones(2, 4), "top_k": torch.ones(2).int(), "top_p": torch.ones(2)} | change)


def test_bad_input_to_the_logits_form_is_named():
    k, p = torch.ones(2).int(), torch.ones(2)
    with pytest.raises(ValueError, match=r"logits has dtype torch\.int64"):
        sample_logits(torch.ones(2, 4).long(), k, p)
    with pytest.raises(TypeError, match="temperature is a float, expected a tensor"):
        sample_logits(torch.ones(2, 4), k, p, temperature=0.7)
