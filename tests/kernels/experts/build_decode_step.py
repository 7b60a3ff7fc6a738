"""Compiles the Engine's own kernels for sm_90 over a sweep of token counts, with no GPU, and reports them as JSON."""

import json

import torch

from benchmarks.compile_only import compile_only, resources
from ep_moe.kernels.attention.gqa.one_token import store_and_attend
from ep_moe.kernels.attention.gqa.paged import Context, gqa_decode, gqa_prefill
from ep_moe.kernels.attention.gqa.store import Preparation, store_keys
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.dense.hyper_connections import Mixing, read_streams, write_streams
from ep_moe.kernels.dense.norm import add_and_norm
from ep_moe.kernels.dense.norm_gemv import norm_and_project
from ep_moe.kernels.experts.gemv import gemv_experts, project


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def build():
    """At Qwen3-30B-A3B's sizes."""
    cache, gain = empty(2, 2, 4, 64, 128), empty(128)
    how = Preparation(gain, gain, 1e-6, None, empty(64, dtype=torch.float64), 1.0)
    with compile_only() as compiled:
        for step in range(50):
            tokens, batch = round(20000 ** (step / 49)), 1 + 2 * step
            numbers, x = empty(tokens, dtype=torch.int32), empty(tokens, 2048)
            context = Context(cache, empty(batch, step + 1, dtype=torch.int32), empty(batch).int(), 0.1, None)
            add_and_norm(x, x, 1.0, empty(2048), 1e-6)
            queries = store_keys(cache, empty(tokens, 5120), numbers, numbers, how)
            gqa_prefill(queries, queries, numbers, context)
            gqa_decode(*empty(2, batch, 32, 128), context)
            store_and_attend(empty(1, 5120), numbers, numbers, how, context)
        ids, silu = empty(1, 8, dtype=torch.int32), Activation("silu")
        streams, mixing = empty(2, 4, 4096), Mixing(empty(24).float(), empty(3).float(), 20, 1e-6)
        write_streams(streams, *read_streams(streams, empty(2, 24).float(), mixing, empty(4096), 1e-5))
        project(x[:1], empty(5120, 2048))
        norm_and_project(x[:1], x[:1], 1.0, x[0], 1e-6, False, empty(5120, 2048), None, False)
        gemv_experts(x[:1], empty(8, 1536, 2048), empty(8, 2048, 768), ids, ids.float(), silu, None)
    return list({kernel.hash: (kernel.name, *resources(kernel)) for kernel in set(compiled)}.values())


if __name__ == "__main__":
    print(json.dumps(build()))
