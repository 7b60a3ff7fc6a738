"""The warps that decode a packed weight into the ring of Hopper's 16-bit GEMMs, in Gluon.

The warpgroups find in shared memory just what they would find there of the widened weight, so every epilogue,
LoRA and the backward pass work unchanged, and no widened weight reaches the GPU's memory.

A segment is 64 bytes of one row's codes: 128 weights, or 64 in the 8-bit formats. Each thread decodes whole segments,
which share their scales. Codes are fetched by TMA ahead of their step, and scales one fetch
ahead into registers. Overhanging rows and columns decode to finite values, which are multiplied by zeros or not stored.
"""

from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ep_moe.kernels.common.gluon import describe, reinterpret, signal, start_load, sync_warps
from ep_moe.kernels.gemm.blocks import column_parts, halves
from ep_moe.kernels.gemm.hopper import schedule
from ep_moe.kernels.gemm.hopper.loader import stage_and_phase
from ep_moe.kernels.gemm.hopper.schedule import BOX
from ep_moe.kernels.quant import unpack
from ep_moe.kernels.quant.ptx_hopper import as_numbers, fp16_at, nf4_pairs
from ep_moe.kernels.quant.weight import QuantizedWeight


@gluon.constexpr_function
def _by_thread(rank, warps):
    """A thread holds all of a segment, whatever the other axes are."""
    ones = [1] * (rank - 1)
    return gl.BlockedLayout([1, *ones], [32, *ones], [warps, *ones], list(reversed(range(rank))))


def decoder(
    weight: QuantizedWeight, code_bits: int, x: Tensor, transposed: bool, fetched_kib: int
) -> tuple[Any, Tensor, Any, dict[str, Any]]:
    """See `Packed.decoder`."""
    rows, columns = 64 if transposed else 128, 512 // code_bits
    boxes = 256 // columns if transposed else 2
    codes = weight.values.flatten(0, -2).view(torch.uint8 if weight.format == "FP8" else torch.int32)
    constants = unpack.decoding_constants(weight, x, columns) | {
        "segment": columns,
        "block_rows": weight.block_size[0],
        "box_rows": rows,
        "fetched_boxes": boxes,
        "fetches": 1024 * fetched_kib // (64 * boxes * rows),  # in flight
    }
    return describe(codes, [rows, 64 // codes.itemsize]), weight.scales, _decode_tiles, constants


@gluon.jit
def _place(tile, fetch, box, sizes, PLAN: gl.constexpr):
    """The first row of a box within its expert's matrix, and the number of its segment within a row."""
    if PLAN.transposed:
        row, segment = fetch * BOX + 0 * box, tile.column // PLAN.segment + box
    elif PLAN.gated:
        row, segment = tile.column // 2 + box * (sizes.n // 2), fetch + 0 * box
    else:
        row, segment = tile.column + box * PLAN.box_rows, fetch + 0 * box
    return row, segment


@gluon.jit
def _start_fetch(source, codes, tile, fetch, count, sizes, PLAN: gl.constexpr):
    buffers, landed = codes
    slot, height = (count.to(gl.uint32) % PLAN.fetches).to(gl.int32), sizes.k if PLAN.transposed else sizes.n
    mbarrier.expect(landed.index(slot), PLAN.fetched_boxes * PLAN.box_rows * 64)
    for box in gl.static_range(PLAN.fetched_boxes):
        row, segment = _place(tile, fetch, box, sizes, PLAN)
        corner = [tile.expert * height + row, segment * buffers.shape[2]]
        start_load(source, corner, landed.index(slot), buffers.index(slot * PLAN.fetched_boxes + box))


@gluon.jit
def _refill(source, codes, tile, fetch, fetches, count, sizes, PLAN: gl.constexpr):
    """The buffer of `fetch`, once every warp has read it."""
    if fetch + PLAN.fetches < fetches:
        _start_fetch(source, codes, tile, fetch + PLAN.fetches, count + fetch, sizes, PLAN)


@gluon.jit
def _fetched(codes, count, PLAN: gl.constexpr):
    buffers, landed = codes
    slot, phase = count.to(gl.uint32) % PLAN.fetches, count.to(gl.uint32) // PLAN.fetches % 2
    mbarrier.wait(landed.index(slot.to(gl.int32)), phase.to(gl.int32))
    SHAPE: gl.constexpr = [PLAN.fetches, PLAN.fetched_boxes * PLAN.box_rows, buffers.shape[2]]
    return reinterpret(buffers, SHAPE, buffers).index(slot.to(gl.int32)).load(_by_thread(2, gl.num_warps()))


@gluon.jit
def _words(data, row, ROW_WORDS: gl.constexpr, index, COUNT: gl.constexpr):
    """Run `index` of COUNT words in each row."""
    column = index * COUNT + gl.arange(0, COUNT, gl.SliceLayout(0, _by_thread(2, gl.num_warps())))[None, :]
    if ROW_WORDS % COUNT:
        column = gl.minimum(column, ROW_WORDS - 1)
    return gl.load(data.to(gl.pointer_type(gl.int32)) + row * ROW_WORDS + column)


@gluon.jit
def _load_scales(scales, tile, fetch, sizes, PLAN: gl.constexpr):
    """Those of each segment, as they are stored: any arithmetic on them would wait for the load."""
    lane = gl.arange(0, PLAN.fetched_boxes * PLAN.box_rows, gl.SliceLayout(1, _by_thread(2, gl.num_warps())))[:, None]
    own, segment = _place(tile, fetch, lane // PLAN.box_rows, sizes, PLAN)
    height = sizes.k if PLAN.transposed else sizes.n
    own, segment = (
        gl.minimum(own + lane % PLAN.box_rows, height - 1),
        gl.minimum(segment, (PLAN.depth - 1) // PLAN.segment),
    )
    row = (tile.expert * gl.cdiv(height, PLAN.block_rows) + own // PLAN.block_rows).to(gl.int64)
    WORDS: gl.constexpr = PLAN.scale_row_bytes // 4
    if PLAN.format == "MXFP4" or PLAN.format == "Q8_0":
        loaded = (_words(scales, row, WORDS, segment, 1),)  # type: tuple
    elif PLAN.format == "NVFP4":
        loaded = _words(scales, row, WORDS, segment, 2), _words(scales, row, WORDS, WORDS - 1, 1)
    elif PLAN.format == "NF4" or (PLAN.short_scales and PLAN.block_columns == 32):
        loaded = (_words(scales, row, WORDS, segment, 2),)
    elif PLAN.format == "Q4_K":
        loaded = _words(scales, row, WORDS, segment // 2, 4), segment % 2
    else:
        COUNT: gl.constexpr = (PLAN.depth + PLAN.block_columns - 1) // PLAN.block_columns
        runs = gl.arange(0, PLAN.segment // PLAN.run, gl.SliceLayout(0, _by_thread(2, gl.num_warps())))[None, :]
        column = gl.minimum((segment * PLAN.segment + runs * PLAN.run) // PLAN.block_columns, COUNT - 1)
        TYPE: gl.constexpr = gl.bfloat16 if PLAN.short_scales else gl.float32
        loaded = (gl.load(scales.to(gl.pointer_type(TYPE)) + row * COUNT + column),)
    return loaded


@gluon.jit
def _own(block):
    """A thread's values in the one order that elementwise operations need. No data moves."""
    return gl.convert_layout(block, _by_thread(len(block.shape), gl.num_warps()), assert_trivial=True)


@gluon.jit
def _groups(block, COUNT: gl.constexpr):
    return _own(block.reshape(block.shape[0], COUNT, block.shape[1] // COUNT))


@gluon.jit
def _half(block, HALF: gl.constexpr):
    """What belongs to the first or the second 64 columns. A single value belongs to both."""
    if block.shape[1] > 1:
        block = _own(halves(block)[HALF])
    return block


@gluon.jit
def _half_of_chunk(words, HALF: gl.constexpr):
    """The same of 128 columns that are stored in four parts, thread by thread."""
    parts = words.reshape(words.shape[0], 4, 2, words.shape[1] // 8).permute(0, 1, 3, 2)
    return _own(gl.split(parts)[HALF].reshape(words.shape[0], words.shape[1] // 2))


@gluon.jit
def _q4_k_factors(words, segment, d, HALF: gl.constexpr):
    """d times the factors of two groups. `words` hold those of a block's first segment and of its second."""
    own = gl.where(segment == 0, words[0], words[1])
    factors = _own(halves(unpack.byte_values(own, 128))[HALF])
    return gl.fma(factors, d, -128 * d)


@gluon.jit
def _q4_k(words, header, segment, HALF: gl.constexpr):
    """Codes are masked in twos and read as fp16: 2^-24 times a low nibble, and 2^-20 times a high one."""
    head, first, second, third = [_own(word) for word in column_parts(header, 4)]
    scale = _q4_k_factors(unpack.six_bit_words(first, third), segment, fp16_at(head, 0), HALF)
    minimum = _q4_k_factors(unpack.six_bit_words(second, third >> 4), segment, fp16_at(head, 1), HALF)
    low, high = (words & 0x000F000F, words >> 8 & 0x000F000F), (words & 0x00F000F0, words >> 8 & 0x00F000F0)
    pairs = [[fp16_at(word, pair % 2) for word in (low, high)[pair // 2]] for pair in (0, 1, 2, 3)]
    scale = gl.join(scale * 2.0**24, scale * 2.0**20).reshape(words.shape[0], 4)
    minimum = gl.join(minimum, minimum).reshape(words.shape[0], 4)
    return gl.fma(_groups(unpack.in_order(pairs, 64), 4), _groups(scale, 4), -_groups(minimum, 4))


@gluon.jit
def _decode(codes, scales, HALF: gl.constexpr, DTYPE: gl.constexpr, PLAN: gl.constexpr):
    """64 columns of each segment."""
    scale = scales[0]
    if PLAN.segment == 128:
        codes = _half_of_chunk(codes, HALF) if PLAN.chunk == 128 else _half(codes, HALF)
    if PLAN.format == "FP8":
        numbers = codes.to(gl.float8e4nv, bitcast=True).to(gl.float16).to(gl.float32)
        block = _groups(numbers, scale.shape[1]) * _groups(scale, scale.shape[1])
    elif PLAN.format == "Q8_0":
        d = unpack.split_words(scale, 2).to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)
        block = unpack.scaled(_own(unpack.ordered_codes(codes, 32768, 4, 32)), _groups(d, 2), 32768 + 128, PLAN)
    elif PLAN.format == "Q4_K":
        block = _q4_k(codes, scale, scales[1], HALF)
    elif PLAN.format == "NF4":
        block = as_numbers(_own(nf4_pairs(codes, _half(scale, HALF).to(gl.float32, bitcast=True), DTYPE)), DTYPE)
    elif PLAN.format == "NVFP4":
        scale = _own(unpack.scales_in_words(_half(scale, HALF), PLAN)) * scales[1].to(gl.float32, bitcast=True)
        block = _groups(unpack.four_bit_values(codes, 64, PLAN), 4).to(gl.float32) * _groups(scale, 4)
    else:
        if scale.dtype == gl.int32:
            scale = unpack.scales_in_words(scale, PLAN)
        scale = _half(scale, HALF)
        values = _groups(unpack.four_bit_values(codes, 64, PLAN), scale.shape[1])
        block = unpack.times_scale(values, _groups(scale, scale.shape[1]), PLAN)
    return _own(block.to(DTYPE).reshape(codes.shape[0], BOX))


@gluon.jit
def _claim(ring, turn, PLAN: gl.constexpr):
    stage, phase = stage_and_phase(turn, PLAN)
    mbarrier.wait(ring.freed.index(stage), phase ^ 1)
    return stage


@gluon.jit
def _fill(ring, turn, codes, scales, HALF: gl.constexpr, PLAN: gl.constexpr):
    """A stage takes one half of each segment, or if the weight is transposed, 64 rows of whole segments."""
    stage = _claim(ring, turn, PLAN)
    block = _decode(codes, scales, HALF, ring.rights.dtype, PLAN)
    if PLAN.transposed:
        if PLAN.segment == 128:
            block = gl.join(block, _decode(codes, scales, 1, ring.rights.dtype, PLAN)).permute(0, 2, 1)
        block = block.reshape(PLAN.fetched_boxes, BOX, PLAN.segment).permute(1, 0, 2).reshape(BOX, PLAN.n)
    ring.rights.index(stage).reshape(block.shape).store(block)
    signal(ring.filled.index(stage))


@gluon.jit
def _decode_tiles(source, all_scales, codes, sizes, ring, queue, PLAN: gl.constexpr):
    STEPS: gl.constexpr = 1 if PLAN.transposed else PLAN.segment // BOX  # that one fetch serves
    steps = gl.cdiv(sizes.k, BOX)
    fetches = gl.cdiv(steps, STEPS)
    number, turn, count = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    tile = schedule.pop(queue, number, 0)
    while tile.expert < sizes.experts:
        coming = _load_scales(all_scales, tile, 0, sizes, PLAN)
        for fetch in range(gl.minimum(fetches, PLAN.fetches)):
            _start_fetch(source, codes, tile, fetch, count + fetch, sizes, PLAN)
        for fetch in range(fetches):
            if PLAN.fetches == 1:  # the only buffer is refilled before its codes are decoded
                words = _fetched(codes, count + fetch, PLAN)
                sync_warps()
                _refill(source, codes, tile, fetch, fetches, count, sizes, PLAN)
            scales, coming = coming, _load_scales(all_scales, tile, gl.minimum(fetch + 1, fetches - 1), sizes, PLAN)
            if PLAN.fetches > 1:
                words = _fetched(codes, count + fetch, PLAN)
            _fill(ring, turn + STEPS * fetch, words, scales, 0, PLAN)
            if PLAN.fetches > 1:
                _refill(source, codes, tile, fetch, fetches, count, sizes, PLAN)
            if STEPS == 2:  # noqa: SIM102, as only the outer test is made at compile time
                if PLAN.depth % PLAN.segment == 0 or 2 * fetch + 1 < steps:
                    _fill(ring, turn + 2 * fetch + 1, words, scales, 1, PLAN)
        end = turn + steps + PLAN.low_rank_steps + PLAN.saved_steps
        for other in range(turn + steps, end):  # the loader fills these alone
            signal(ring.filled.index(_claim(ring, other, PLAN)))
        number, turn, count = number + 1, end, count + fetches
        tile = schedule.pop(queue, number, 0)
