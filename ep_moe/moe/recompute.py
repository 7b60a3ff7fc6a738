"""Makes activation checkpointing repeat the routing of the forward pass.

Recomputation need not give the same bits, and a near-tie that flips changes how many rows each rank receives. So a
router keeps its choices while their backward pass can still come. Several may be waiting, as with two forward passes
under one loss, and the one that is being repeated is recognised by its input.
"""

import weakref
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from ep_moe._utils.torch_compat import in_reentrant_checkpoint, next_node_number, running_node_number

_MARK_COLUMNS = 4
# Reentrant checkpointing builds no graph whose end would tell when a choice can go, so the newest ones are kept.
_KEPT_WITHOUT_GRAPH = 8


@dataclass(eq=False)
class _Choice:
    mark: Tensor  # the first columns of the input
    ids: Tensor
    padding: Tensor | None
    moment: int  # autograd's count of nodes
    reentrant: bool


class Choices:
    def __init__(self) -> None:
        self._waiting: weakref.WeakSet[_Choice] = weakref.WeakSet()
        self._without_graph: deque[_Choice] = deque(maxlen=_KEPT_WITHOUT_GRAPH)

    def remember(self, tokens: Tensor, ids: Tensor, weights: Tensor, padding: Tensor | None) -> None:
        reentrant = in_reentrant_checkpoint()
        if not (reentrant or torch.is_grad_enabled()):
            return
        choice = _Choice(_mark(tokens), ids, padding, next_node_number(), reentrant)
        self._waiting.add(choice)
        if weights.grad_fn is None:
            self._without_graph.append(choice)
        else:
            weights.grad_fn.metadata["ep_moe"] = choice  # type: ignore[index]

    def recall(self, tokens: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The ids and padding of the forward pass on `tokens`. The ids are None or -1 if it is not known."""
        mark = _mark(tokens)
        choices = [choice for choice in self._waiting if choice.mark.shape == mark.shape]
        if not choices:
            return None, None
        if (now := running_node_number()) is not None:
            # For equal inputs: a reentrant checkpoint's node precedes its forward pass, and any other node follows.
            choices.sort(key=lambda choice: ((choice.moment > now) != choice.reentrant, abs(choice.moment - now)))
        # Decided on the device, so that the host does not wait.
        distance, best = (torch.stack([choice.mark for choice in choices]) - mark).abs().sum((1, 2)).min(0, True)
        known = distance <= 0.05 * mark.abs().sum() + 1e-4 * mark.numel()
        ids = torch.stack([choice.ids for choice in choices])[best][0].where(known, -1)
        if all(choice.padding is None for choice in choices):
            return ids, None
        nothing = mark.new_zeros(len(mark), 1, dtype=torch.bool)
        return ids, torch.stack([nothing if c.padding is None else c.padding for c in choices])[best][0] & known

    def __reduce__(self) -> tuple:
        return Choices, ()  # they belong to graphs, which are not copied


def _mark(tokens: Tensor) -> Tensor:
    return tokens.detach()[:, :_MARK_COLUMNS].float().nan_to_num(0, 0, 0)
