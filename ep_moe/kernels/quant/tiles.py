"""Tile shapes of the weight-only kernel, by format and rows per expert."""

from dataclasses import dataclass

from torch import Tensor

from ep_moe.kernels._runtime import gpu_of
from ep_moe.kernels.gemm import tiles as gemm


@dataclass(frozen=True)
class Tiles(gemm.Tiles):
    registers: int = 0  # a cap for each thread, to fit more programs on a multiprocessor

    @property
    def launch_options(self) -> dict[str, int]:
        return super().launch_options | ({"maxnreg": self.registers} if self.registers else {})


# A step of Q4_K and Q6_K is one block of 256.
_FP32 = Tiles(16, 32, 256, 4, 1)
_PORTABLE = ((8, Tiles(16, 64, 256, 4, 3)), (None, Tiles(32, 64, 256, 4, 2)))

_BYTES = (
    (8, Tiles(16, 64, 256, 4, 3, registers=128)),
    (20, Tiles(32, 128, 128, 4, 3)),
    (64, Tiles(64, 128, 128, 4, 3)),
    (None, Tiles(128, 128, 128, 8, 3)),
)
_NARROW = (
    (8, Tiles(16, 64, 256, 4, 3, registers=128)),
    (20, Tiles(32, 64, 256, 4, 3)),
    (64, Tiles(64, 128, 256, 8, 2)),
    (None, Tiles(128, 128, 256, 8, 2)),
)
_HOPPER = {"FP8": _BYTES, "Q8_0": _BYTES, "Q4_K": _NARROW, "Q6_K": _NARROW}


def choose_tiles(format: str, rows_per_expert: float, x: Tensor) -> Tiles:
    if x.itemsize == 4:
        return _FP32
    table = _HOPPER[format] if gpu_of(x.device).is_hopper else _PORTABLE
    return next(tiles for most_rows, tiles in table if most_rows is None or rows_per_expert <= most_rows)
