"""The sampler for CPU tensors, by a sort. It has the kernels' distribution, but not their draws."""

import numpy
import torch
from torch import Tensor

from ep_moe.kernels.sampling.draws import MIX_A, MIX_B, STEP


def _mix(bits: numpy.ndarray) -> numpy.ndarray:
    bits = (bits ^ (bits >> 30)) * numpy.uint64(MIX_A.value)
    bits = (bits ^ (bits >> 27)) * numpy.uint64(MIX_B.value)
    return bits ^ (bits >> 31)


def uniform(seeds: Tensor, positions: Tensor | None, index: int = 0) -> Tensor:
    """Number `index` of each row's stream. NumPy has the unsigned arithmetic that torch lacks."""
    stream = _mix(seeds.numpy().astype(numpy.uint64) + numpy.uint64(STEP.value))
    if positions is not None:
        stream += positions.numpy().astype(numpy.uint64)
    bits = _mix(_mix(stream) + numpy.uint64((index + 1) * STEP.value % 2**64))
    return torch.from_numpy(((bits >> 12) + 0.5) * 2.0**-52)


def draw_tokens(
    ids: Tensor,
    logprobs: Tensor | None,
    bad_rows: Tensor | None,
    scores: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    temperature: Tensor | None,
    min_p: Tensor | None,
    seeds: Tensor,
    positions: Tensor | None,
) -> None:
    logits = logprobs is not None
    temperature = torch.ones_like(top_p) if temperature is None else temperature
    min_p = torch.zeros_like(top_p) if min_p is None else min_p
    nothing, top = -torch.inf if logits else 0.0, scores.amax(1)
    good = (scores.amin(1) >= nothing) & (top > nothing) & (top < torch.inf) & ~top_p.isnan()
    good &= (temperature >= 0) & (temperature < torch.inf) & (min_p >= 0) & (min_p <= 1)

    # Row by row, so that no sum depends on the batch.
    settings = [values.tolist() for values in (top_k, top_p, temperature, min_p, uniform(seeds, positions))]
    rows = zip(scores, good.tolist(), *settings, strict=True)
    drawn = [_draw(row.float().numpy(), logits, *rest) if ok else 0 for row, ok, *rest in rows]
    ids.copy_(ids.new_tensor(drawn))
    if bad_rows is not None:
        bad_rows.copy_(~good)
    if logprobs is not None:
        for row, token in enumerate(ids.tolist()):
            logprobs[row] = scores[row].log_softmax(0, dtype=torch.float32)[token]
        logprobs.masked_fill_(~good, torch.nan)


def _draw(scores: numpy.ndarray, logits: bool, k: int, p: float, temp: float, min_p: float, u: float) -> int:
    if p <= 0 or temp == 0:
        return int(scores.argmax())
    cut = 0 < k < len(scores)
    ranked = numpy.sort(numpy.partition(scores, -k)[-k:] if cut else scores)[::-1].astype(numpy.float64)
    weights = numpy.exp((ranked - ranked[0]) / temp) if logits else ranked
    running = weights.cumsum()
    kept = numpy.count_nonzero((weights > 0) & (weights >= min_p))
    if p < 1:
        kept = min(kept, 1 + running.searchsorted(p * running[-1] if cut or logits else p, "right"))
    rank = min(running.searchsorted(u * running[kept - 1], "right"), kept - 1)
    # Equal scores rank by id.
    return int(numpy.flatnonzero(scores == ranked[rank])[rank - numpy.count_nonzero(ranked > ranked[rank])])
