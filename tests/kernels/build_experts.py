"""Compiles every kernel for sm_90 over two sweeps of token counts, with no GPU, and reports the variants as JSON."""

import json
import random
from collections import Counter

import torch

from benchmarks.compile_only import compile_only, is_serialized
from ep_moe import kernels


def leaf(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)


def sweep(lengths, **options):
    with compile_only() as compiled:
        for tokens in lengths:
            x = leaf(tokens, 128)
            weights, ids, _ = kernels.fused_topk(x, torch.zeros(tokens, 16), 2, True)
            out = kernels.fused_experts(x, leaf(16, 256, 128), leaf(16, 128, 128), ids, weights, **options)
            out.backward(torch.empty_like(out))
            rows, _, offsets, inverse, _ = kernels.moe_permute(x, None, ids, 16)
            out = torch.empty_like(x)
            kernels.moe_unpermute(out, rows, weights, inverse, offsets)
            out.backward(torch.empty_like(out))
    return {kernel.hash: kernel for kernel in compiled}


if __name__ == "__main__":
    first = sweep(round(20000 ** (step / 49)) for step in range(50))
    second = sweep([*random.Random(0).sample(range(1, 20000), 40), *(2**power for power in range(10))])
    built = first | sweep([1000, 20000], interleaved=True)
    # The epilogues that need the most registers, on the tiles that have the fewest.
    # down_bias is frozen because its gradient indexes by the sort, which does not run here.
    biases = {"gate_up_bias": leaf(16, 256), "down_bias": leaf(16, 128).detach()}
    built |= sweep([20000], activation="gelu", **biases)
    built |= sweep([20000], activation="gpt_oss", limit=7.0, interleaved=True, **biases)
    # Disassembly is slow, and only these have instructions that ptxas could serialize.
    multiplying = [kernel for kernel in built.values() if "wgmma" in kernel.asm["ptx"]]
    assert multiplying
    report = {
        "variants": Counter(kernel.name for kernel in first.values()),
        "new_in_second_sweep": len(second.keys() - first.keys()),
        "most_shared_bytes": max(kernel.metadata.shared for kernel in built.values()),
        "serialized": [kernel.name for kernel in multiplying if is_serialized(kernel)],
    }
    print(json.dumps(report))
