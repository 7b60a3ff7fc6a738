"""Sources mixed by weight."""

import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest

from ep_moe.trainer.data.mixing import Mixture, draw, shares_of
from ep_moe.trainer.data.sources import parse_source
from tests.trainer.data.reading import read, write_jsonl


@pytest.mark.parametrize("seed", range(6))
def test_every_stretch_has_the_shares_and_no_turn_is_missed(seed):
    rng = random.Random(seed)
    weights = [rng.choice([1, 1, 2, 7, 300]) for _ in range(2 + seed)]
    shares, start = [Fraction(weight, sum(weights)) for weight in weights], [0, 10**12][seed % 2]
    drawn = [draw(shares, index) for index in range(start, start + 200)]
    for source, share in enumerate(shares):
        turns = [turn for own, turn in drawn if own == source]
        first = turns[0] if start and turns else 0
        assert turns == list(range(first, first + len(turns)))
        assert abs(len(turns) - 200 * share) <= 1 + share * len(shares)


def test_a_small_source_repeats_and_a_large_one_is_not_used_up(tmp_path):
    small = write_jsonl(tmp_path / "small", [{"input_ids": [token] * 5} for token in range(3)])
    large = write_jsonl(tmp_path / "large", [{"input_ids": [token] * 3} for token in range(100, 140)])
    sources = [parse_source(f"{small},weight=0.3"), parse_source(f"{large},weight=0.1")]
    corpus = read(tmp_path, small, large, seq_len=4)
    mixture = Mixture(corpus, np.arange(43), sources, 4, seed=0)
    seen = Counter(mixture.batch(map(mixture.shuffled, range(40))).ids.flatten().tolist())
    assert len(mixture) == 3 + 20
    assert [seen.pop(token) for token in range(3)] == [40, 40, 40]
    assert list(seen.values()) == [2] * 20
    with pytest.raises(ValueError, match="small cannot get its weight, as all of it is held out"):
        Mixture(corpus, np.arange(3, 43), sources, 4, seed=0)


def test_weights_go_on_all_sources_or_none():
    with pytest.raises(ValueError, match="b has no weight"):
        shares_of([parse_source("a,weight=2"), parse_source("b")])
