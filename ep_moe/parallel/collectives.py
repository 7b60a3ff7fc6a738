"""Lets ranks fail together, so that none is left waiting in the next collective. A group of None is one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from ep_moe.parallel.devices import on_own_gpu
from ep_moe.parallel.timeouts import SlowBlock

_T = TypeVar("_T")

Group = dist.ProcessGroup | None


def world_group() -> Group:
    return dist.group.WORLD if dist.is_initialized() else None


def is_first(group: Group) -> bool:
    return group is None or group.rank() == 0


def all_gather_object(value: _T, group: Group) -> list[_T]:
    """Every rank's `value`, in rank order, on every rank."""
    if group is None or group.size() == 1:
        return [value]
    values: list[Any] = [None] * group.size()
    with on_own_gpu(group):
        dist.all_gather_object(values, value, group)
    return values


@contextmanager
def fail_together(group: Group) -> Iterator[None]:
    """Run a block that has no collectives, and may take any time. If it raises on any rank, it raises on all."""
    if group is None or group.size() == 1:
        yield
        return
    block = SlowBlock(group)

    def share(failure: tuple[type[Exception], str] | None) -> list[tuple[type[Exception], str] | None]:
        block.wait()
        failures = all_gather_object(failure, group)
        block.release()
        return failures

    try:
        with block:
            yield
    except Exception as error:
        kinds = (ValueError, TypeError, FileNotFoundError, OSError)
        share((next((kind for kind in kinds if isinstance(error, kind)), RuntimeError), str(error)))
        raise
    for rank, failure in enumerate(share(None)):
        if failure is not None:
            raise failure[0](f"{failure[1]} (on rank {rank})")


def check_same(name: str, value: object, group: Group) -> None:
    first, *others = all_gather_object(value, group)
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise ValueError(f"{name} is {first} on rank 0 but {other} on rank {rank}")
