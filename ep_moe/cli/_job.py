"""The ranks that run one command, and how they fail together."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn, TypeVar

import torch
import torch.distributed as dist
import typer

from ep_moe.cli._errors import CommandError
from ep_moe.cli._options import Device
from ep_moe.parallel import init_distributed
from ep_moe.parallel.agreement import everyone, gather

_T = TypeVar("_T")


@dataclass(frozen=True)
class Job:
    device: torch.device
    rank: int
    world: int

    def gather(self, value: _T) -> list[_T]:
        """Every rank's `value`, in rank order, on every rank."""
        return gather(value, everyone())

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block without collectives. If it raises CommandError on any rank, all exit and rank 0 says why."""
        message = None
        try:
            yield
        except CommandError as error:
            message = str(error)
        messages = self.gather(message)
        failed = [rank for rank, text in enumerate(messages) if text is not None]
        if not failed:
            return
        if self.rank == 0:
            where = f" (on rank {failed[0]})" if failed[0] else ""
            _report(f"{messages[failed[0]]}{where}")
        self.gather(None)  # torchrun stops every rank as soon as one exits, so let rank 0 print first.
        _exit_failed()


@contextmanager
def start_job(device: Device | None) -> Iterator[Job]:
    """Join the other ranks, if torchrun started any."""
    try:
        chosen = init_distributed(device and device.value)
    except ValueError as error:
        _report(str(error))
        _exit_failed()
    yield Job(chosen, dist.get_rank(), dist.get_world_size())
    # Not after an unexpected exception: that could wait for ranks that are inside a collective. Exiting ends them.
    _leave_group()


def _report(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)


def _leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _exit_failed() -> NoReturn:
    _leave_group()
    raise typer.Exit(1)
