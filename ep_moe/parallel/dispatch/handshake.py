"""The small all-to-all that opens a dispatch: how many rows will come, and whether the ranks can go on together."""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.checks import check_values
from ep_moe.parallel.dispatch.header import REFUSAL, Terms, check_agreement


class Counts(NamedTuple):
    sent: list[int]  # rows for each rank
    received: list[int]
    pairs: int  # that arrive
    needs_grad: bool  # on any rank


def shake_hands(group: dist.ProcessGroup, counts: Tensor, terms: Terms) -> Counts:
    """`counts` [ranks, 2] are the rows and pairs that go to each rank. The host waits for the device."""
    sent, arrived = _swap(group, torch.cat([counts, _upload(terms, counts.device).expand(len(counts), -1)], 1)).tolist()
    everyone = [Terms(*header[2:]) for header in arrived]
    check_agreement(everyone)
    rows, pairs = [header[0] for header in arrived], sum(header[1] for header in arrived)
    return Counts([header[0] for header in sent], rows, pairs, any(theirs.needs_grad for theirs in everyone))


def agree(group: dist.ProcessGroup, device: torch.device, terms: Terms) -> None:
    """`shake_hands` without counts."""
    shake_hands(group, torch.zeros(group.size(), 2, dtype=torch.int64, device=device), terms)


def agree_on_device(group: dist.ProcessGroup, device: torch.device, terms: Terms) -> None:
    """`agree` with no wait for a GPU, where a disagreement is a device-side assertion."""
    if device.type != "cuda":
        agree(group, device, terms)
        return
    sent, arrived = _swap(group, _kept_headers(terms._replace(needs_grad=0), group.size(), device))
    check_values((sent == arrived).all(), "a rank refused its input, or differs in layer, shape, dtype or grad mode")


def refuse(group: dist.ProcessGroup, device: torch.device) -> None:
    """Take the place of any handshake on a rank that cannot go on, so that the others raise instead of waiting."""
    _swap(group, _kept_headers(REFUSAL, group.size(), device)).tolist()


@functools.cache  # a CUDA graph cannot upload them
def _kept_headers(terms: Terms, ranks: int, device: torch.device) -> Tensor:
    return _upload((0, 0, *terms), device).expand(ranks, -1)


def _upload(values: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def _swap(group: dist.ProcessGroup, headers: Tensor) -> Tensor:
    """[2, ranks, ·]: what was sent to each rank, and what came from it."""
    both = headers.repeat(2, 1, 1)
    dist.all_to_all_single(both[1], both[0], group=group)
    return both
