"""Compiles the kernels for an H100 or another card on any machine, without running them, and reads what they need."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from ep_moe.kernels.common import runtime

H100_SHARED_BYTES = 227 * 1024


class Card(NamedTuple):
    target: GPUTarget
    gpu: runtime.Gpu


CARDS = {
    "H100": Card(GPUTarget("cuda", 90, 32), runtime.Gpu(True, 132, 227)),
    "A100": Card(GPUTarget("cuda", 80, 32), runtime.Gpu(False, 108, 163, has_fp8=False)),
    "L40S": Card(GPUTarget("cuda", 89, 32), runtime.Gpu(False, 142, 99)),
    "B200": Card(GPUTarget("cuda", 100, 32), runtime.Gpu(False, 148, 227)),
    "MI300": Card(GPUTarget("hip", "gfx942", 64), runtime.Gpu(False, 304, 64)),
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


@contextmanager
def compile_only(card: str = "H100") -> Iterator[list[Any]]:
    """Inside the block, operators on CPU tensors compile their kernels into the yielded list and compute nothing."""
    compiled: list[Any] = []

    def compile_kernel(kernel: Any, programs: int, on: Any, *args: Any, **options: Any) -> None:
        compiled.append(kernel.warmup(*args, grid=(programs,), **options))

    stand_ins = {"launch": compile_kernel, "use_kernel": lambda _: True, "gpu_of": lambda _: CARDS[card].gpu}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", _NoDriver(card)))
        if CARDS[card].target.backend == "hip":
            stack.enter_context(mock.patch("torch.version.hip", "7.0"))
        for name, module in list(sys.modules.items()):
            if name.startswith("ep_moe.kernels."):
                for attribute in stand_ins.keys() & vars(module).keys():
                    stack.enter_context(mock.patch.object(module, attribute, stand_ins[attribute]))
        yield compiled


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
