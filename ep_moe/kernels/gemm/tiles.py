"""Tile shapes by kernel and shape class. benchmarks/sweep_tiles.py times the alternatives."""

from dataclasses import dataclass, replace

from torch import Tensor

from ep_moe.kernels.common.runtime import gpu_of, suits_tma


@dataclass(frozen=True)
class Tiles:
    m: int  # rows of an output tile
    n: int  # its columns; a gated tile's include both gate and up
    k: int  # the step along the summed axis
    warps: int
    stages: int
    parts: int = 1  # the epilogue takes the columns in parts, to bound registers and shared memory
    group: int = 8  # row tiles that run together, sharing their operands in L2

    @property
    def launch_options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class HopperTiles:
    """For the kernels in `hopper`, whose two or three warpgroups each take 64 rows of a tile."""

    warpgroups: int = 2
    stages: int = 4
    slots: int = 2  # TMA stores that a warpgroup can have in flight
    group: int = 16
    # If set, a warpgroup without rows multiplies zeros. All tiles then take equally long, so programs load the
    # operands that they share at the same moment, and hit L2.
    in_step: bool = False

    n = 256

    @property
    def m(self) -> int:
        return 64 * self.warpgroups


@dataclass(frozen=True)
class DecodingTiles(HopperTiles):
    """Two warpgroups multiply, and one or two more decode a packed weight for them."""

    slots: int = 1
    fetched_kib: int = 16  # of codes in flight: the shared memory that the stages leave
    decoder_warps: int = 8
    decoder_registers: int = 64
    registers: int = 160  # of those that multiply


_FP32 = Tiles(64, 64, 32, 4, 3)
_PORTABLE = Tiles(128, 128, 64, 8, 3, parts=2)
_WIDE_TOKENS = 6144  # of tokens wider than this, 16 row tiles would not stay in L2
_MANY_ROWS = 2048  # per expert. From here on, the half tile of zeros that `in_step` may add is cheap.
_TALL_ROWS = 384  # per expert. Tall tiles were faster at 512, and slower at 256.

# Few rows per expert: the time goes to reading weights, so tiles are narrow and deep, to keep many bytes in flight.
_DECODE = ((8, Tiles(16, 64, 256, 4, 3)), (40, Tiles(32, 128, 128, 4, 3)))


def choose_tiles(
    rows_per_expert: float, *matrices: Tensor | None, gathered: bool = False, sums_rows: bool = False, tall: bool = True
) -> Tiles | HopperTiles:
    """`matrices` are all that a kernel moves, each viewed so that its last axis should be the contiguous one.

    The first may be `gathered` by rows. `sums_rows` is for a weight gradient, which has no decode tiles.
    Tiles may be `tall` if the epilogue can do with the few registers that three warpgroups leave it.
    """
    first, *others = [matrix for matrix in matrices if matrix is not None]
    if first.itemsize == 4:
        return _FP32
    gpu = gpu_of(first.device)
    for most_rows, tiles in _DECODE:
        if rows_per_expert <= most_rows and not sums_rows:
            return replace(tiles, stages=gpu.stages(tiles.stages))
    if not suits_hopper_tiles(first, *others, gathered=gathered):
        return replace(_PORTABLE, stages=gpu.stages(_PORTABLE.stages))
    if tall and rows_per_expert >= _TALL_ROWS:
        return HopperTiles(warpgroups=3, stages=3, group=11 if sums_rows else 6)
    if sums_rows:
        return HopperTiles()
    group = 8 if gathered and first.shape[1] > _WIDE_TOKENS else 16
    return HopperTiles(group=group, in_step=rows_per_expert >= _MANY_ROWS)


def suits_hopper_tiles(first: Tensor, *others: Tensor | None, gathered: bool) -> bool:
    if first.itemsize != 2 or not gpu_of(first.device).runs_hopper_kernels:
        return False
    reachable = _can_gather(first) if gathered else suits_tma(first)
    return reachable and all(suits_tma(matrix) for matrix in others if matrix is not None)


def decoding_tiles(code_bits: int, transposed: bool, tall: bool) -> DecodingTiles:
    """`tall` is as in `choose_tiles`. A step of a transposed weight has work for only four warps."""
    tiles = DecodingTiles(stages=3, slots=2, fetched_kib=48) if code_bits == 8 else DecodingTiles()
    if not tall:
        return replace(tiles, decoder_warps=4, registers=208)
    return replace(tiles, decoder_warps=4, decoder_registers=128, registers=176) if transposed else tiles


def gathers_on_hopper(tokens: Tensor, weight: Tensor, num_rows: int) -> bool:
    """True if the Hopper kernels multiply `num_rows` gathered tokens by `weight` [E, N, K], forward and backward."""
    experts, n, _ = weight.shape
    tiles = choose_tiles(num_rows / experts, tokens, weight if weight.stride(2) == 1 else weight.mT, gathered=True)
    return isinstance(tiles, HopperTiles) and n % 8 == 0


def _can_gather(tokens: Tensor) -> bool:
    """The Hopper kernels gather whole chunks of 16 bytes, which they number in 32 bits."""
    return suits_tma(tokens) and tokens.shape[1] % 8 == 0 and tokens.shape[0] * tokens.stride(0) < 2**35
