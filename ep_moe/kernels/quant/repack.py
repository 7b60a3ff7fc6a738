"""GGUF blocks, rearranged at the same size into two arrays of bytes for each row, and read back in plain PyTorch.

    format  values                                                      scales
    Q8_0    codes + 128                                                 fp16 d for 32 weights
    Q4_K    4-bit codes                                                 the 16 bytes that open a block of 256
    Q6_K    all low 4 bits, all high 2 bits, all int8 scales + 128      fp16 d for 256 weights

Four threads share a row of a tensor-core operand, and take turns at pairs of weights. Within a chunk the codes are
stored thread by thread, so each reads its own with one load. Narrow codes share the bytes of a 32-bit word: its
lowest bits hold four consecutive codes, the bits above them the next four.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    weights: int
    value_bytes: int
    scale_bytes: int


BLOCKS = {"Q8_0": Block(32, 32, 2), "Q4_K": Block(256, 128, 16), "Q6_K": Block(256, 208, 2)}


def repack(data: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The values and scales of rows [R, bytes] as GGUF stores them."""
    block = BLOCKS[format]
    blocks = data.unflatten(1, (-1, block.value_bytes + block.scale_bytes))
    if format == "Q8_0":
        return _pack(blocks[..., 2:] ^ 128, 8), blocks[..., :2].flatten(1)
    if format == "Q4_K":
        return _pack(_fields(blocks[..., 16:], 4, 32), 4), blocks[..., :16].flatten(1)
    low, high, scales, d = blocks.split([128, 64, 16, 2], 2)
    planes = _pack(_fields(low, 4, 64), 4), _pack(_fields(high, 2, 32), 2), scales.flatten(1) ^ 128
    return torch.cat(planes, 1), d.flatten(1)


def decode(values: Tensor, scales: Tensor, format: str) -> Tensor:
    """The fp32 weights [R, K] of repacked rows."""
    if format == "Q8_0":
        codes = _unpack(values, 8).unflatten(1, (-1, 32))
        return (scales.view(torch.float16).float()[..., None] * (codes.float() - 128)).flatten(1)
    if format == "Q4_K":
        head, first, second, third = scales.unflatten(1, (-1, 4, 4)).unbind(2)
        d, d_min = head.view(torch.float16).float().split(1, 2)
        scale = d * torch.cat([first & 63, third & 15 | first >> 6 << 4], 2)
        minimum = d_min * torch.cat([second & 63, third >> 4 | second >> 6 << 4], 2)
        return (scale[..., None] * _unpack(values, 4).unflatten(1, (-1, 8, 32)) - minimum[..., None]).flatten(1)
    blocks = scales.shape[1] // 2
    low, high, factors = values.split([128 * blocks, 64 * blocks, 16 * blocks], 1)
    scale = scales.view(torch.float16).float()[..., None] * (factors.unflatten(1, (-1, 16)).float() - 128)
    codes = (_unpack(low, 4) | _unpack(high, 2) << 4).unflatten(1, (-1, 16, 16))
    return (scale[..., None] * (codes.float() - 32)).flatten(1)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """One code a byte, where each `run` of bytes holds so many codes in its lowest bits, then the next above them."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(1)


def _turns(bits: int) -> int:
    """Pairs that each thread has in a chunk. A row of Q8_0 can be as short as 32."""
    return 4 if bits == 8 else 16


def _pack(codes: Tensor, bits: int) -> Tensor:
    by_thread = codes.flatten(1).unflatten(1, (-1, _turns(bits), 4, 2)).transpose(2, 3).flatten(1)
    words, *others = by_thread.unflatten(1, (-1, 8 // bits, 4)).unbind(2)
    for index, field in enumerate(others, 1):
        words = words | field << index * bits
    return words.flatten(1)


def _unpack(words: Tensor, bits: int) -> Tensor:
    return _fields(words, bits, 4).unflatten(1, (-1, 4, _turns(bits), 2)).transpose(2, 3).flatten(1)
