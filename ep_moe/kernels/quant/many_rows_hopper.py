"""The weight-only GEMM for 4-bit experts that have many rows each, in Gluon. weight_only.py gives the shapes.

The tile is computed transposed. Two warpgroups each decode half of its weight rows into registers, as the left operand
of their tensor cores, so no decoded weight passes through shared memory. The rows of x are the right operand, whose
size is free: an expert's last tile multiplies only the quarters that it has.

Four more warps fill a ring with steps of 64 columns of x. Every other step also brings 128 columns of codes and scales.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.tools.ragged_tma import to_ragged_indices

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.common.activations import Activation, activate
from ep_moe.kernels.common.gluon import (
    describe_rows,
    new_barriers,
    new_buffers,
    reinterpret,
    signal,
    start_copy,
    start_load,
)
from ep_moe.kernels.common.runtime import gpu_of, launch
from ep_moe.kernels.gemm.blocks import column_parts, halves
from ep_moe.kernels.gemm.hopper import schedule
from ep_moe.kernels.gemm.hopper.loader import stage_and_phase
from ep_moe.kernels.gemm.hopper.pipeline import store_box
from ep_moe.kernels.gemm.hopper.schedule import BOX, Sizes
from ep_moe.kernels.gemm.tiles import Tiles
from ep_moe.kernels.quant import unpack
from ep_moe.kernels.quant.operand_hopper import (
    beside,
    copy_step,
    first_words,
    gates_and_ups,
    operand_layout,
    weight_rows_of,
)
from ep_moe.kernels.quant.ptx_hopper import as_numbers, nf4_pairs
from ep_moe.kernels.quant.weight import QuantizedWeight

_COPIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class _Ring(NamedTuple):
    inputs: Any  # [stages, m, 64]
    codes: Any  # [fetches, n, 16] words
    scales: Any
    filled: Any
    freed: Any


def multiply_into(
    out: Tensor, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, offsets: Tensor, pairs: Tensor | None,
    activation: Activation | None, tiles: Tiles, **constants: Any,
) -> None:  # fmt: skip
    """`constants` are as for `few_rows_kernel`."""
    experts, n, depth = weight.shape
    # The most fetches that the ring holds at once. They are closest together from a tile's last step on.
    fetches = sum((turn - 1) % (depth // BOX.value) % 2 == 0 for turn in range(tiles.stages))
    fetches, constants["gathers"] = max(fetches, cdiv(tiles.stages, 2)), pairs is not None
    plan = unpack.decoding_plan(tiles, weight, x, fetches=fetches, sums_rows=False, low_rank_steps=0, **constants)
    row_tiles = min(len(out), (len(out) + experts * (tiles.m - 1)) // tiles.m)
    launch(
        _many_rows_kernel, min(row_tiles * cdiv(n, tiles.n), gpu_of(x.device).multiprocessors), x,
        describe_rows(out, [tiles.m // 4, tiles.n // (4 if constants["gated"] else 2)]),
        describe_rows(x, [tiles.m, BOX.value]) if pairs is None else x, pairs, weight.values, weight.scales, bias,
        offsets, x.new_zeros(1, dtype=torch.int32), experts, activation and activation.limit, plan,
        activation and activation.name, num_warps=4,
    )  # fmt: skip


@gluon.jit
def _find_tokens(pairs, tile, PLAN: gl.constexpr):
    """Where each quarter's tokens start, in chunks of 16 bytes. Rows past the expert's last repeat it."""
    row = tile.row + gl.arange(0, PLAN.m // 4, gl.SliceLayout(1, _COPIES))
    rows = [gl.minimum(row + quarter * (PLAN.m // 4), tile.length - 1) for quarter in (0, 1, 2, 3)]
    found = [gl.load(pairs + tile.start + own) for own in rows]
    return [pair.to(gl.uint32) // PLAN.top_k * (PLAN.depth // 8) for pair in found]


@gluon.jit
def _gather(x, tokens, tile, step, ring, stage, PLAN: gl.constexpr):
    quarters = reinterpret(ring.inputs, [4 * PLAN.stages, PLAN.m // 4, BOX], ring.inputs)
    columns = x + step * BOX + gl.arange(0, BOX, gl.SliceLayout(0, _COPIES))[None, :]
    for quarter in gl.static_range(4):
        if tile.row + quarter * (PLAN.m // 4) < tile.length:
            start_copy(quarters.index(4 * stage + quarter), columns + tokens[quarter].to(gl.int64)[:, None] * 8)


@gluon.jit
def _load_tiles(x, pairs, values, scales, offsets, counter, experts, ring, queue, PLAN: gl.constexpr):
    STEPS: gl.constexpr = PLAN.depth // BOX
    SCALE_WORDS: gl.constexpr = PLAN.scale_row_bytes // 4
    sizes = Sizes(experts, gl.to_tensor(PLAN.height), gl.to_tensor(PLAN.depth))
    tile, cursor = schedule.find_tile(gl.program_id(0), schedule.first_cursor(offsets), offsets, sizes, PLAN)
    number, slot = gl.to_tensor(0), gl.to_tensor(0)
    schedule.push(queue, number, tile)
    while tile.expert < experts:
        tokens = () if pairs is None else _find_tokens(pairs, tile, PLAN)
        codes = first_words(values, tile.expert, tile.column // PLAN.n, PLAN.depth // 8, 16, 4, PLAN)
        factors = first_words(scales, tile.expert, tile.column // PLAN.n, SCALE_WORDS, ring.scales.shape[2], 1, PLAN)
        for step in range(STEPS):
            stage, phase = stage_and_phase(number * STEPS + step, PLAN)
            mbarrier.wait(ring.freed.index(stage), phase ^ 1)
            if step % 2 == 0:
                copy_step(ring.codes.index(slot), codes, None, step // 2, PLAN.depth // 8, PLAN)
                copy_step(ring.scales.index(slot), factors, None, step // 2, SCALE_WORDS, PLAN)
                slot = gl.where(slot == PLAN.fetches - 1, 0, slot + 1)
            if pairs is None:
                mbarrier.expect(ring.filled.index(stage), 2 * PLAN.m * BOX)
                outer, middle, inner = to_ragged_indices(tile.start, tile.length, tile.row)
                start_load(x, [outer, middle, inner, step * BOX], ring.filled.index(stage), ring.inputs.index(stage))
            else:
                _gather(x, tokens, tile, step, ring, stage, PLAN)
            async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
        index = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
        tile, cursor = schedule.find_tile(index, cursor, offsets, sizes, PLAN)
        number += 1
        schedule.push(queue, number, tile)


@gluon.constexpr_function
def _sums_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _decode(words, scales, HALF: gl.constexpr, DTYPE: gl.constexpr, PLAN: gl.constexpr):
    """One step of a fetch, as a left operand."""
    ROWS: gl.constexpr = words.shape[0]
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _sums_layout(64), 2)
    if PLAN.chunk == 128:  # stored in four parts, thread by thread
        words = gl.split(words.reshape(ROWS, 4, 2, 2).permute(0, 1, 3, 2))[HALF].reshape(ROWS, 8)
    else:
        words = halves(words)[HALF]
    scale = halves(unpack.scales_in_words(scales, PLAN))[HALF]
    if PLAN.format == "NF4":
        doubled = nf4_pairs(words, beside(scale, words), DTYPE)
        block = as_numbers(gl.convert_layout(doubled, OPERAND, assert_trivial=True), DTYPE)
    else:
        codes = unpack.four_bit_values(words, 64, PLAN).reshape(ROWS, scale.shape[1], 64 // scale.shape[1])
        block = unpack.times_scale(codes, beside(scale, codes), PLAN).reshape(ROWS, 64)
        block = gl.convert_layout(block, OPERAND, assert_trivial=True).to(DTYPE)
    return block


@gluon.jit
def _start_product(left, inputs, total, FIRST: gl.constexpr, COUNT: gl.constexpr):
    left = gl.convert_layout(left, gl.DotOperandLayout(0, _sums_layout(COUNT), 2), assert_trivial=True)
    return warpgroup_mma(left, inputs.slice(FIRST, COUNT).permute((1, 0)), total, is_async=True)


@gluon.jit
def _start_step(totals, left, ring, stage, FIRST: gl.constexpr, SECOND: gl.constexpr, PLAN: gl.constexpr):
    inputs = ring.inputs.index(stage).reshape([PLAN.m, BOX])
    running = (_start_product(left, inputs, totals[0], 0, FIRST),)  # type: tuple
    if SECOND:
        running += (_start_product(left, inputs, totals[1], FIRST, SECOND),)
    return running


@gluon.jit
def _await_stage(ring, turn, PLAN: gl.constexpr):
    stage, phase = stage_and_phase(turn, PLAN)
    mbarrier.wait(ring.filled.index(stage), phase)
    return stage


@gluon.jit
def _add_fetch(
    totals, ring, turn, fetch, STEPS: gl.constexpr, FIRST: gl.constexpr, SECOND: gl.constexpr, GROUP: gl.constexpr,
    PLAN: gl.constexpr,
):  # fmt: skip
    """The one or two steps of a fetch of codes. The second is decoded while the tensor cores run the first."""
    ROWS: gl.constexpr = PLAN.n // 2
    slot, stage = (fetch.to(gl.uint32) % PLAN.fetches).to(gl.int32), _await_stage(ring, turn, PLAN)
    last = stage
    if STEPS == 2:
        last = _await_stage(ring, turn + 1, PLAN)
    if PLAN.gathers:
        fence_async_shared()  # unlike TMA, copies are not ordered with the tensor cores' reads
    words = ring.codes.index(slot).slice(GROUP * ROWS, ROWS).load(operand_layout(ROWS, 4, 16, PLAN.chunk // 32))
    scales = ring.scales.index(slot).slice(GROUP * ROWS, ROWS).load(operand_layout(ROWS, 4, ring.scales.shape[2], 0))
    running = _start_step(totals, _decode(words, scales, 0, ring.inputs.dtype, PLAN), ring, stage, FIRST, SECOND, PLAN)
    if STEPS == 2:
        left = _decode(words, scales, 1, ring.inputs.dtype, PLAN)
        running = _start_step(running, left, ring, last, FIRST, SECOND, PLAN)
        warpgroup_mma_wait(len(running), [scales])
        signal(ring.freed.index(stage))
    done = warpgroup_mma_wait(0, running)
    signal(ring.freed.index(last))
    return done if SECOND else (done,)


@gluon.jit
def _multiply(totals, ring, number, FIRST: gl.constexpr, SECOND: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    STEPS: gl.constexpr = PLAN.depth // BOX
    turn, fetched = number * STEPS, number * ((STEPS + 1) // 2)
    for fetch in range(STEPS // 2):
        totals = _add_fetch(totals, ring, turn + 2 * fetch, fetched + fetch, 2, FIRST, SECOND, GROUP, PLAN)
    if STEPS % 2:
        totals = _add_fetch(totals, ring, turn + STEPS - 1, fetched + STEPS // 2, 1, FIRST, SECOND, GROUP, PLAN)
    return totals


@gluon.jit
def _scale_and_shift(box, epilogue, tile, GROUP: gl.constexpr, PLAN: gl.constexpr):
    _, scales, bias, _ = epilogue
    ROWS: gl.constexpr = box.shape[0]
    lane = GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, box.type.layout))
    weight_rows = weight_rows_of(lane, tile.expert, tile.column // PLAN.n, PLAN)
    if PLAN.format == "NVFP4":
        box *= unpack.matrix_scale(scales, weight_rows, PLAN)[:, None]
    if bias is not None:
        box += gl.load(bias + weight_rows).to(gl.float32)[:, None]
    return box


@gluon.jit
def _run_tile(
    epilogue, ring, staging, tile, number, stores, FIRST: gl.constexpr, SECOND: gl.constexpr, NAME: gl.constexpr,
    GROUP: gl.constexpr, PLAN: gl.constexpr,
):  # fmt: skip
    """Of FIRST + SECOND rows, since a tensor's sizes are powers of two."""
    ROWS: gl.constexpr = PLAN.n // 2
    QUARTER: gl.constexpr = PLAN.m // 4
    totals = (gl.zeros([ROWS, FIRST], gl.float32, _sums_layout(FIRST)),)  # type: Any
    if SECOND:
        totals += (gl.zeros([ROWS, SECOND], gl.float32, _sums_layout(SECOND)),)
    totals = _multiply(totals, ring, number, FIRST, SECOND, GROUP, PLAN)
    totals = [_scale_and_shift(total, epilogue, tile, GROUP, PLAN) for total in totals]
    boxes = column_parts(totals[0], FIRST // QUARTER) + totals[1:]
    for quarter in gl.static_range(len(boxes)):
        box, column = boxes[quarter], tile.column + GROUP * ROWS
        if PLAN.gated:
            gate, up = gates_and_ups(box)
            box, column = activate(gate, up, epilogue[3], NAME, PTX=True)[0], column // 2
        elif NAME is not None:
            box = activate(box, box, epilogue[3], NAME, PTX=True)[0]
        row = tile.row + quarter * QUARTER
        stores = store_box(epilogue[0], tile.start, tile.length, row, column, box.permute(1, 0), staging, stores)
    return stores


@gluon.jit
def _work(epilogue, experts, ring, queue, staging, NAME: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    QUARTER: gl.constexpr = PLAN.m // 4
    number, stores = gl.to_tensor(0), gl.to_tensor(0)
    tile = schedule.pop(queue, number, 0)
    while tile.expert < experts:
        rows = tile.length - tile.row
        if rows > 3 * QUARTER:
            stores = _run_tile(epilogue, ring, staging, tile, number, stores, 4 * QUARTER, 0, NAME, GROUP, PLAN)
        elif rows > 2 * QUARTER:
            stores = _run_tile(epilogue, ring, staging, tile, number, stores, 2 * QUARTER, QUARTER, NAME, GROUP, PLAN)
        elif rows > QUARTER:
            stores = _run_tile(epilogue, ring, staging, tile, number, stores, 2 * QUARTER, 0, NAME, GROUP, PLAN)
        else:
            stores = _run_tile(epilogue, ring, staging, tile, number, stores, QUARTER, 0, NAME, GROUP, PLAN)
        number += 1
        tile = schedule.pop(queue, number, 0)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["experts"])
def _many_rows_kernel(
    out, x, pairs, values, scales, bias, offsets, counter, experts, limit, PLAN: gl.constexpr, NAME: gl.constexpr
):
    if pairs is None:
        inputs = new_buffers(x, PLAN.stages)
    else:
        inputs = gl.allocate_shared_memory(out.dtype, [PLAN.stages, PLAN.m, BOX], gl.NVMMASharedLayout(128, 16, 2))
    ring = _Ring(
        inputs,
        gl.allocate_shared_memory(gl.int32, [PLAN.fetches, PLAN.n, 16], _PLAIN),
        gl.allocate_shared_memory(gl.int32, [PLAN.fetches, PLAN.n, PLAN.scale_words // 2], _PLAIN),
        new_barriers(PLAN.stages, 128 + (pairs is None)),
        new_barriers(PLAN.stages, 2),
    )
    queue, epilogue = schedule.new_queue(2), (out, scales, bias, limit)
    stagings = new_buffers(out, 2), new_buffers(out, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_work, (epilogue, experts, ring, queue, stagings[0], NAME, 0, PLAN)),
            (_work, (epilogue, experts, ring, queue, stagings[1], NAME, 1, PLAN)),
            (_load_tiles, (x, pairs, values, scales, offsets, counter, experts, ring, queue, PLAN)),
        ],
        [4, 4],
        [208, 88],
    )
