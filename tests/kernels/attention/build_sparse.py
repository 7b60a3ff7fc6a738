"""Reports the variants of GLM-5.3-Flash's sparse attention kernels over two sweeps of lengths, with no GPU.

With the argument `build` they are also compiled for sm_90, and with `count` they are not.
"""

import json
import sys
from collections import Counter

import torch
import triton

from benchmarks.compile_only import compile_only
from ep_moe.kernels.attention.indexer.search import Contexts, search
from ep_moe.kernels.attention.indexer.store import store_pools
from ep_moe.kernels.attention.mla import sparse_mla


def sweep(lengths):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    with compile_only() as compiled:
        for length in lengths:
            tokens, blocks = length % 300 + 40, length // 16 + 1
            keys, k, each = empty(blocks, 16, 128), empty(tokens, 128), empty(tokens, dtype=torch.int32)
            store_pools(keys, empty(blocks, 2, 4, 128), k, k, each, empty(4, 128), empty(128), empty(128), 1e-6)
            contexts = Contexts(empty(40, blocks, dtype=torch.int32), each, each, length % 40)
            slots = search(empty(tokens, 32, 128), empty(tokens, 32), keys, contexts, 2048, 4, True)
            sparse_mla(empty(tokens, 64, 512), None, empty(length, 512), None, slots, 0.1)
    return {kernel.hash: kernel for kernel in compiled if kernel is not None}.values()


if __name__ == "__main__":
    variants = set()

    def skips_compiling(fn, key, **details):
        variants.add((fn.jit_function.__name__, key))
        return sys.argv[1] != "build"

    triton.knobs.runtime.jit_cache_hook = skips_compiling
    built, first = sweep(round(20000 ** (step / 49)) for step in range(50)), set(variants)
    sweep(range(16, 20000, 401))
    report = {
        "variants": Counter(name for name, _ in first),
        "new_in_second_sweep": len(variants - first),
        "shared_bytes": [kernel.metadata.shared for kernel in built],
    }
    print(json.dumps(report))
