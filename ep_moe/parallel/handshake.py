"""The small exchange that opens a dispatch: how many rows will come, and whether the ranks can go on together.

It is the dispatch's only wait for the GPU. Every rank sees every rank's terms, so all reach the same verdict.
"""

import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe.kernels._checks import FLOAT_DTYPES
from ep_moe.parallel.exchange import Route

_DTYPES = (*FLOAT_DTYPES, torch.float64)


class Terms(NamedTuple):
    refused: int = 0  # this rank's input was bad, and it sends nothing more
    needs_grad: int = 0
    grad_enabled: int = 0
    hidden_size: int = 0
    top_k: int = 0
    dtype: int = 0
    placement: int = 0  # checksums
    layer: int = 0

    @classmethod
    def of(cls, x: Tensor, weights: Tensor, placement: int, layer: str) -> "Terms":
        enabled = torch.is_grad_enabled()
        needed = enabled and (x.requires_grad or weights.requires_grad)
        dtype = _DTYPES.index(x.dtype)
        return cls(0, needed, enabled, x.shape[1], weights.shape[1], dtype, placement, zlib.crc32(layer.encode()))


def shake_hands(group: dist.ProcessGroup | None, rows: Tensor, pairs: Tensor, terms: Terms) -> tuple[Route, int]:
    """Given the rows and pairs [ranks] that go to each rank, return the route and the number of pairs that arrive."""
    sent, arrived = _swap(group, torch.stack([rows, pairs], 1), terms)
    everyone = [Terms(*header[2:]) for header in arrived]
    _check_agreement(everyone)
    differentiable = any(theirs.needs_grad for theirs in everyone)
    route = Route(group, [header[0] for header in sent], [header[0] for header in arrived], differentiable)
    return route, sum(header[1] for header in arrived)


def refuse(group: dist.ProcessGroup | None, device: torch.device) -> None:
    """Take the place of `shake_hands` on a rank that cannot go on, so that the others raise instead of waiting."""
    _swap(group, torch.zeros(dist.get_world_size(group), 2, dtype=torch.int64, device=device), Terms(refused=1))


def _swap(group: dist.ProcessGroup | None, counts: Tensor, terms: Terms) -> list[list[list[int]]]:
    own_terms = torch.tensor(terms, device="cpu").to(counts.device, non_blocking=True)
    headers = torch.cat([counts, own_terms.expand(len(counts), -1)], 1).repeat(2, 1, 1)
    dist.all_to_all_single(headers[1], headers[0], group=group)
    return headers.tolist()


def _check_agreement(everyone: list[Terms]) -> None:
    if refused := [rank for rank, terms in enumerate(everyone) if terms.refused]:
        raise RuntimeError(f"rank {refused[0]} of the expert group refused its input: its own error names the cause")
    first = everyone[0]
    for rank, terms in enumerate(everyone):
        if terms.layer != first.layer:
            raise ValueError(f"ranks 0 and {rank} are in different layers: all must run the same ones in one order")
        if terms.placement != first.placement:
            raise ValueError(f"ranks 0 and {rank} disagree on the number of experts or on their placement")
        for name, ours, theirs in (
            ("hidden size", first.hidden_size, terms.hidden_size),
            ("top_k", first.top_k, terms.top_k),
            ("dtype", _DTYPES[first.dtype], _DTYPES[terms.dtype]),
        ):
            if ours != theirs:
                raise ValueError(f"the tokens' {name} is {ours} on rank 0 but {theirs} on rank {rank}")
        if terms.grad_enabled != first.grad_enabled:
            raise ValueError(f"only one of ranks 0 and {rank} has gradients enabled: the other would miss backward")
