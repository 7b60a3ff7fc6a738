"""Takes the memory from some tensors while the Engine sleeps, and gives them new memory when it wakes.

The tensors stay the same objects. On a GPU the first wake moves them into an `AddressRange`, and each later one finds
them the same addresses. So an Engine that never sleeps has only torch's memory.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe._utils.virtual_memory import AddressRange, has_virtual_memory

_ALIGNMENT = 512  # as in torch's allocator, so that the same kernels run


class ReleasableMemory:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stub: Any = None  # the element that released tensors share
        self._range: AddressRange | None = None
        self._offsets: list[int] = []
        self._released: list[Tensor] | None = None
        self._addresses: list[int] = []  # before the release
        self._strides: list[tuple[int, ...]] = []

    @property
    def is_released(self) -> bool:
        return self._released is not None

    @torch.inference_mode()
    def release(self, tensors: Sequence[Tensor]) -> None:
        """They keep their shapes, over one element. Each must fill its memory, and nothing else may view it."""
        if self._stub is None:
            self._stub = torch.zeros(1, dtype=torch.int64, device=self._device).untyped_storage()
        self._released = [tensor for tensor in tensors if tensor.numel()]
        self._addresses = [tensor.data_ptr() for tensor in self._released]
        self._strides = [tensor.stride() for tensor in self._released]
        self._take_memory()

    @torch.inference_mode()
    def acquire(self) -> bool:
        """Fill the released tensors with zeros, and return whether any has moved. If it fails, they stay released."""
        tensors = self._released or []
        offsets = [0, *accumulate(cdiv(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT for tensor in tensors)]
        try:
            if has_virtual_memory(self._device):
                storage = self._mapped(offsets).zero_().untyped_storage()
                for tensor, offset, strides in zip(tensors, offsets, self._strides, strict=False):
                    tensor.set_(storage, offset // tensor.itemsize, tensor.shape, strides)
            else:
                for tensor, strides in zip(tensors, self._strides, strict=True):
                    tensor.set_(tensor.new_zeros(tensor.numel()).untyped_storage(), 0, tensor.shape, strides)
        except BaseException as error:
            self._take_memory()
            if isinstance(error, torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(
                    f"the Engine needs {offsets[-1] / 2**30:.2f} GiB back, but {self._device} has less free: "
                    "free some and try again, or make the Engine with a smaller memory_fraction or cache_tokens"
                ) from error
            raise
        self._released = None
        return self._addresses != [tensor.data_ptr() for tensor in tensors]

    def _mapped(self, offsets: list[int]) -> Tensor:
        torch.cuda.empty_cache()  # the driver cannot use what torch's allocator keeps
        if self._range is None or offsets != self._offsets:
            self._range, self._offsets = AddressRange(offsets[-1], self._device), offsets
        self._range.map()
        return self._range.tensor()

    def _take_memory(self) -> None:

        for tensor in self._released or ():
            tensor.set_(self._stub, 0, tensor.shape, [0] * tensor.ndim)
        if self._range is not None:
            self._range.unmap()
