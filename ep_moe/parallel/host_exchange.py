"""Lets the ranks of one host show each other a few integers, through shared memory. No GPU takes part."""

import mmap
import os
import struct
import time
import uuid
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

from ep_moe.parallel.collectives import all_gather_object

_FOLDER = Path("/dev/shm")
_NOTE_BYTES = 256
_SPIN_SECONDS = 0.002  # of yielding the core; after them a waiting rank sleeps


class Board:
    """Each rank has two notes, which it writes in turn: it can be one round ahead of a reader, but never two."""

    def __init__(self, memory: mmap.mmap, rank: int, ranks: int) -> None:
        self._memory, self._rank, self._ranks, self._round = memory, rank, ranks, 0

    def swap(self, values: Sequence[int], timeout: float) -> list[tuple[int, ...]]:
        """Every rank's `values`, of which all have equally many, in rank order."""
        self._round += 1
        body = struct.pack(f"{1 + len(values)}q", self._round, *values)
        # The checksum tells a note that is half written, whatever order the processor stores it in.
        self._memory[self._span(self._rank, len(body))] = body + struct.pack("I", zlib.crc32(body))
        start = time.monotonic()
        return [self._read(rank, len(values), start, timeout) for rank in range(self._ranks)]

    def _read(self, rank: int, count: int, start: float, timeout: float) -> tuple[int, ...]:
        while True:
            note = self._memory[self._span(rank, 8 * (1 + count))]
            number, *values, checksum = struct.unpack(f"{1 + count}qI", note)
            if number == self._round and checksum == zlib.crc32(note[:-4]):
                return tuple(values)
            if (waited := time.monotonic() - start) > timeout:
                raise TimeoutError(f"rank {rank} of the expert group did not come within {timeout:g} s")
            if waited < _SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(waited / 50 if waited < 0.25 else 0.005)

    def _span(self, rank: int, body_bytes: int) -> slice:
        start = (2 * rank + self._round % 2) * _NOTE_BYTES
        return slice(start, start + body_bytes + 4)


def open_board(group: dist.ProcessGroup) -> Board | None:
    """On all ranks, None unless they share the host's memory. The file is gone by the time that this returns."""
    path, size = _FOLDER / f"ep_moe-{uuid.uuid4().hex}", 2 * group.size() * _NOTE_BYTES
    memory = None
    try:
        if group.rank() == 0:
            with suppress(OSError):
                path.touch(0o600)
                path.write_bytes(bytes(size))
        shared = all_gather_object(path, group)[0]
        with suppress(OSError, ValueError), shared.open("r+b") as file:
            memory = mmap.mmap(file.fileno(), size)
        everywhere = all(all_gather_object(memory is not None, group))
    finally:
        with suppress(OSError):
            path.unlink()
    return Board(memory, group.rank(), group.size()) if everywhere and memory is not None else None
