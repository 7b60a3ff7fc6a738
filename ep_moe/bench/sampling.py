"""`sample` and `sample_logits` beside peers, plain PyTorch and one read of the probabilities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from ep_moe.bench import measure
from ep_moe.bench.peers import PeerTimes, try_each
from ep_moe.kernels import sample, sample_logits

_SEED_SETS = 8  # the time of rejection sampling depends on the draws


@dataclass
class Result:
    us: float  # the mean over the sets of seeds
    slowest_us: float  # the slowest set
    eager_us: float
    logits_us: float  # `sample_logits` on bf16
    torch_us: float
    floor_us: float
    peers: PeerTimes


def run_case(batch: int, vocab: int, k: int, p: float, device: torch.device, peers: Sequence[str] = ()) -> Result:
    logits = 3 * torch.randn(batch, vocab, device=device, generator=torch.Generator(device).manual_seed(0))
    probs, logits = logits.softmax(1), logits.bfloat16()
    top_k, top_p = torch.full((batch,), k, device=device), torch.full((batch,), p, device=device)
    temperature, seeds = torch.ones_like(top_p), torch.arange(batch, device=device)

    def from_probs() -> Tensor:
        return sample(probs, top_k, top_p, seeds=seeds)

    def from_logits() -> Tensor:
        return sample_logits(logits, top_k, top_p, temperature=temperature, seeds=seeds)[0]

    def times(who: str, call: Callable[[], Tensor], exact: Tensor) -> list[float]:
        replay, drawn, results = measure.graphed(call), [], []
        for _ in range(_SEED_SETS):
            seeds.add_(batch)
            drawn.append(replay().to(torch.int64, copy=True))
            results.append(measure.microseconds(replay, 10))
        _check(who, torch.stack(drawn, 1), exact, k, p)
        return results

    def peer_us(adapter: Any) -> float:
        return mean(times("it", adapter.sample(probs, top_k, top_p, seeds), probs.double()))

    ours = times("sample", from_probs, probs.double())
    return Result(
        us=mean(ours),
        slowest_us=max(ours),
        eager_us=measure.microseconds(from_probs, 10),
        logits_us=mean(times("sample_logits", from_logits, logits.double().softmax(1))),
        torch_us=mean(times("PyTorch", lambda: _plain(probs, k, p), probs.double())),
        floor_us=probs.nbytes / measure.read_bytes_per_us(),
        peers=try_each(peers, "sampling", peer_us),
    )


def _plain(probs: Tensor, k: int, p: float) -> Tensor:
    if 0 < k < probs.shape[1]:
        ranked, ids = probs.topk(k)
        ranked = ranked / ranked.sum(1, keepdim=True)
    else:
        ranked, ids = probs.sort(descending=True)
    kept = ranked * (ranked.cumsum(1) - ranked <= p)
    return ids.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(1, keepdim=True))[:, 0]


def _check(who: str, drawn: Tensor, probs: Tensor, k: int, p: float) -> None:
    """Draws [B, N] must lie in the support, and on average half way through its mass."""
    ranked, ids = probs.sort(descending=True, stable=True)
    if 0 < k < probs.shape[1]:
        ranked[:, k:] = 0
        ranked /= ranked.sum(1, keepdim=True)
    kept = ranked * (ranked.cumsum(1) - ranked <= p + 1e-6)  # the others round in fp32
    rank = ids.argsort().gather(1, drawn)
    if not kept.gather(1, rank).all():
        raise measure.WrongResultError(f"{who} drew a token that top-k and top-p drop")
    depth = ((kept.cumsum(1) - kept / 2) / kept.sum(1, keepdim=True)).gather(1, rank).mean().item()
    if abs(depth - 0.5) > 5 * (12 * drawn.numel()) ** -0.5:  # five standard deviations
        raise measure.WrongResultError(f"{who} draws {depth:.0%} of the way through the mass, expected 50%")
