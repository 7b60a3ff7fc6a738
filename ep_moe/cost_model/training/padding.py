"""The passes of a family that cannot pack its documents, which the trainer runs as padded rows.

It follows `unpack` in trainer/data/packing.py: a rank sorts its step's documents by length, and each pass takes as many
as fit a micro-batch when all are as long as its first. Here the documents have the lengths to expect at their places.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ep_moe.cost_model.training.job import Job, Workload
from ep_moe.cost_model.training.model import Model

_QUANTILES = 257
_MOST_MICRO_BATCHES = 256  # that are followed one by one. With more, the padding hardly falls.


class Padded(NamedTuple):
    """Of one rank's step, or with `cp_size` of one group's."""

    passes: int
    tokens: float  # with the padding
    length: float  # of the row that the mean token is in


def quantiles_of(lengths: np.ndarray) -> tuple[float, ...]:
    return tuple(np.quantile(lengths, np.linspace(0, 1, _QUANTILES)).tolist())


def pads(model: Model, job: Job) -> bool:
    return job.workload.packed_length is not None and not model.can_be_packed


def as_run(model: Model, job: Job) -> tuple[Job, float]:
    """A job whose passes are all like this one's mean pass, and the fraction of its tokens that are real."""
    if not pads(model, job):
        return job, 1
    work, layout, groups = job.workload, job.layout, job.cluster.gpus // job.layout.cp_size
    real = work.batch_size * work.seq_len / groups
    padded = padded_step(_quantiles(work), real, layout.micro_batch_size * work.seq_len)
    sizes = {"seq_len": round(padded.tokens / padded.passes), "batch_size": padded.passes * groups}
    work = work._replace(document_length=round(padded.length), **sizes)  # type: ignore[arg-type]
    return Job(work, job.cluster, layout._replace(micro_batch_size=1)), real / padded.tokens


def _quantiles(work: Workload) -> tuple[float, ...]:
    """Without the data, lengths spread evenly around `document_length`, as widely as a row allows."""
    if work.document_quantiles:
        return work.document_quantiles
    typical = work.packed_length or work.seq_len
    longest = min(1.5 * typical, work.seq_len)
    # It solves Σ length² / Σ length = typical, and is 0 unless the row has cut `longest`.
    shortest = (1.5 * typical - longest + ((1.5 * typical - longest) * (1.5 * typical + 3 * longest)) ** 0.5) / 2
    return max(shortest, 1), longest


@functools.cache
def padded_step(quantiles: tuple[float, ...], tokens: float, max_tokens: int) -> Padded:
    """For so many real `tokens`, in passes of at most `max_tokens`."""
    if (parts := math.ceil(tokens / max_tokens / _MOST_MICRO_BATCHES)) > 1:
        part = padded_step(quantiles, tokens / parts, max_tokens)
        return Padded(parts * part.passes, parts * part.tokens, part.length)
    places, lengths = np.linspace(0, 1, len(quantiles)), np.array(quantiles[::-1])
    documents = max(round(tokens / (lengths[1:] + lengths[:-1]).mean() * 2), 1)
    done, passes, total, squares = 0, 0, 0.0, 0.0
    while done < documents:
        length = float(np.interp((done + 1) / (documents + 1), places, lengths))
        rows = min(int(max_tokens // length), documents - done)
        done, passes, total, squares = done + rows, passes + 1, total + rows * length, squares + rows * length**2
    return Padded(passes, max(total, tokens), squares / total)  # a few whole documents may fall short
