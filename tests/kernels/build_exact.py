"""Compiles exact mode's kernels at Qwen3-30B-A3B's widths for sm_90, with no GPU, and reports them as JSON."""

import json

import torch

from benchmarks.compile_only import compile_only, resources
from ep_moe.kernels.attention.exact import Paged, attend_to_cache, attend_to_documents, store
from ep_moe.kernels.dense.linear import exact_linear
from ep_moe.kernels.dense.logprobs import exact_logprobs


def step(tokens, requests):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    q, k, cache = empty(tokens, 32, 128), empty(tokens, 4, 128), empty(8, 2, 4, 64, 128)
    table, seq_lens, positions, starts = (
        empty(*shape, dtype=torch.int32) for shape in [(requests, requests), (requests,), (tokens,), (requests + 1,)]
    )
    store(cache, k, k, positions)
    attend_to_documents(q, k, k, None, starts, 0.1, None)
    for own in (None, starts):
        attend_to_cache(q, q, own, Paged(cache, table, seq_lens, positions), 0.1, None, None)
    exact_linear(empty(tokens, 2048), empty(5120, 2048))
    for dtype in (torch.bfloat16, torch.float32):
        exact_logprobs(empty(requests, 151936, dtype=dtype), torch.zeros(requests, 1, dtype=torch.int64))


def built(*sizes):
    with compile_only() as compiled:
        for size in sizes:
            step(*size)
    return {kernel.hash: kernel for kernel in compiled}


if __name__ == "__main__":
    first, second = built((3, 3), (60, 3), (200, 3), (999, 3)), built((1, 1), (16, 16), (256, 200), (4096, 2))
    rows = [{"name": kernel.name, **resources(kernel)._asdict()} for kernel in first.values()]
    print(
        json.dumps(
            {"kernels": rows, "new_for_other_lengths": [second[key].name for key in second.keys() - first.keys()]}
        )
    )
