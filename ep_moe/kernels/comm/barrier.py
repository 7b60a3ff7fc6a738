"""A barrier between GPUs, with a time limit. What a rank wrote before it, every rank can read after it.

Each rank has a signal pad with two int64 words for each sender. A sender writes its count of barriers and a tag into
the two in turn, because it can be one barrier ahead of a reader, but never two. The count lives on the device, so a
CUDA graph can be replayed. A rank whose barrier fails marks that in every pad, and skips all later barriers.
"""

from enum import IntEnum

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from ep_moe.kernels.comm.buffers import Peers, row_pointer
from ep_moe.kernels.common.runtime import launch

MAX_RANKS = tl.constexpr(16)
PAD_WORDS = 2 * MAX_RANKS.value + 1  # the last is this rank's count
_TAG_BITS = tl.constexpr(24)


class Verdict(IntEnum):
    """Why a barrier failed. A rank also sends the first two as its tag, to fail the others."""

    FAILED = 1
    REFUSED = 2
    DISAGREED = 3
    LATE = 4


_FAILED, _REFUSED, _DISAGREED, _LATE = (tl.constexpr(verdict.value) for verdict in Verdict)


def as_tag(checksum: int) -> int:
    """A tag that cannot be mistaken for FAILED or REFUSED."""
    return max(checksum % 2**_TAG_BITS.value, Verdict.DISAGREED.value)


def barrier(pad: Tensor, peers: Peers, status: Tensor, rank: int, ranks: int, tag: int, seconds: float) -> None:
    """Fails unless all ranks come in time with the same `tag`. `status` then gets verdict · MAX_RANKS + culprit."""
    launch(
        _barrier_kernel, 1, pad, pad, *peers, status, rank, ranks, int(tag), seconds * 1e9,
        ON_GPU=pad.is_cuda, num_warps=1,
    )  # fmt: skip


@triton.jit
def _signal(words, word, ON_GPU: tl.constexpr):
    """A release store and not an atomic, because PCIe does not carry atomics between cards."""
    if ON_GPU:
        store: tl.constexpr = "st.release.sys.global.b64 [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(store, "=r,l,l", [words.to(tl.int64), word], tl.int32, is_pure=False, pack=1)
    else:
        tl.store(words, word)


@triton.jit(do_not_specialize=["rank", "ranks", "tag"])
def _barrier_kernel(pad, distances, failed, status, rank, ranks, tag, limit, ON_GPU: tl.constexpr):
    if tl.load(failed) == 0:
        peer = tl.minimum(tl.arange(0, 32), ranks - 1)  # the warp's spare threads repeat the last
        words = tl.zeros((32,), tl.int64)
        count = tl.atomic_add(pad + 2 * MAX_RANKS, 1, sem="relaxed") + 1
        half = count % 2 * MAX_RANKS
        theirs = row_pointer(pad, 0, distances, peer, peer, peer >= 0) + rank
        _signal(theirs + half, words + (count << _TAG_BITS) + tag, ON_GPU)

        start, waited = globaltimer() if ON_GPU else count, count * 0
        while (tl.min(words) >> _TAG_BITS < count) & (waited <= limit):
            words = tl.atomic_add(pad + half + peer, 0, sem="acquire", scope="sys")
            waited = globaltimer() - start if ON_GPU else waited + 2_000_000

        their_tag = (words - (words >> _TAG_BITS << _TAG_BITS)).to(tl.int32)
        verdict = tl.where(their_tag == tag, 0, tl.minimum(their_tag, _DISAGREED))
        verdict = tl.where(words >> _TAG_BITS < count, _LATE, verdict)
        if tl.max(verdict) > 0:
            tl.store(failed, True)
            tl.store(status, tl.max(verdict * MAX_RANKS + peer))
            # This barrier's word stays, so that a rank which has yet to read it reaches the same verdict.
            _signal(theirs + MAX_RANKS - half, tl.full((32,), (1 << 62) + _FAILED, tl.int64), ON_GPU)
