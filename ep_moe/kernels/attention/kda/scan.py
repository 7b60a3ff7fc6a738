"""The inter-chunk half of the chunked delta rule: carries the state S [key, value] along, and writes the outputs.

For each chunk: u = solver·(v - keys·S), out = queries·S + scores·u, and S ← decay·S + keys_at_endᵀ·u.
Everything is transposed. The state and u are then left operands, which stay in registers from product to product.
"""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.attention.kda.chunks import Chunks
from ep_moe.kernels.attention.kda.packing import Requests, find_slot, span_of, tile_of
from ep_moe.kernels.common.runtime import gpu_of, launch


def scan_chunks(
    out: Tensor,
    final: Tensor,
    initial: Tensor | None,
    chunks: Chunks,
    v: Tensor,
    starts: Tensor,
    shortest: int,
    requests: Requests | None = None,
) -> None:
    """Without `requests`, sequence s has state s. `final` may be `initial`."""
    (tokens, heads, value_dim), key_tile = v.shape, chunks.keys.shape[2]
    values = min(tile_of(value_dim), 64 if v.itemsize == 2 else 16)
    # Three stages take 219 KiB of shared memory.
    stages = 3 if gpu_of(v.device).mma == "wgmma" and key_tile <= 128 and v.itemsize == 2 else 1
    launch(
        _scan_kernel, (len(starts) - 1) * heads * cdiv(value_dim, values), v,
        out, final, initial, *chunks, v, starts, *(requests or (None, None)), len(final), tokens, shortest,
        HEADS=heads, KEY=final.shape[2], KEY_TILE=key_tile, VALUE=value_dim, VALUES=values,
        ROWS=chunks.scores.shape[2], STAGES=stages,
    )  # fmt: skip


@triton.jit
def _load_rows(tensor, first, inside, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    offsets = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(tensor + first * WIDTH + offsets, inside, 0.0)


@triton.jit(
    do_not_specialize=["num_slots", "tokens", "shortest"],
    do_not_specialize_on_alignment=["starts", "slots", "seq_lens"],
)
def _scan_kernel(
    out, final, initial, queries, keys, keys_at_end, scores, solver, decay, v, starts, slots, seq_lens,
    num_slots, tokens, shortest,
    HEADS: tl.constexpr, KEY: tl.constexpr, KEY_TILE: tl.constexpr, VALUE: tl.constexpr, VALUES: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    OPERAND: tl.constexpr = v.dtype.element_ty
    PARTS: tl.constexpr = (VALUE + VALUES - 1) // VALUES
    sequence, head = tl.program_id(0) // (PARTS * HEADS), tl.program_id(0) // PARTS % HEADS
    start, length = span_of(starts, sequence)
    if length < shortest:
        return
    row, key = tl.arange(0, ROWS)[:, None], tl.arange(0, KEY_TILE)
    value = tl.program_id(0) % PARTS * VALUES + tl.arange(0, VALUES)
    slot, held = sequence.to(tl.int64), (key[None, :] < KEY) & (value[:, None] < VALUE)
    continued, filler = held, 0.0
    if slots is not None:
        slot, exists, continues = find_slot(slots, seq_lens, num_slots, sequence, length)
        held, continued, filler = held & exists, held & continues, tl.where(exists, 0.0, float("nan"))
    place = (slot * HEADS + head) * (KEY * VALUE) + (key[None, :] * VALUE + value[:, None])
    if initial is None:
        state = tl.zeros((VALUES, KEY_TILE), tl.float32)
    else:
        state = tl.load(initial + place, continued, 0.0) + filler

    decay += ((start // ROWS + sequence).to(tl.int64) * HEADS + head) * KEY_TILE
    for chunk in tl.range(tl.cdiv(length, ROWS), num_stages=STAGES):
        token, inside = (start + chunk * ROWS).to(tl.int64), row < length - chunk * ROWS
        first = head.to(tl.int64) * tokens + token
        lines = (token * HEADS + head) * VALUE + (row * (HEADS * VALUE) + value[None, :])
        in_use, before = inside & (value[None, :] < VALUE), state.to(OPERAND)

        recalled = tl.dot(before, _load_rows(keys, first, inside, ROWS, KEY_TILE).T, input_precision="ieee")
        # v has a product of its own, since only the operands of products are fetched ahead into shared memory.
        solve = _load_rows(solver, first, inside, ROWS, ROWS).T
        update = tl.dot(tl.load(v + lines, in_use, 0.0).T, solve, input_precision="ieee")
        update = tl.dot((-recalled).to(OPERAND), solve, update, input_precision="ieee").to(OPERAND)
        result = tl.dot(before, _load_rows(queries, first, inside, ROWS, KEY_TILE).T, input_precision="ieee")
        state *= tl.load(decay + tl.cast(chunk, tl.int64) * (HEADS * KEY_TILE) + key)[None, :]
        result = tl.dot(update, _load_rows(scores, first, inside, ROWS, ROWS).T, result, input_precision="ieee")
        state = tl.dot(update, _load_rows(keys_at_end, first, inside, ROWS, KEY_TILE), state, input_precision="ieee")
        tl.store(out + lines, result.to(OPERAND).T, in_use)
    tl.store(final + place, state, held)
