"""Whose memory each of the Engine's weights is in, and which of them have lost their values in a sleep.

A weight goes by its path in the `Decoder`, its target. Every write goes through `own`, so none reaches a trainer.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.engine.memory import ReleasableMemory
from ep_moe.models.decoder import Decoder
from ep_moe.models.loading.loader import allocate, dtype_for, replace_tensor
from ep_moe.models.loading.weight_map import WeightSlice, is_adapter


class Weights:
    """If it `shares`, it uses a trainer's frozen tensors where it can. Experts that move every few steps are copied."""

    def __init__(
        self,
        model: Decoder,
        device: torch.device,
        dtype: torch.dtype,
        *,
        fp8_activations: bool = True,
        shares: bool = False,
        experts_move: bool = False,
    ) -> None:
        self.model, self.device, self.dtype, self.fp8_activations = model, device, dtype, fp8_activations
        self.shares, self.shares_experts = shares, shares and not experts_move
        self.have_moved = False  # or changed their form, since the CUDA graphs were captured
        self.fingerprints: dict[str, int] = {}  # of the frozen shards that the last update copied, by their names
        self.factors: dict[str, Any] = {}  # where each factor of the adapters goes, by its name in the trainer
        self.under_peft: set[str] = set()  # the targets into which the trainer may merge its adapters for a while
        self.merged: set[tuple[str, int | None]] = set()  # the target and first row of each merge that we made
        self._owners: dict[str, nn.Module] = {}  # by their paths, which take long to follow
        self._shared: dict[str, int] = {}  # each with the address that the graphs hold
        self._lost: dict[str, Tensor] = {}  # for each target that lacks values: which rows do, of which experts
        self._memory = ReleasableMemory(device)
        self._on_host: list[tuple[Tensor, Tensor]] = []

    def __getitem__(self, target: str) -> Tensor:
        path, _, kind = target.rpartition(".")
        if path not in self._owners:
            self._owners[path] = self.model.get_submodule(path)
        return getattr(self._owners[path], kind)

    def is_shared(self, target: str) -> bool:
        return target in self._shared

    def shares_equal(self, piece: WeightSlice, part: Tensor, is_base: bool = False) -> bool:
        """Whether the slice is shared and has these values already, so that writing them would only make a copy.

        Under PEFT only a base's values last: the trainer takes a merged adapter out again once it has sent the matrix.
        """
        if piece.target not in self._shared or (piece.target in self.under_peft and not is_base):
            return False
        target, part = self[piece.target], part.mT if piece.transposed else part
        views = [target[:, piece.rows]] if piece.experts else [view for view, _ in piece.views(target)]
        return all(is_same_memory(view, part) or torch.equal(view, part.to(view)) for view in views)

    def can_share(self, target: str, tensor: Tensor) -> bool:
        dtype = torch.uint8 if self[target].dtype == torch.uint8 else dtype_for(target, self.dtype)
        return (tensor.dtype, tensor.device, tensor.shape) == (dtype, self.device, self[target].shape)

    def share(self, target: str, tensor: Tensor) -> None:
        if not is_same_memory(self[target], tensor):
            replace_tensor(self.model, target, tensor)
            self.have_moved = True
        self.have_moved |= self._shared.get(target) != tensor.data_ptr()
        self._shared[target] = tensor.data_ptr()

    def follow_shared(self) -> None:
        """A trainer may offload a tensor by resizing its storage, which then comes back at another address."""
        for target in self._shared:
            if not self[target].untyped_storage().nbytes():
                raise RuntimeError(f"the trainer has freed {target}, which the Engine shares: load it back first")
            self.share(target, self[target])

    def own(self, target: str) -> Tensor:
        """The weight, to write to. If it was shared, it is now a copy."""
        if (tensor := self[target]).is_meta:
            allocate(self.model, target, self.device, torch.uint8 if tensor.dtype == torch.uint8 else self.dtype)
        elif target in self._shared:
            replace_tensor(self.model, target, tensor.detach().clone(memory_format=torch.contiguous_format))
        self._shared.pop(target, None)
        self.have_moved |= self[target] is not tensor
        return self[target]

    def own_all_in(self, path: str) -> None:
        for target in [target for target in self._shared if target.startswith(f"{path}.")]:
            self.own(target)

    def replace(self, path: str, module: nn.Module) -> None:
        """By a module on the meta device."""
        self.model.set_submodule(path, module)
        self._owners.clear()
        self._shared = {target: at for target, at in self._shared.items() if not target.startswith(f"{path}.")}
        self.fingerprints, self.have_moved = {}, True

    def targets(self) -> dict[str, Tensor]:
        named = chain(self.model.named_parameters(), self.model.named_buffers())
        return {target: tensor for target, tensor in named if not is_adapter(target)}

    def release(self) -> None:
        """Give up the memory of those that are not shared.

        If any of them is packed, all wait on the host, since no update may be able to bring them back.
        """
        if self._memory.is_released:
            return
        own = {target: tensor for target, tensor in self.targets().items() if target not in self._shared}
        if any(tensor.dtype == torch.uint8 for tensor in own.values()):
            self._on_host = [(tensor, tensor.to("cpu", copy=True)) for tensor in own.values()]
        else:
            self.lose(own)
        self._memory.release(list(own.values()))

    @property
    def is_released(self) -> bool:
        return self._memory.is_released

    @torch.inference_mode()
    def acquire(self) -> None:
        if self._memory.is_released:
            self.have_moved |= self._memory.acquire()
            while self._on_host:
                torch.Tensor.copy_(*self._on_host.pop())

    def lose(self, tensors: dict[str, Tensor]) -> None:
        """Count their values as unknown, until updates have written all their rows."""
        for target, tensor in tensors.items():
            self._lost[target] = torch.ones(tensor.shape[: 1 + (".experts." in target)], dtype=torch.bool, device="cpu")
        self.fingerprints = {}

    def note_written(self, piece: WeightSlice) -> None:
        if (lost := self._lost.get(piece.target)) is not None:
            for rows, _ in piece.views(lost):
                rows.fill_(False)

    def note_all_written(self) -> None:
        self._lost = {}

    def first_lost(self) -> str | None:
        self._lost = {target: rows for target, rows in self._lost.items() if rows.any()}
        return next(iter(self._lost), None)


def is_same_memory(one: Tensor, other: Tensor) -> bool:
    first, second = ((each.device, each.dtype, each.data_ptr(), each.shape, each.stride()) for each in (one, other))
    return first == second
