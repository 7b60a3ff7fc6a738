"""Compiles the kernels for an H100 or another card on any machine, without running them, and reads what they need."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from ep_moe.kernels.common import runtime
from ep_moe.kernels.common.runtime import Backend, Gpu

H100_SHARED_BYTES = 227 * 1024


class Card(NamedTuple):
    target: GPUTarget
    gpu: Gpu


CARDS = {
    "H100": Card(GPUTarget("cuda", 90, 32), Gpu(132, 227, "wgmma", has_tma=True, has_pdl=True)),
    "A100": Card(GPUTarget("cuda", 80, 32), Gpu(108, 163, has_fp8=False)),
    "L40S": Card(GPUTarget("cuda", 89, 32), Gpu(142, 99)),
    "B200": Card(GPUTarget("cuda", 100, 32), Gpu(148, 227, "tcgen05", has_tma=True)),
    "MI300": Card(GPUTarget("hip", "gfx942", 64), Gpu(304, 64, "mfma")),
}


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int


class _NoDriver(NamedTuple):
    card: str

    def get_current_device(self) -> int:
        return list(CARDS).index(self.card)  # Triton keeps the kernels of each device apart

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return CARDS[self.card].target


class _CompileOnly(Backend):
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.compiled: list[Any] = []

    def use_kernel(self, tensor: torch.Tensor) -> bool:
        return True

    def gpu_of(self, device: torch.device) -> Gpu:
        return self.gpu

    def launch(self, kernel: Any, programs: int, on: torch.Tensor, args: tuple, options: dict[str, Any]) -> None:
        self.compiled.append(kernel.warmup(*args, grid=(programs,), **options))


@contextmanager
def compile_only(card: str = "H100") -> Iterator[list[Any]]:
    """Inside the block, operators on CPU tensors compile their kernels into the yielded list and compute nothing."""
    target, gpu = CARDS[card]
    with (
        mock.patch.object(runtime, "_backend", _CompileOnly(gpu)) as backend,
        mock.patch.object(triton.runtime.driver, "_active", _NoDriver(card)),
        mock.patch("torch.version.hip", "7.0" if target.backend == "hip" else None),
    ):
        yield backend.compiled


def _dump(kernel: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def resources(kernel: Any) -> Resources:
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", _dump(kernel, "-res-usage"))[0]
    return Resources(int(registers), int(stack), kernel.metadata.shared)


def is_serialized(kernel: Any) -> bool:
    """True if ptxas waits for every tensor-core instruction, as it does where it cannot follow the accumulator."""
    multiplies = re.findall(r"HGMMA.*;", _dump(kernel, "-sass"))
    return bool(multiplies) and all("gsb0" in instruction for instruction in multiplies)
