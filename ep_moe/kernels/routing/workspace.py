"""Long-lived buffers, kept apart by micro-batch and lane so that overlapping work never shares memory."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from ep_moe._utils.checks import check_range

_T = TypeVar("_T")

_manager: "WorkspaceManager | None" = None
_slot: ContextVar[tuple[int, int]] = ContextVar("ep_moe_workspace_slot", default=(0, 0))  # (micro-batch, lane)


def resolve_device(device: torch.device | str | int) -> torch.device:
    """The device as a tensor on it would report it: "cuda" gains the current index."""
    return torch.empty(0, device=device).device


class WorkspaceManager:
    """Owns the scratch of one device, with a slot per (micro-batch, lane).

    Nothing is ever regrown or freed, so a captured CUDA graph stays valid for as long as the manager lives.
    Make it the active one with `init_workspace_manager`, or for a block with `with manager:`.
    """

    def __init__(self, device: torch.device | str, num_ubatches: int | None = None, num_lanes: int = 1) -> None:
        self.device = resolve_device(device)
        self.num_ubatches = 1 if num_ubatches is None else num_ubatches
        self.num_lanes = num_lanes
        check_range("num_ubatches", self.num_ubatches, 1)
        check_range("num_lanes", num_lanes, 1)
        self._held: dict[Hashable, Any] = {}
        self._locked = False
        self._outer: list[WorkspaceManager | None] = []

    def lock(self) -> None:
        """Keep handing out existing scratch, and refuse to allocate more."""
        self._locked = True

    def unlock(self) -> None:
        self._locked = False

    def is_locked(self) -> bool:
        return self._locked

    def get(self, key: Hashable, build: Callable[[], _T]) -> _T:
        """The object stored under `key` in the current slot, built on first use."""
        ubatch, lane = _slot.get()
        check_range("the workspace micro-batch", ubatch, 0, self.num_ubatches - 1, "set by num_ubatches")
        check_range("the workspace lane", lane, 0, self.num_lanes - 1, "set by num_lanes")
        if (ubatch, lane, key) not in self._held:
            if self._locked:
                raise RuntimeError(f"the workspace is locked, and micro-batch {ubatch}, lane {lane} holds no {key}")
            self._held[ubatch, lane, key] = build()
        return self._held[ubatch, lane, key]

    def __enter__(self) -> "WorkspaceManager":
        self._outer.append(_activate(self))
        return self

    def __exit__(self, *error: object) -> None:
        _activate(self._outer.pop())


def _activate(manager: WorkspaceManager | None) -> WorkspaceManager | None:
    global _manager
    previous, _manager = _manager, manager
    return previous


def init_workspace_manager(
    device: torch.device | str, num_ubatches: int | None = None, num_lanes: int = 1
) -> WorkspaceManager:
    """Create a manager and make it the active one."""
    manager = WorkspaceManager(device, num_ubatches, num_lanes)
    _activate(manager)
    return manager


def reset_workspace_manager() -> None:
    """Leave no manager active."""
    _activate(None)


def current_workspace_manager() -> WorkspaceManager | None:
    return _manager


def current_slot() -> tuple[int, int]:
    """The micro-batch and the lane."""
    return _slot.get()


@contextmanager
def use_workspace_lane(lane: int, *, ubatch: int | None = None) -> Iterator[None]:
    """Take scratch from this lane (and micro-batch, if given) inside the block, in this thread."""
    ubatch = _slot.get()[0] if ubatch is None else ubatch
    check_range("lane", lane, 0)
    check_range("ubatch", ubatch, 0)
    token = _slot.set((ubatch, lane))
    try:
        yield
    finally:
        _slot.reset(token)
