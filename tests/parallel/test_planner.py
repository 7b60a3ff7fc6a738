"""Plans are valid, repeatable and well balanced, and move few experts."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from ep_moe.parallel.placement.planner import keep_in_place, plan_placements
from ep_moe.parallel.placement.table import Placements


def busiest(layer, tokens):
    """Over the mean."""
    copies = Counter(itertools.chain(*layer))
    totals = [sum(tokens[expert] / copies[expert] for expert in held) for held in layer]
    return max(totals) * len(layer) / sum(totals) if any(totals) else 1


def mean_busiest(layers, load):
    return np.mean([busiest(layer, tokens) for layer, tokens in zip(layers, load, strict=True)])


def slot_counts(placements):
    return [[len(held) for held in layer] for layer in placements.layers]


def random_load(rng, layers, experts):
    """From nearly even to a few hot experts, and at times with idle ones."""
    load = rng.lognormal(3, rng.choice([0.1, 1, 3]), (layers, experts)).round()
    return load * (rng.random(load.shape) >= rng.choice([0, 0.5]))


def test_any_plan_has_the_slots_asked_for_and_repeats():
    rng = np.random.default_rng(0)
    for _ in range(120):
        experts, ranks, spare = rng.integers([1, 1, 0], [30, 10, 4]).tolist()
        load = random_load(rng, 2, experts)
        plan = plan_placements(load, ranks, spare_slots=spare)
        assert slot_counts(plan) == [[len(part) + spare for part in np.array_split(range(experts), ranks)]] * 2
        assert all(set(itertools.chain(*layer)) == set(range(experts)) for layer in plan.layers)
        assert plan.imbalance(load).mean().item() == pytest.approx(mean_busiest(plan.layers, load))
        assert plan_placements(torch.tensor(load).long(), ranks, spare_slots=spare) == plan
        assert plan_placements(load, ranks, current=plan) == plan


def test_from_any_placement_a_plan_keeps_the_slots_loses_nothing_and_settles():
    rng = np.random.default_rng(1)
    for _ in range(120):
        experts, ranks, copies = rng.integers([1, 1, 0], [30, 10, 12]).tolist()
        held = rng.permutation([*range(experts), *rng.integers(experts, size=copies)])
        cuts = np.sort(rng.integers(len(held) + 1, size=ranks - 1))  # some ranks have no slot
        current, load = Placements(experts, [np.split(held, cuts)]), random_load(rng, 1, experts)
        plan = plan_placements(load, ranks, current=current)
        assert slot_counts(plan) == slot_counts(current)
        assert plan == current or mean_busiest(plan.layers, load) < mean_busiest(current.layers, load)
        assert plan_placements(load, ranks, current=plan) == plan


def test_small_plans_are_near_the_best_of_all():
    rng = np.random.default_rng(2)
    splits = [
        [first, second, tuple(set(range(9)) - {*first, *second})]
        for first in itertools.combinations(range(9), 3)
        for second in itertools.combinations(set(range(9)) - set(first), 3)
        if first[0] == 0
    ]
    load = rng.lognormal(3, 0.7, (20, 9))
    best = [tokens[splits].sum(2).max(1).min() / tokens.sum() * 3 for tokens in load]
    excess = plan_placements(load, 3).imbalance(load).numpy() / best
    assert excess.max() < 1.03 and excess.mean() < 1.005


def test_a_hot_expert_gets_a_copy_on_every_rank():
    load = [[1, 1, 1, 1, 1, 1000, 1, 1]]
    assert all(held.count(5) == 1 for held in plan_placements(load, 4, spare_slots=1).layers[0])


def test_a_drift_in_the_load_moves_few_experts():
    rng = np.random.default_rng(3)
    load = rng.lognormal(5, 0.8, (4, 256))
    before = plan_placements(load, 16, spare_slots=1)
    load *= rng.lognormal(0, 0.15, load.shape)
    after = plan_placements(load, 16, spare_slots=1, current=before)
    assert mean_busiest(after.layers, load) < 1.015 < 1.05 < mean_busiest(before.layers, load)
    assert np.mean(np.array(after.layers) != np.array(before.layers)) < 0.12
    assert all(len(set(held)) == len(held) for layer in after.layers for held in layer)


def test_no_order_of_the_ranks_leaves_more_experts_in_place():
    rng = np.random.default_rng(4)
    for _ in range(60):
        planned, current = rng.integers(7, size=(2, 5, 4)).tolist()
        shared = [[(Counter(new) & Counter(old)).total() for old in current] for new in planned]
        most = np.array(shared)[list(itertools.permutations(range(5))), range(5)].sum(1).max()
        result = keep_in_place(planned, current)
        assert sorted(map(sorted, result)) == sorted(map(sorted, planned))
        assert np.sum(np.array(result) == current) == most


def test_a_plan_from_half_of_a_text_balances_granite_on_the_other_half():
    halves = json.loads((Path(__file__).parent / "fixtures/granite-load.json").read_text())["halves"]
    assert np.array_equal(np.sum(halves, 2), np.full((2, 24), 4096 * 8))
    for seen, unseen in itertools.permutations(halves):
        assert mean_busiest([np.arange(32).reshape(8, 4)] * 24, unseen) > 1.5
        assert mean_busiest(plan_placements(seen, 8, spare_slots=1).layers, unseen) <= 1.15


CURRENT = Placements(2, [[[0], [1]]])


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ([[1, float("nan")]], r"load\[0\]\[1\] is nan"),
        ([[float("inf"), 1]], r"load\[0\]\[0\] is inf"),
        ([[1, -1]], r"load\[0\]\[1\] is -1"),
        ([[1e308, 1e308]], r"load\[0\]\[0\] is 1e\+308"),
        ([1, 2], r"load has shape \[2\]"),
        ([[]], r"load has shape \[1, 0\]"),
        ([[1, 2], [3]], "load is no table of numbers"),
        (None, "load is no table of numbers"),
    ],
)
def test_a_bad_load_is_refused(load, message):
    for call in (CURRENT.imbalance, lambda load: plan_placements(load, 2)):
        with pytest.raises((TypeError, ValueError), match=message):
            call(load)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ranks": 0}, "ranks is 0"),
        ({"ranks": 10**9}, "ranks is 1000000000"),
        ({"ranks": 2.0}, "ranks is 2.0"),
        ({"spare_slots": -1}, "spare_slots is -1"),
        ({"current": [[[0], [1]]]}, "current is a list"),
        ({"current": CURRENT, "ranks": 3}, "ranks is 3, but current has 2"),
        ({"current": CURRENT, "spare_slots": 1}, "current has other numbers of slots"),
        ({"current": CURRENT, "load": [[1, 2, 3]]}, r"load has shape \[1, 3\], expected \[1, 2\]"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan_placements(**{"load": [[1, 2]], "ranks": 2} | arguments)
