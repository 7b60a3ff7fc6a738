"""The formats in which a weight is a 4-bit code's value times its block's scale: the layout, in PyTorch.

    format  a code's value              scales
    MXFP4   E2M1                        an exponent byte for 32 weights; rows are padded to whole 32-bit words
    NVFP4   E2M1                        an E4M3 byte for 16 weights, padded alike, then the matrix's fp32 scale
    INT4    code - 8                    bf16 or fp32 for each group
    NF4     a normal quantile           fp32 for 64 weights

As in repack.py, the codes of a chunk are stored thread by thread. A word holds one thread's 8 codes out of 32.
Every row of NVFP4 repeats its matrix's scale, so that rows can be joined, chosen and moved as in the other formats.
"""

import math

import torch
from torch import Tensor

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
CODE_VALUES = {"MXFP4": E2M1, "NVFP4": E2M1, "INT4": tuple(float(code - 8) for code in range(16)), "NF4": NF4}


def chunk_size(columns: int) -> int:
    return math.gcd(columns, 128)


def pack_codes(codes: Tensor, format: str) -> Tensor:
    """The bytes [R, K / 2] of uint8 codes [R, K]."""
    words = codes.unflatten(1, (-1, chunk_size(codes.shape[1]) // 32, 4, 4, 2)).permute(0, 1, 4, 2, 3, 5)
    if format != "NF4":  # a pair lies 16 bits apart, and one mask moves both into two bf16 numbers
        words = words.mT
    nibbles = words.flatten(1)
    return nibbles[:, ::2] | nibbles[:, 1::2] << 4


def split_nibbles(data: Tensor) -> Tensor:
    """One code a byte, the low nibble first."""
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def decode_codes(values: Tensor, format: str) -> Tensor:
    """The fp32 values [R, K] of the codes, before scaling."""
    words = split_nibbles(values).unflatten(1, (-1, 4, chunk_size(2 * values.shape[1]) // 32, 8))
    pairs = words.unflatten(4, (4, 2)) if format == "NF4" else words.unflatten(4, (2, 4)).mT
    return code_values(format, values.device)[pairs.permute(0, 1, 3, 4, 2, 5).flatten(1).int()]


def code_values(format: str, device: torch.device) -> Tensor:
    return torch.tensor(CODE_VALUES[format], dtype=torch.float32, device=device)
