"""A layer's spare slots: whether a call borrows experts into them, and over which transport."""

import copy
import math
import warnings
from typing import NamedTuple, Self

from torch import Tensor

from ep_moe.kernels.routing.spare_plan import Plan
from ep_moe.moe.borrowed import ExpertTensors
from ep_moe.parallel import Dispatcher
from ep_moe.parallel.dispatch.spare_slots import ByAllToAll, OverPeerMemory, SpareTransfers
from ep_moe.parallel.dispatch.transports.base import TransportUnavailableError
from ep_moe.parallel.dispatch.transports.peer import PeerTransport
from ep_moe.parallel.placement.layer import Placement

MAX_SLOTS = 16
DEFAULT_SLOTS = 2

# An H100 with NVLink, taken low, since one owner may lend to several ranks.
_FLOPS, _LINK_BYTES = 550e12, 150e9  # in a second
_KERNEL_SECONDS = 0.3e-3  # the plan, the barriers and the launches for the copies, forward and backward
_HOST_SECONDS = 4e-3  # experts that take less wait for the host, and more launches would only slow them
_MEMORY_FRACTION = 1 / 64  # of the card


class ExpertSize(NamedTuple):
    parameters: int
    bytes: int
    trained_bytes: int


def imbalance(ranks: int, owned: int) -> float:
    """The busiest rank's load over the mean, to expect of a trained model with `owned` experts on each rank.

    The experts' loads vary independently, as much as those of Granite 3.1 do.
    """
    return 1 + 0.85 * math.sqrt(math.log(ranks) * (1 - 1 / ranks) / owned)


def borrowing_pays(ranks: int, owned: int, expert: ExpertSize, pairs: float, card_bytes: int) -> bool:
    """Whether `DEFAULT_SLOTS` over peer memory save twice their cost, for ranks that get `pairs` on average."""
    passes = 3 if 2 * expert.trained_bytes > expert.bytes else 2  # frozen matrices need no gradient
    seconds = 2 * passes * expert.parameters * pairs / _FLOPS
    moved = DEFAULT_SLOTS * (2 * expert.bytes + expert.trained_bytes)
    memory = DEFAULT_SLOTS * (expert.bytes + 2 * expert.trained_bytes)
    gains = (imbalance(ranks, owned) - 1) * seconds > 2 * (moved / _LINK_BYTES + _KERNEL_SECONDS)
    return gains and seconds > _HOST_SECONDS and memory <= card_bytes * _MEMORY_FRACTION


class SpareSlots:
    def __init__(self, dispatcher: Dispatcher, slots: int | None, card_bytes: int) -> None:
        """For experts in equal, consecutive runs. With `slots` None, each call uses them only where that pays."""
        self._plain, self._always, self._slots = dispatcher, slots is not None, slots or DEFAULT_SLOTS
        self._owned, ranks, self._card_bytes = len(dispatcher.local_experts), dispatcher.world, card_bytes
        self._lacks_memory = False
        self.dispatcher = copy.copy(dispatcher)  # whose ids are those of a `Plan`
        self.dispatcher.placement = Placement(ranks * (self._owned + self._slots), ranks)

    def plan(
        self, own: ExpertTensors, parameters: int, x: Tensor, ids: Tensor, weights: Tensor
    ) -> tuple[SpareTransfers, Plan] | None:
        """All ranks get None, or all get the plan for their tokens. An expert has this many `parameters`."""
        transport, header = self._plain.transport_for(x, ids, weights)
        # With static shapes the ranks know only `max_tokens`, which is far too many for a step of `generate`.
        knows_size = header.grad_enabled or not header.max_tokens
        if not (self._always or (isinstance(transport, PeerTransport) and knows_size and not self._lacks_memory)):
            return None
        ranks, transfers = self._plain.world, None
        tokens = transport.agree(header, len(x), static=bool(header.max_tokens))
        if isinstance(transport, PeerTransport):
            pairs = ids.shape[1] * (header.max_tokens if tokens is None else tokens / ranks)
            size = ExpertSize(parameters, *(sum(t[0].nbytes for t in some) for some in (own.present, own.trained)))
            if not (self._always or borrowing_pays(ranks, self._owned, size, pairs, self._card_bytes)):
                return None
            transfers = OverPeerMemory(*transport.memory, header.checksum, self._owned, self._slots, not self._always)
            try:
                transfers.reserve(own.present, own.trained)
            except TransportUnavailableError as error:
                if not self._always:
                    warnings.warn(f"training goes on without spare slots: {error}", stacklevel=2)
                    self._lacks_memory = True
                    return None
                warnings.warn(f"dispatch and spare slots go on by all-to-all: {error}", stacklevel=2)
                transfers = None
        chosen = transfers or ByAllToAll(transport.group, self._owned, self._slots)
        return chosen, chosen.plan(ids)

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # as its dispatcher
