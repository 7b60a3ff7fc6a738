"""Compiles the kernels that gpt-oss and Gemma 4 need for sm_90, with no GPU, and reports them as JSON."""

import json

import torch

from benchmarks.compile_only import compile_only, resources
from ep_moe.kernels.attention.gqa.paged import Context, gqa_decode, gqa_prefill
from ep_moe.kernels.attention.gqa.store import Preparation, store_keys
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.dense.sandwich_norm import Update, sandwich_norm
from ep_moe.kernels.experts.gemv import gemv_experts
from tests.kernels.experts.build_decode_step import empty


def build():
    numbers, x, ids = empty(300, dtype=torch.int32), empty(300, 2816), empty(1, 4, dtype=torch.int32)
    with compile_only() as compiled:
        for heads, kv_heads, width, window in ((64, 8, 64, 128), (16, 8, 256, 1024), (16, 2, 512, None)):
            cache, parts = empty(2, 2, kv_heads, 64, width), 3 if window else 2
            gain, sinks = (None, empty(heads)) if width == 64 else (empty(width), None)
            how = Preparation(gain, gain, 1e-6, None, empty(width // 2).double(), 1.0, v_norm=width > 64, parts=parts)
            queries = store_keys(cache, empty(300, (heads + (parts - 1) * kv_heads) * width), numbers, numbers, how)
            context = Context(cache, empty(3, 5).int(), empty(3).int(), 0.1, window, sinks)
            gqa_prefill(queries, queries, numbers, context)
            gqa_decode(*empty(2, 3, heads, width), context)
        sandwich_norm(x, Update((x,), None, x[0]), [x[0]] * 3, [1.0, 1.0, 0.1], 1e-6)
        sandwich_norm(x, Update((x, x), (x[0], x[0]), x[0], empty(1)), [x[0]], [1.0], 1e-6)
        matrices, biases = (empty(1, 5760, 2880), empty(1, 2880, 2880)), (empty(1, 5760), empty(1, 2880))
        gemv_experts(empty(1, 2880), *matrices, ids, ids.float(), Activation("gpt_oss", 7.0), None, *biases)
    return [(kernel.name, *resources(kernel)) for kernel in set(compiled)]


if __name__ == "__main__":
    print(json.dumps(build()))
