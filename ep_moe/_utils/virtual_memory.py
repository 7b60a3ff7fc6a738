"""GPU memory that can be given back and taken again at the same addresses, so that CUDA graphs stay valid.

It uses the driver's virtual memory calls, through `cuda.bindings`, which torch's CUDA builds depend on.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv


def has_virtual_memory(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    try:
        from cuda.bindings import driver
    except ImportError:
        return False
    feature = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    return bool(_call("cuDeviceGetAttribute", feature, _call("cuDeviceGet", device.index)))


class AddressRange:
    """At least `size` bytes of addresses, with no memory behind them at first. It lasts as long as any `tensor()`."""

    def __init__(self, size: int, device: torch.device) -> None:
        from cuda.bindings import driver

        self._device, self._properties = device, driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        option = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # which also gives a new thread the context
            page = _call("cuMemGetAllocationGranularity", self._properties, option)
            self._size = max(cdiv(size, page), 1) * page
            self._address = int(_call("cuMemAddressReserve", self._size, 0, 0, 0))
        self._mapped: list[tuple[int, int]] = []  # the whole range, or nothing
        weakref.finalize(self, _free, self._address, self._size, self._mapped, device).atexit = False

    def map(self) -> None:
        """Put new memory behind the addresses. If that fails, nothing has changed."""
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            handle = _call("cuMemCreate", self._size, self._properties, 0)
            try:
                _call("cuMemMap", self._address, self._size, 0, handle, 0)
                self._mapped.append((self._address, self._size))
                _call("cuMemSetAccess", self._address, self._size, [self._access], 1)
            except BaseException:
                self.unmap()
                raise
            finally:
                _call("cuMemRelease", handle)  # a mapping keeps its memory

    def unmap(self) -> None:
        _unmap(self._mapped, self._device)

    def tensor(self) -> Tensor:
        """All bytes, while they are mapped."""
        return torch.as_tensor(self, device=self._device)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self._size,), "typestr": "|u1", "data": (self._address, False), "version": 2}


def _unmap(mapped: list[tuple[int, int]], device: torch.device) -> None:
    if mapped:
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # the driver does not wait for the kernels that use it
            _call("cuMemUnmap", *mapped.pop())


def _free(address: int, size: int, mapped: list[tuple[int, int]], device: torch.device) -> None:
    _unmap(mapped, device)
    _call("cuMemAddressFree", address, size)


def _call(name: str, *arguments: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{name} found no memory")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} failed with {status.name}")
    return results[0] if results else None
