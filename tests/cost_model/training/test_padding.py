"""The modelled passes of a family that cannot pack, against those that the trainer makes of real rows."""

import numpy as np
import pytest
import torch

from ep_moe.cost_model.training.job import Cluster, Job, Layout, Workload
from ep_moe.cost_model.training.memory import peak_memory
from ep_moe.cost_model.training.model import describe
from ep_moe.cost_model.training.padding import _quantiles, as_run, padded_step, quantiles_of
from ep_moe.cost_model.training.step_time import step_time
from ep_moe.trainer.data.packing import Batch, pack, unpack
from tests.tiny_models import tiny_config

ROW = 1024
LENGTHS = {
    "even": lambda draw: draw.integers(50, 750, 4000),
    "long tail": lambda draw: draw.lognormal(4.6, 1, 4000).clip(2, ROW).astype(int),
    "alike": lambda draw: draw.integers(90, 110, 4000),
}


def mean_step(lengths, batch_size, micro_batch_size, draw):
    rows, found = pack(np.arange(len(lengths)), lengths, ROW), []
    for _ in range(20):
        chosen = draw.choice(len(rows), batch_size, replace=False)
        positions = torch.cat([torch.arange(lengths[chunk]) for row in chosen for chunk in rows[row]])[None]
        passes = unpack([Batch(positions, positions, positions, torch.ones_like(positions))], micro_batch_size * ROW)
        found.append((len(passes), sum(each.ids.numel() for each in passes)))
    return np.mean(found, 0)


@pytest.mark.parametrize("kind", LENGTHS)
@pytest.mark.parametrize(("batch_size", "micro_batch_size"), [(16, 1), (16, 4), (32, 16)])
def test_passes_and_tokens_are_the_trainers(kind, batch_size, micro_batch_size):
    lengths = LENGTHS[kind](draw := np.random.default_rng(0))
    passes, tokens = mean_step(lengths, batch_size, micro_batch_size, draw)
    padded = padded_step(quantiles_of(lengths), batch_size * ROW, micro_batch_size * ROW)
    assert padded.passes == pytest.approx(passes, rel=0.1, abs=1)
    assert padded.tokens == pytest.approx(tokens, rel=0.1)


def test_a_row_with_one_long_document_counts_as_full():
    assert padded_step((700, 800), ROW, ROW)[:2] == (1, ROW)


def test_a_step_of_many_passes_has_little_padding():
    padded = padded_step((50, 750), 10**9 * ROW, 4 * ROW)
    assert 1 <= padded.tokens / (10**9 * ROW) < 1.01 and padded.tokens <= padded.passes * 4 * ROW


@pytest.mark.parametrize("typical", [50, 682, 683, 900, ROW - 1])
def test_the_assumed_lengths_fit_a_row_and_have_the_given_typical_one(typical):
    lengths = np.linspace(*_quantiles(Workload(ROW, 1, typical)), 10_001)
    assert 1 <= lengths.min() <= lengths.max() <= ROW
    assert lengths @ lengths / lengths.sum() == pytest.approx(typical, rel=1e-3)


def test_only_a_family_that_cannot_pack_pays_for_padding():
    job = Job(Workload(4096, 8, 1000), Cluster(2), Layout(micro_batch_size=4))
    packs = describe(tiny_config("qwen3_moe"), job.workload)
    pads = packs._replace(can_be_packed=False)
    whole_rows = job._replace(workload=Workload(4096, 8))
    assert as_run(packs, job) == (job, 1) and as_run(pads, whole_rows) == (whole_rows, 1)
    run, real = as_run(pads, job)
    assert (job.passes, run.passes) == (1, 2)
    assert run.passes * run.tokens * real == pytest.approx(job.tokens, rel=1e-3) and real < 0.8
    ours, theirs = step_time(pads, job), step_time(packs, job)
    assert ours.attention > theirs.attention and ours.loss == pytest.approx(theirs.loss, rel=1e-3)
    assert peak_memory(pads, job).total > peak_memory(packs, job).total  # the first pass's gradients stay
