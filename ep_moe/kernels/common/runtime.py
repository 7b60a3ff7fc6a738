"""Which implementation runs on a device, what its GPU can do, and how kernels are launched.

Operators call `use_kernel`, `gpu_of` and `launch`. All three go through one `Backend`, so that a test or an offline
compiler changes them everywhere by replacing that object.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
import triton
from torch import Tensor


class Gpu(NamedTuple):
    """What kernels may use on a card. The defaults describe the portable path."""

    multiprocessors: int
    shared_kib: int = 227  # of shared memory, for one program
    mma: Literal["mma", "wgmma", "tcgen05", "mfma"] = "mma"  # tensor cores: Ampere and Ada, Hopper, Blackwell, AMD
    has_tma: bool = False  # the tensor memory accelerator
    has_pdl: bool = False  # programmatic dependent launch
    has_fp8: bool = True  # whether Triton compiles e4m3 for it

    @property
    def runs_hopper_kernels(self) -> bool:
        """The Gluon kernels load by TMA and multiply by warpgroups."""
        return self.has_tma and self.mma == "wgmma"

    def stages(self, wanted: int) -> int:
        """The depth of a pipeline that was sized for the 99 KiB which every NVIDIA card since Ampere has."""
        return wanted if self.shared_kib >= 99 else min(wanted, 2)


class Backend:
    """Runs kernels on this machine's GPUs, or in Triton's interpreter."""

    takes_meta = False  # whether operators on meta tensors come as far as their launches

    def use_kernel(self, tensor: Tensor) -> bool:
        # The interpreter's bf16 arithmetic is silently wrong, and the kernels accumulate in fp32.
        return tensor.is_cuda or (
            triton.knobs.runtime.interpret and tensor.dtype not in (torch.bfloat16, torch.float64)
        )

    @staticmethod
    @functools.cache
    def gpu_of(device: torch.device) -> Gpu:
        if device.type != "cuda":  # the interpreter
            return Gpu(multiprocessors=3)
        card: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip is not None:
            return Gpu(card.multi_processor_count, shared_kib=64, mma="mfma")
        return Gpu(
            card.multi_processor_count,
            card.shared_memory_per_block_optin // 1024,
            mma="wgmma" if card.major == 9 else "tcgen05" if card.major in (10, 11) else "mma",
            has_tma=card.major >= 9,
            has_pdl=card.major == 9,  # later cards have it too, but the kernels have not been run with it there
            has_fp8=(card.major, card.minor) >= (8, 9),
        )

    def launch(self, kernel: Any, programs: int, on: Tensor, args: tuple, options: dict[str, Any]) -> None:
        if programs:
            with torch.cuda.device_of(on):
                try:
                    kernel.run(*args, grid=(programs,), warmup=False, **options)  # what `kernel[grid](...)` calls
                except triton.OutOfResources as error:
                    raise ValueError(
                        f"these sizes and this dtype are too large for the {torch.cuda.get_device_name()}: "
                        f"{kernel.__name__} needs {error.required} of its {error.name}, expected at most {error.limit}"
                    ) from None


_backend = Backend()


def backend() -> Backend:
    return _backend


@contextmanager
def using(other: Backend) -> Iterator[None]:
    global _backend
    before, _backend = _backend, other
    try:
        yield
    finally:
        _backend = before


def use_kernel(tensor: Tensor) -> bool:
    """True for the Triton kernel, False for its PyTorch reference."""
    return _backend.use_kernel(tensor)


def gpu_of(device: torch.device) -> Gpu:
    return _backend.gpu_of(device)


def launch(kernel: Any, programs: int, on: Tensor, *args: Any, **options: Any) -> None:
    """Launch on the GPU that holds `on`. Only the first grid axis is used: the others stop at 65535."""
    # Triton's default for fusing a multiply and an add differs by release, and changes both speed and rounding.
    options.setdefault("enable_fp_fusion", True)
    _backend.launch(kernel, programs, on, args, options)


def suits_tma(matrix: Tensor) -> bool:
    """True if TMA can address the tensor: its rows are contiguous and aligned to 16 bytes."""
    *outer, inner = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and all(step > 0 and step * matrix.itemsize % 16 == 0 for step in outer)
    return aligned and inner == 1 and matrix.numel() > 0


def suits_hopper_kernels(first: Tensor, *others: Tensor | None) -> bool:
    """True if the GPU runs them, the first tensor has 16 bits, and TMA can address all the tensors."""
    tensors = [first, *(tensor for tensor in others if tensor is not None)]
    return gpu_of(first.device).runs_hopper_kernels and first.itemsize == 2 and all(map(suits_tma, tensors))


def describe_path(device: torch.device | str) -> str:
    """Say which implementation the operators take on `device`."""
    device = torch.device(device)
    if triton.knobs.runtime.interpret:
        return "Triton interpreter (TRITON_INTERPRET=1)"
    if device.type != "cuda":
        return "PyTorch references of the kernels"
    hopper = gpu_of(device).runs_hopper_kernels
    return "Triton, Hopper path (TMA, warp specialisation)" if hopper else "Triton, portable path"
