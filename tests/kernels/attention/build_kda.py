"""Compiles the KDA kernels for sm_90 over a sweep of batches, with no GPU, and reports the variants as JSON."""

import json
import sys
from collections import Counter
from unittest import mock

import torch
import triton

from benchmarks.compile_only import compile_only
from ep_moe._utils import checks
from ep_moe.attention import KDA, KDAState, MetadataBuilder
from ep_moe.kernels import kda

HIDDEN, HEADS, WIDTH = 16, 2, 128


@torch.no_grad()
def sweep(batches):
    layer = KDA(HIDDEN, HEADS, WIDTH, lower_bound=None, dtype=torch.bfloat16)
    builder = MetadataBuilder(64, 2048, max_num_seqs=64, max_model_len=2048)
    # Nothing is computed, not even the verdict on cu_seqlens.
    with compile_only() as compiled, mock.patch.object(checks, "check_values"):
        for lengths in batches:
            tokens, requests = sum(lengths), len(lengths)
            metadata = builder.build(lengths, lengths, [[block] for block in range(requests)])
            state = KDAState(requests, HEADS, WIDTH, dtype=torch.bfloat16)
            layer.step(torch.zeros(tokens, HIDDEN).bfloat16(), state, metadata, torch.arange(requests).int())
            q, g, beta = (
                torch.empty(tokens, HEADS, WIDTH),
                torch.empty(tokens, HEADS, WIDTH),
                torch.empty(tokens, HEADS),
            )
            kda(*[q.bfloat16()] * 3, g, beta, state=state.recurrent, cu_seqlens=metadata.query_start_loc)
    return compiled


if __name__ == "__main__":
    variants = set()

    def before_compiling(*, key, fn, **others):
        variants.add((fn.name.split(".")[-1], str(key)))
        return "--count-only" in sys.argv  # True skips the compiler

    triton.knobs.runtime.jit_cache_hook = before_compiling
    prompts = [[], [2], [16], [17, 64], [2] * 16, [1024, 3, 333]]
    kernels = sweep([1] * decodes + lengths for decodes in (0, 1, 3, 16) for lengths in prompts if decodes or lengths)
    report = {
        "variants": Counter(name for name, _ in variants),
        "most_shared_bytes": max((kernel.metadata.shared for kernel in kernels if kernel is not None), default=0),
    }
    print(json.dumps(report))
