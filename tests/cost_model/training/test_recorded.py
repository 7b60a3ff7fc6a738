"""The model against the steps that were measured on an H100."""

import pytest

from benchmarks.plan_accuracy import HEAD, recorded
from benchmarks.training_jobs import FITTED, HELD_OUT
from tests.cli.commands import ROOT


def check(comparison):
    assert comparison.gib() == pytest.approx(comparison.measured["peak_gib"], rel=0.1), comparison.name
    assert comparison.ms() == pytest.approx(comparison.measured["ms"], rel=0.15), comparison.name


def test_the_first_job_is_within_10_percent_in_memory_and_15_in_time():
    check(next(recorded("fitted")))


@pytest.mark.slow
@pytest.mark.parametrize("which", ["held-out", "fitted", "bench-train"])
def test_so_are_all_as_the_manual_shows(which):
    comparisons = list(recorded(which))
    for each in comparisons:
        check(each)
    table = "\n".join([HEAD, *(each.row() for each in comparisons)])
    assert table in (ROOT / "docs/reference/planning.md").read_text(encoding="utf-8")


def test_no_held_out_model_is_fitted_to():
    def models(jobs):
        return {repr(job.config | {"num_hidden_layers": 0}) for job in jobs.values()}

    assert len(models(HELD_OUT)) >= 5 and models(HELD_OUT).isdisjoint(models(FITTED))
