"""Pinned host memory for offloaded tensors, and copies between it and the GPU that overlap with other work.

Where the device is the CPU, nothing is pinned and torch's streams do nothing.
"""

import functools
import mmap
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

CHUNK = 2**24  # values in one copy: enough to fill the link, and few enough for temporaries on the GPU
_LEAST_MAPPED = 2**22  # bytes. torch's allocator rounds up to a power of two, which is fine only for small tensors.
_IN_FLIGHT = 2  # downloads that hold GPU memory
_PORTABLE = 1  # cudaHostRegisterPortable


class PinnedPool:
    """Pinning is slow, so the memory of a tensor that is freed serves the next of its size, while the pool lives."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        size, pins = shape.numel() * dtype.itemsize, self._device.type == "cuda"
        if size < _LEAST_MAPPED:
            return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pins)
        free = self._free[size]
        region = free.pop() if free else _map(size, self._device)
        array = region.view()
        weakref.finalize(array, free.append, region)
        return torch.from_numpy(array).view(dtype).view(shape).detach()


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """A tensor's values in host memory that `device` copies without the host's help. It may be the tensor itself."""
    if tensor.is_cpu and (device.type == "cpu" or tensor.is_pinned() or not tensor.numel()):
        return tensor
    return PinnedPool(device).empty(tensor.shape, tensor.dtype).copy_(tensor)


def _map(size: int, device: torch.device) -> np.ndarray:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    region = np.frombuffer(pages, np.uint8)
    if device.type == "cuda":
        # A fork, as of a data loader, would copy pinned pages, or before Linux 5.9 part them from those of the GPU.
        pages.madvise(mmap.MADV_DONTFORK)
        with torch.cuda.device(device):
            if error := int(torch.cuda.cudart().cudaHostRegister(region.ctypes.data, size, _PORTABLE)):
                raise MemoryError(f"offload could not pin {size:,} more bytes of host memory: CUDA error {error}")
        weakref.finalize(region, _unpin, region.ctypes.data, device, os.getpid(), pages).atexit = False
    return region


def _unpin(address: int, device: torch.device, process: int, _kept_mapped: mmap.mmap) -> None:
    """numpy 2.5 drops an array's buffer before it runs its finalizers."""
    if os.getpid() == process:  # and not a data loader's fork
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(address)


class Downloads:
    """A stream for copies to the host, which overlap with uploads and kernels on the current one."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._streams = device, torch.get_device_module(device)
        self._stream = side_stream(device, "downloads")
        self._in_flight: deque[tuple[Any, Sequence[Tensor]]] = deque()

    @contextmanager
    def of(self, *sources: Tensor) -> Iterator[None]:
        """The block runs on that stream, after all that the current one was given so far."""
        current = self._streams.current_stream(self._device)
        self._stream.wait_stream(current)
        with self._streams.stream(self._stream):
            yield
        self._in_flight.append((self._stream.record_event(), sources))
        # `record_stream` would let a host that runs ahead fill the GPU with sources.
        if len(self._in_flight) > _IN_FLIGHT:
            current.wait_event(self._in_flight[0][0])
            self._in_flight.popleft()

    def finish(self) -> None:
        """The host waits for them."""
        if self._in_flight and self._device.type == "cuda":
            self._stream.synchronize()
        self._in_flight.clear()


class Staging:
    """Runs functions on a device, for tensors that may be in host memory. Those are up to date once the block ends."""

    def __init__(self) -> None:
        self._downloads: dict[torch.device, Downloads] = {}

    def __enter__(self) -> "Staging":
        return self

    def __exit__(self, *error: object) -> None:
        for downloads in self._downloads.values():
            downloads.finish()

    def run(
        self, function: Callable, device: torch.device, changed: Sequence[Tensor], *others: Any, **options: Any
    ) -> None:
        """Call `function(*changed, *others, **options)`, which changes the first of these in place."""
        if changed[0].device == device:
            function(*changed, *others, **options)
            return
        copies = [tensor.to(device, non_blocking=True) for tensor in changed]
        function(*copies, *(tensor.to(device, non_blocking=True) for tensor in others), **options)
        if device not in self._downloads:
            self._downloads[device] = Downloads(device)
        with self._downloads[device].of(*copies):
            for tensor, copy in zip(changed, copies, strict=True):
                tensor.copy_(copy, non_blocking=True)


@functools.cache  # the allocator keeps memory for each stream
def side_stream(device: torch.device, purpose: str) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
