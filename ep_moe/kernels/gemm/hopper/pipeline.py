"""The main loop that the Hopper GEMMs share. Each warpgroup takes 64 rows of a tile, and idles if there are none.

A kernel supplies its epilogue as `FINISH`, which gets results in boxes of 64 by 64, and stores them with `store_box`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.tools.ragged_tma import to_ragged_indices

from ep_moe.kernels.common.gluon import matrix_at, new_barriers, new_buffers, signal, sync_warps
from ep_moe.kernels.gemm.blocks import column_parts, halves
from ep_moe.kernels.gemm.hopper import schedule
from ep_moe.kernels.gemm.hopper.loader import load_tiles, new_ring, saved_buffer, stage_and_phase
from ep_moe.kernels.gemm.hopper.schedule import BOX

BOX_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))

_start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # renamed after Triton 3.6


@gluon.jit
def store_box(matrix, start, length, row, column, box, staging, stores):
    """Store `box` among `length` rows from `start`, through shared memory. Return the new count of `stores`."""
    slot = (stores.to(gl.uint32) % staging.shape[0]).to(gl.int32)
    box = box.to(matrix.dtype)
    tma.store_wait(staging.shape[0] - 1)
    sync_warps()
    matrix_at(staging, slot).store(box)
    fence_async_shared()
    sync_warps()
    outer, middle, inner = to_ragged_indices(start, length, row)
    _start_store(matrix, [outer, middle, inner, column], staging.index(slot))
    return stores + 1


@gluon.jit
def read_saved(ring, turn, GROUP: gl.constexpr, PLAN: gl.constexpr):
    """A box of saved gates and one of up values, which are the gates again if there are none."""
    stage, phase = stage_and_phase(turn, PLAN)
    mbarrier.wait(ring.filled.index(stage), phase)
    gate = saved_buffer(ring, stage, GROUP, 0, PLAN).reshape([BOX, BOX]).load(BOX_LAYOUT)
    up = saved_buffer(ring, stage, GROUP, 1, PLAN).reshape([BOX, BOX]).load(BOX_LAYOUT) if PLAN.inputs == 2 else gate
    fence_async_shared()
    _free(ring, turn, PLAN)
    return gate.to(gl.float32), up.to(gl.float32)


@gluon.jit
def _boxes(total, PLAN: gl.constexpr):
    """Each entry is one box, or a box of gates and one of up values."""
    if PLAN.gated or PLAN.interleaved:
        gate, up = halves(total) if PLAN.gated else total.reshape(BOX, PLAN.n // 2, 2).split()
        gates, ups = halves(gate), halves(up)
        return (gates[0], ups[0]), (gates[1], ups[1])
    else:
        return [(gl.convert_layout(part, BOX_LAYOUT, assert_trivial=True),) for part in column_parts(total, 4)]


@gluon.jit
def _free(ring, turn, PLAN: gl.constexpr):
    signal(ring.freed.index(stage_and_phase(turn, PLAN)[0]))


@gluon.jit
def _start_step(total, ring, turn, ADDS: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    stage, phase = stage_and_phase(turn, PLAN)
    left = matrix_at(ring.lefts[GROUP], stage)
    if PLAN.sums_rows:
        left = left.permute((1, 0))
    if PLAN.transposed:
        right = matrix_at(ring.rights, stage)
    else:
        right = ring.rights.index(stage).reshape([PLAN.n, BOX]).permute((1, 0))
    mbarrier.wait(ring.filled.index(stage), phase)
    if PLAN.gathers or PLAN.decodes:
        fence_async_shared()  # unlike TMA, copies and stores are not ordered with the tensor cores' reads
    return warpgroup_mma(left, right, total, use_acc=ADDS, is_async=True)


@gluon.jit
def _end_step(running, ring, turn, PLAN: gl.constexpr):
    """The stage is freed before the next is waited for. Meanwhile the other warpgroups keep the tensor cores busy."""
    total = warpgroup_mma_wait(0, [running])
    _free(ring, turn, PLAN)
    return total


@gluon.jit
def _work(
    sizes, ring, queue, staging, operands,
    BEGIN: gl.constexpr, FINISH: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr,
):  # fmt: skip
    # ptxas limits an instruction to the registers that a thread starts with. With a third warpgroup, 256 columns
    # do not fit in those.
    COLUMNS: gl.constexpr = 256 if PLAN.warpgroups + PLAN.decodes == 2 else 128
    number, turn, stores = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    tile = schedule.pop(queue, number, GROUP * BOX)
    while tile.expert < sizes.experts:
        height, steps = schedule.height_and_steps(sizes, tile.length, PLAN)
        end = turn + steps
        if PLAN.in_step or tile.row < height:
            unset = gl.zeros([BOX, PLAN.n], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16]))
            running = _start_step(unset, ring, turn, False, GROUP, PLAN)
            begun = () if BEGIN is None else BEGIN(operands, tile, ring, end)
            total = _end_step(running, ring, turn, PLAN)
            for step in range(turn + 1, end):
                total = _end_step(_start_step(total, ring, step, True, GROUP, PLAN), ring, step, PLAN)
            stores = FINISH(operands, sizes, tile, _boxes(total, PLAN), staging, stores, begun, GROUP, PLAN)
        else:
            for step in range(turn, end + PLAN.saved_steps):
                stage, phase = stage_and_phase(step, PLAN)
                mbarrier.wait(ring.filled.index(stage), phase)
                _free(ring, step, PLAN)
        number, turn = number + 1, end + PLAN.saved_steps
        tile = schedule.pop(queue, number, GROUP * BOX)
    tma.store_wait(0)


@gluon.jit
def _decode(sources, codes, sizes, ring, queue, DECODE: gl.constexpr, PLAN: gl.constexpr):
    """A partition's function cannot itself be an argument."""
    DECODE(sources.right, sources.scales, codes, sizes, ring, queue, PLAN)


@gluon.jit
def run(
    sources, offsets, counter, sizes, operands,
    BEGIN: gl.constexpr, FINISH: gl.constexpr, DECODE: gl.constexpr, PLAN: gl.constexpr,
):  # fmt: skip
    """The epilogue's `operands` start with a descriptor of boxes. `BEGIN` may add to them as each tile starts.

    `DECODE` is the partition that decodes a packed weight, or None.
    """
    ring, queue = new_ring(operands[0], sources.right, PLAN), schedule.new_queue(PLAN.warpgroups + PLAN.decodes)
    stagings = [new_buffers(operands[0], PLAN.slots) for _ in ring.lefts]
    LOADERS: gl.constexpr = 4 if PLAN.gathers else 1
    if PLAN.decodes:
        codes = new_buffers(sources.right, PLAN.fetches * PLAN.fetched_boxes), new_barriers(PLAN.fetches, 1)
        fence_async_shared()
        gl.warp_specialize(
            [
                (_work, (sizes, ring, queue, stagings[0], operands, BEGIN, FINISH, 0, PLAN)),
                (_work, (sizes, ring, queue, stagings[1], operands, BEGIN, FINISH, 1, PLAN)),
                (_decode, (sources, codes, sizes, ring, queue, DECODE, PLAN)),
                (load_tiles, (sources, offsets, counter, sizes, ring, queue, PLAN)),
            ],
            [4, PLAN.decoder_warps, LOADERS],
            [PLAN.registers, PLAN.decoder_registers, 32],
        )
    else:
        fence_async_shared()
        gl.warp_specialize(
            [
                (_work, (sizes, ring, queue, stagings[group], operands, BEGIN, FINISH, group, PLAN))
                if group < PLAN.warpgroups
                else (load_tiles, (sources, offsets, counter, sizes, ring, queue, PLAN))
                for group in (0, 1, 2, 3)[: PLAN.warpgroups + 1]
            ],
            [4, LOADERS] if PLAN.warpgroups == 2 else [4, 4, LOADERS],
            [232, 40] if PLAN.warpgroups == 2 else [160, 160, 32],
        )
