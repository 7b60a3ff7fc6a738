"""Compiles the MLA kernels for sm_90 over two sweeps of lengths, with no GPU, and reports the variants as JSON."""

import json
from collections import Counter

import torch

from benchmarks.compile_only import compile_only
from ep_moe.kernels.attention import mla
from ep_moe.kernels.attention.mla.prefill import mla_prefill
from ep_moe.kernels.attention.mla.store import store_latents


def sweep(lengths):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    def integers(*shape):
        return empty(*shape, dtype=torch.int32)

    with compile_only() as compiled:
        for length in lengths:
            batch, blocks = length % 300 + 1, length // 64 + 1
            q, lengths = empty(batch, length % 3 + 1, 16, 576), integers(batch)
            latent, rope, table = empty(blocks, 64, 1, 512), empty(blocks, 64, 1, 64), integers(batch, blocks)
            mla.mla_decode(q[..., :512], q[..., 512:], latent, rope, table, lengths, 0.1)
            q, slots, turns = empty(length, 2, 192), integers(length), empty(32, dtype=torch.float64)
            inputs = empty(length, 576), slots, empty(512), 1e-6, slots, turns, 1.0, True
            store_latents(latent, rope, None, q[..., 128:], *inputs)
            store_latents(latent, rope, None, None, *inputs)
            part = mla_prefill(q, empty(length, 2, 256), empty(length, 64), integers(batch + 1), None, 0.1)
            mla.merge_attention(*part, *part)
    return {kernel.hash: kernel for kernel in compiled}


if __name__ == "__main__":
    first, second = sweep(round(20000 ** (step / 49)) for step in range(50)), sweep(range(16, 20000, 400))
    report = {
        "variants": Counter(kernel.name for kernel in first.values()),
        "new_in_second_sweep": len(second.keys() - first.keys()),
        "most_shared_bytes": max(kernel.metadata.shared for kernel in first.values()),
    }
    print(json.dumps(report))
