"""Tile shapes of the weight-only kernel, by format and rows per expert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.common.runtime import gpu_of
from ep_moe.kernels.gemm import tiles as gemm


@dataclass(frozen=True)
class Tiles(gemm.Tiles):
    registers: int = 0  # a cap for each thread, to fit more programs on a multiprocessor

    @property
    def launch_options(self) -> dict[str, int]:
        capped = self.registers and torch.version.hip is None  # Triton has no such option for AMD's cards
        return super().launch_options | ({"maxnreg": self.registers} if capped else {})


# A step of Q4_K and Q6_K is one block of 256.
_FP32 = Tiles(16, 32, 256, 4, 1)
_FEW = Tiles(16, 64, 256, 4, 3)
_SOME = Tiles(32, 64, 256, 4, 3)
_PORTABLE = Tiles(32, 64, 256, 4, 2)

# Narrow codes take longer to decode than to read, and gain from a fourth program on each multiprocessor.
_FEW_NARROW = Tiles(16, 64, 256, 4, 3, registers=128)
_FEW_SHORT_FP8 = Tiles(16, 64, 128, 4, 4)
_MANY_NARROW = Tiles(128, 128, 256, 8, 2)
_MANY = Tiles(128, 128, 128, 8, 3)


def choose_tiles(format: str, rows: int, experts: int, n: int, depth: int, x: Tensor) -> Tiles:
    if x.itemsize == 4:
        return _FP32
    gpu, narrow = gpu_of(x.device), format in ("Q4_K", "Q6_K")
    if rows <= max(8 * experts, 16):
        return _FEW_NARROW if narrow else _FEW_SHORT_FP8 if format == "FP8" and depth <= 2048 else _FEW
    if gpu.mma != "wgmma":
        return _PORTABLE
    if rows <= 40 * experts or 2 * cdiv(rows, 128) * cdiv(n, 128) <= gpu.multiprocessors:  # large tiles would idle
        return _SOME
    return _MANY_NARROW if narrow else _MANY
