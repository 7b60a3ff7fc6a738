"""Compiles the sampler for sm_90 over a sweep of batch sizes, with no GPU, and reports the variants as JSON."""

import json

import torch

from benchmarks.compile_only import compile_only
from ep_moe.kernels import sample_logits

if __name__ == "__main__":
    with compile_only() as compiled:
        for step in range(50):
            rows = round(20000 ** (step / 49))
            logits = torch.empty(rows, 4096, dtype=torch.bfloat16)
            # Slices of a server's buffers, at any alignment.
            k, p = torch.empty(step + rows, dtype=torch.int64)[step:], torch.empty(step + rows)[step:]
            sample_logits(logits, k, p, temperature=p, min_p=p, seeds=k, positions=k)
    variants = {kernel.hash: (kernel.name, kernel.metadata.shared) for kernel in compiled}
    print(json.dumps(list(variants.values())))
