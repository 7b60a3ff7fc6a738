"""What the Gluon kernels share: descriptors for the tensor memory accelerator (TMA), shared memory and mbarriers.

A box is the block of a tensor that one TMA instruction moves. Gluon is experimental and only Hopper needs it, so
operators import the modules that use it inside the branch that launches them, and never at the top of a file.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

# Triton renamed these after 3.6.
start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
start_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
_HAS_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


def describe(
    tensor: Tensor, box: list[int], shape: Sequence[int] = (), strides: Sequence[int] = ()
) -> TensorDescriptor:
    assert tensor.data_ptr() % 16 == 0, "TMA needs the address aligned"
    fields = _checked_fields(tensor.dtype, (*(shape or tensor.shape),), (*(strides or tensor.stride()),), (*box,))
    descriptor = object.__new__(TensorDescriptor)  # its constructor's checks would take most of a launch's time
    vars(descriptor).update(fields, base=tensor)
    return descriptor


def describe_rows(matrix: Tensor, box: list[int]) -> TensorDescriptor:
    """For any span of a matrix's rows. Outside the span, loads give zeros and stores do nothing."""
    assert matrix.shape[0] <= 2**30, "TMA addresses no more rows"
    return describe(matrix, [1, 1, *box], *_ragged_view(matrix.shape[1], matrix.stride(0)))


@functools.lru_cache(1024)
def _checked_fields(dtype: torch.dtype, shape: tuple, strides: tuple, box: tuple) -> dict[str, Any]:
    base = torch.empty(0, dtype=dtype, device="meta")
    layout = gl.NVMMASharedLayout(min(box[-1] * dtype.itemsize, 128), 8 * dtype.itemsize, len(box))
    return vars(TensorDescriptor(base, [*shape], [*strides], [*box], layout))


@functools.lru_cache(1024)
def _ragged_view(width: int, stride: int) -> tuple[Sequence[int], Sequence[int]]:
    """Its shape and strides, which do not depend on the number of rows."""
    row = torch.empty_strided((1, width), (stride, 1), dtype=torch.float16, device="meta")
    view = create_ragged_descriptor(row, [1, 8])
    return view.shape, view.strides


@gluon.jit
def new_buffers(descriptor, COUNT: gl.constexpr):
    """Shared memory for `COUNT` of the descriptor's boxes."""
    return gl.allocate_shared_memory(descriptor.dtype, _stacked(COUNT, descriptor.block_type.shape), descriptor.layout)


@gluon.constexpr_function
def _stacked(count, shape):
    return [count, *shape]


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def signal(barrier):
    """Arrive once for the whole partition, when all its warps have come this far."""
    sync_warps()
    mbarrier.arrive(barrier)


@gluon.jit
def reinterpret(buffers, SHAPE: gl.constexpr, like):
    """The same shared memory, cut into buffers with the layout of `like`."""
    if _HAS_REINTERPRET:
        view = buffers.reinterpret(buffers.dtype, SHAPE, like.layout)
    else:
        view = buffers._reinterpret(buffers.dtype, SHAPE, like.layout)
    return view


@gluon.jit
def matrix_at(buffers, index):
    """One buffer, without its leading axes of size 1."""
    return buffers.index(index).reshape([buffers.shape[buffers.rank - 2], buffers.shape[buffers.rank - 1]])
