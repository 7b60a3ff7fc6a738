"""A sort-based oracle for the sampler, rows to try it on, and seeds that steer a draw."""

import torch

from ep_moe.kernels import sample, sample_logits

VOCABULARIES = [7, 32000, 151936]


def kept_tokens(scores, k, p, temperature=None, min_p=0.0):
    """The ids that can be drawn, best first, and their chances. With a temperature, the scores are logits."""
    scores, p = scores.cpu().double(), torch.tensor(p, dtype=torch.float32).item()
    scores, ids = scores.sort(descending=True, stable=True)
    if p <= 0 or temperature == 0:
        return ids[:1], torch.ones(1, dtype=torch.float64)
    probs = scores if temperature is None else (scores / temperature).softmax(0)
    if 0 < k < len(ids):
        ids, probs = ids[:k], probs[:k] / probs[:k].sum()
    kept = (probs > 0) & (probs >= min_p * probs[0])
    if p < 1:
        kept[1:] &= probs.cumsum(0)[:-1] <= p
    return ids[kept], probs[kept] / probs[kept].sum()


def assert_drawn_from(drawn, ids, chances):
    """No stray token, every token that is all but sure to come, and a chi-square test."""
    counts = drawn.cpu().bincount(minlength=ids.max() + 1)[ids]
    expected = chances * len(drawn)
    assert counts.sum() == len(drawn), f"{set(drawn.tolist()) - set(ids.tolist())} should never be drawn"
    assert counts[expected >= 20].all()
    # Rare neighbours in rank share a bin, so that each expects at least 10 draws.
    bins = (expected.cumsum(0) - expected).clamp(max=len(drawn) - 40).div(20).floor().unique(return_inverse=True)[1]
    counts, expected = bins.bincount(counts.double()), bins.bincount(expected)
    if len(counts) > 1:
        statistic = ((counts - expected) ** 2 / expected).sum()
        assert torch.special.gammaincc(statistic.new_tensor((len(counts) - 1) / 2), statistic / 2) > 1e-4


def random_logits(vocab, seed=0):
    return 3 * torch.randn(vocab, generator=torch.Generator().manual_seed(seed))


def headed_logits(vocab):
    """A long tail under a dozen likely tokens, with ties among them, and with the first and last id."""
    logits = random_logits(vocab).clamp(max=7)
    head = torch.linspace(0, vocab - 1, min(12, vocab - 2)).long()
    logits[head] = logits.logsumexp(0) - 1.5 - torch.arange(len(head)) * 5 % 4 / 8
    return logits


def draw(scores, settings, seeds, device, **options):
    """One row for each seed. `settings`, each (k, p) or for logits (k, p, temperature, min_p), take turns."""
    seeds = torch.as_tensor(seeds).to(device)
    turn = torch.arange(len(seeds), device=device) % len(settings)
    k, p, *others = [torch.tensor(column, device=device)[turn] for column in zip(*settings, strict=True)]
    scores = scores.to(device).expand(len(seeds), -1)
    if not others:
        return sample(scores, k.int(), p.float(), seeds=seeds, **options)
    options |= {"temperature": others[0].float(), "min_p": others[1].float()}
    return sample_logits(scores, k.int(), p.float(), seeds=seeds, **options)[0]


def seed_giving(bits, index=0):
    """The seed whose random number `index` has these 64 bits at position 0: SplitMix64, run backwards."""

    def unmix(value):
        for shift, factor in ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1)):
            value = (value ^ value >> shift ^ value >> 2 * shift) * pow(factor, -1, 2**64) % 2**64
        return value

    step = 0x9E3779B97F4A7C15
    seed = unmix(unmix((unmix(bits) - (index + 1) * step) % 2**64)) - step
    return (seed + 2**63) % 2**64 - 2**63


HIGHEST = seed_giving(2**64 - 1)
