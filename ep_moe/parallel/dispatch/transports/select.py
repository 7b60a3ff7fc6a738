"""Chooses the transport of each dispatch. The layers of a model share one link."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe._utils.torch_compat import timeout_of
from ep_moe.kernels.comm.address import ReplicaTable
from ep_moe.parallel.dispatch import handshake
from ep_moe.parallel.dispatch.header import PEER_MEMORY_CHOICES, REFUSAL, Terms, check_agreement
from ep_moe.parallel.dispatch.transports import peer
from ep_moe.parallel.dispatch.transports.all_to_all import ExactTrip, PaddedTrip
from ep_moe.parallel.dispatch.transports.base import Trip
from ep_moe.parallel.dispatch.transports.peer_buffers import Channel, open_channel, raise_reported
from ep_moe.parallel.dispatch.transports.symmetric_memory import NoPeerMemoryError


class Link:
    def __init__(self, group: dist.ProcessGroup, settings: Terms, timeout: float | None) -> None:
        self._group, self._settings, self._timeout = group, settings, timeout
        self._demands_peers = PEER_MEMORY_CHOICES[settings.peer_memory]
        self._ways: dict[torch.device, Channel | str] = {}  # or why there is none
        self._promised: int | None = None

    @property
    def max_tokens(self) -> int:
        """0 for no limit."""
        return self._promised or self._settings.max_tokens

    @contextmanager
    def promising(self, max_tokens: int) -> Iterator[None]:
        """All ranks run this block with static shapes. They have agreed on everything, so no handshake is needed."""
        self._promised = max_tokens
        try:
            yield
        finally:
            self._promised = None

    def open(self, device: torch.device, terms: Terms | None = None) -> None:
        """The first call on a device waits for it and for all ranks, which must take the same transport."""
        if device in self._ways:
            return
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a dispatcher's first call cannot be captured in a CUDA graph: run it once before")
        handshake.agree(self._group, device, terms or self._settings)
        if self._timeout is None:
            self._timeout = timeout_of(self._group, device)
        try:
            with torch.cuda.device(device if device.type == "cuda" else -1):
                wanted = self._demands_peers is not False
                self._ways[device] = open_channel(self._group, device) if wanted else "peer_memory is False"
        except NoPeerMemoryError as error:
            self._do_without(device, str(error))

    def obstacle(self, device: torch.device) -> str | None:
        """Why an open link does not use peer memory."""
        way = self._ways[device]
        return way if isinstance(way, str) else way.obstacle

    def trip(
        self, terms: Terms, replicas: ReplicaTable, x: Tensor, ids: Tensor, weights: Tensor, parts: int, brief: bool
    ) -> Trip:
        """The tokens are one of so many equal `parts` of a batch. `brief` allows a `BriefPeerTrip`."""
        self.open(x.device, terms)
        if self._promised:  # the placement may change under a CUDA graph
            terms = terms._replace(placement=0)
        length = cdiv(self.max_tokens, parts)
        if (channel := self._channel(x.device)) is not None:
            if length:
                raise_reported(channel.report)
                lengths, differentiable = [length] * channel.ranks, bool(terms.grad_enabled and not terms.fp8)
            else:
                lengths, differentiable = self._meet(channel, terms, len(x))
            kind = peer.BriefPeerTrip if brief else peer.PeerTrip
            trip = kind(channel, terms, replicas, lengths, differentiable, self._seconds)
            try:
                trip.reserve(x, weights)
                return trip
            except NoPeerMemoryError as error:
                self._do_without(x.device, str(error))
                warnings.warn(f"dispatch goes on by all-to-all, without peer memory: {error}", stacklevel=2)
        if not length:
            return ExactTrip(self._group, terms, replicas, ids)
        if not self._promised:
            handshake.agree_on_device(self._group, x.device, terms)
        return PaddedTrip(self._group, terms, replicas, length)

    def refuse(self, device: torch.device) -> None:
        """Take the place of `trip` on a rank that cannot go on, so that the others do not wait for it."""
        if (channel := self._channel(device)) is None:
            if not self._promised:
                handshake.refuse(self._group, device)
        elif self.max_tokens:
            peer.refuse(channel, self._seconds)
        else:
            channel.hosts.all_gather((0, 0, *REFUSAL), self._seconds)

    @contextmanager
    def abandoning(self, device: torch.device) -> Iterator[None]:
        """If the block raises, a barrier stands in for those that its `BriefPeerTrip` still owes."""
        try:
            yield
        except Exception:
            if (channel := self._channel(device)) is not None:
                peer.refuse(channel, self._seconds)
            raise

    def check(self, *, wait: bool) -> None:
        for device, way in self._ways.items():
            if isinstance(way, Channel):
                if wait:
                    torch.get_device_module(device).synchronize(device)
                raise_reported(way.report)

    @property
    def _seconds(self) -> float:
        assert self._timeout is not None
        return self._timeout

    def _channel(self, device: torch.device) -> Channel | None:
        way = self._ways.get(device)
        return way if isinstance(way, Channel) and (way.obstacle is None or self._demands_peers) else None

    def _meet(self, channel: Channel, terms: Terms, tokens: int) -> tuple[list[int], bool]:
        """Every rank's tokens, and whether any needs a gradient. The hosts know both without their GPUs."""
        notes = channel.hosts.all_gather((tokens, channel.report, *terms), self._seconds)
        raise_reported(max(note[1] for note in notes))
        everyone = [Terms(*note[2:]) for note in notes]
        check_agreement(everyone)
        return [note[0] for note in notes], any(theirs.needs_grad for theirs in everyone)

    def _do_without(self, device: torch.device, obstacle: str) -> None:
        if self._demands_peers:
            raise ValueError(f"peer_memory is True, but {obstacle}")
        self._ways.setdefault(device, obstacle)
