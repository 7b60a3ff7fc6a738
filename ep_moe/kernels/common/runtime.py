"""Which implementation runs on a device, and how kernels are launched."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor


class Gpu(NamedTuple):
    is_hopper: bool
    multiprocessors: int
    shared_kib: int = 227  # of shared memory, for one program
    has_fp8: bool = True  # whether Triton compiles e4m3 for it

    def stages(self, wanted: int) -> int:
        """The depth of a pipeline that was sized for the 99 KiB which every NVIDIA card since Ampere has."""
        return wanted if self.shared_kib >= 99 else min(wanted, 2)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # the interpreter
        return Gpu(is_hopper=False, multiprocessors=3)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is not None:
        return Gpu(False, properties.multi_processor_count, shared_kib=64)
    shared_kib = properties.shared_memory_per_block_optin // 1024  # type: ignore[attr-defined]
    capability = properties.major, properties.minor
    return Gpu(properties.major == 9, properties.multi_processor_count, shared_kib, has_fp8=capability >= (8, 9))


def use_kernel(tensor: Tensor) -> bool:
    """True for the Triton kernel, False for its PyTorch reference."""
    # The interpreter's bf16 arithmetic is silently wrong, and the kernels accumulate in fp32.
    return tensor.is_cuda or (triton.knobs.runtime.interpret and tensor.dtype not in (torch.bfloat16, torch.float64))


def describe_path(device: torch.device | str) -> str:
    """Say which implementation the operators take on `device`."""
    device = torch.device(device)
    if triton.knobs.runtime.interpret:
        return "Triton interpreter (TRITON_INTERPRET=1)"
    if device.type != "cuda":
        return "PyTorch references of the kernels"
    return "Triton, Hopper path (TMA, warp specialisation)" if gpu_of(device).is_hopper else "Triton, portable path"


def launch(kernel: Any, programs: int, on: Tensor, *args: Any, **options: Any) -> None:
    """Launch on the GPU that holds `on`. Only the first grid axis is used: the others stop at 65535."""
    if programs:
        with torch.cuda.device_of(on):
            try:
                kernel[(programs,)](*args, **options)
            except triton.OutOfResources as error:
                raise ValueError(
                    f"these sizes and this dtype are too large for the {torch.cuda.get_device_name()}: "
                    f"{kernel.__name__} needs {error.required} of its {error.name}, expected at most {error.limit}"
                ) from None
