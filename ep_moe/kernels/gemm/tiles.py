"""Tile shapes by kernel and shape class. benchmarks/sweep_tiles.py times the alternatives."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ep_moe.kernels._runtime import gpu_of

Stage = Literal["linear", "activation", "activation_grad", "weight_grad"]


@dataclass(frozen=True)
class Tiles:
    m: int  # rows of an output tile
    n: int  # its columns; a gated tile's include both gate and up
    k: int  # the step along the summed axis
    warps: int
    stages: int
    tma: bool = False  # blocks move by the tensor memory accelerator
    persistent: bool = False  # one program per multiprocessor walks the tiles
    flatten: bool = False  # the next tile's loads start before this tile's epilogue
    parts: int = 1  # the epilogue takes the columns in parts, to bound registers and shared memory
    group: int = 8  # row tiles that run together, sharing their operands in L2

    @property
    def launch_options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


_FP32 = Tiles(64, 64, 32, 4, 3)
_PORTABLE = Tiles(128, 128, 64, 8, 3, parts=2)

# Few rows per expert: the time goes to reading weights, so tiles are narrow and deep, to keep many bytes in flight.
_DECODE = ((8, Tiles(16, 64, 256, 4, 3)), (40, Tiles(32, 128, 128, 4, 3)))

_HOPPER: dict[Stage, Tiles] = {
    "linear": Tiles(128, 256, 64, 8, 4, tma=True, persistent=True, flatten=True, parts=2),
    "activation": Tiles(128, 256, 64, 8, 3, tma=True, persistent=True, flatten=True, parts=2),
    "activation_grad": Tiles(128, 256, 64, 8, 3, tma=True, persistent=True, parts=4),
    "weight_grad": Tiles(128, 256, 64, 8, 3, tma=True, persistent=True),
}


def choose_tiles(stage: Stage, rows_per_expert: float, *matrices: Tensor | None) -> Tiles:
    """`matrices` are all that would move by TMA, each viewed so that its last axis should be the contiguous one."""
    first, *others = [matrix for matrix in matrices if matrix is not None]
    if first.itemsize == 4:
        return _FP32
    if stage != "weight_grad":
        for most_rows, tiles in _DECODE:
            if rows_per_expert <= most_rows:
                return tiles
    if gpu_of(first.device).is_hopper and all(map(_suits_tma, (first, *others))):
        return _HOPPER[stage]
    return _PORTABLE


def copy_beats_gather(weight: Tensor, num_rows: int) -> bool:
    """TMA cannot gather. With a wide weight and many rows, it gains more than a sorted copy of the rows costs."""
    experts, n, _ = weight.shape
    return n >= 4096 and num_rows >= 256 * experts and choose_tiles("activation", num_rows / experts, weight).tma


def _suits_tma(matrix: Tensor) -> bool:
    *outer, inner = matrix.stride()
    aligned = matrix.data_ptr() % 16 == 0 and all(step > 0 and step * matrix.itemsize % 16 == 0 for step in outer)
    return aligned and inner == 1 and matrix.numel() > 0
