"""Keeps the experts that a step's tokens chose, and counts them, in one kernel where PyTorch takes eight."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.common.pdl import launch_pdl, pdl_launch_dependents, pdl_wait
from ep_moe.kernels.common.runtime import use_kernel

_TILE = 128


def record_choices(table: Tensor, load: Tensor, ids: Tensor, slots: Tensor) -> None:
    """Copy ids [T, layers, K] to the rows `slots` [T] of `table`, and count them in load [layers, E].

    All are contiguous. A token whose slot is -1 is left out.
    """
    if not use_kernel(ids):
        kept = ids[slots >= 0]
        table[slots[slots >= 0]] = kept.to(table.dtype)
        by_layer = kept.transpose(0, 1).flatten(1).long()
        load.scatter_add_(1, by_layer, torch.ones_like(by_layer))
        return
    tokens, layers, top_k = ids.shape
    count = layers * top_k
    launch_pdl(
        _record_kernel, tokens * cdiv(count, _TILE), ids, table, load, ids, slots, count,
        E=load.shape[1], K=top_k, TILE=_TILE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])  # the warm-up's model has fewer layers
def _record_kernel(
    table, load, ids, slots, count, E: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
):
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, tile = (tl.program_id(0) // tl.cdiv(count, TILE)).to(tl.int64), tl.program_id(0) % tl.cdiv(count, TILE)
    slot, index = tl.load(slots + token).to(tl.int64), tile * TILE + tl.arange(0, TILE)
    kept = index < tl.where(slot >= 0, count, 0)
    experts = tl.load(ids + token * count + index, kept, other=0)
    tl.store(table + slot * count + index, experts, kept)
    tl.atomic_add(load + index // K * E + experts, 1, kept, sem="relaxed")
