"""Counts the kernels' variants over two sweeps of token counts, and compiles some for sm_90, with no GPU.

The arguments are the FORMAT:TOKENS to compile. The report is JSON.
"""

import json
import random
import sys
from collections import Counter
from unittest import mock

import torch
import triton

from benchmarks.compile_only import compile_only, resources
from ep_moe.kernels.quant import quantized_experts, quantized_linear
from tests.kernels.quant.cases import random_weight

_EXPERTS_TOKENS = {"one": 1, "few": 4, "many": 1000}


def count_variants(lengths):
    seen = set()

    def skip_compiling(kernel, key, *details):
        seen.add((kernel.__name__, key))

    with compile_only(), mock.patch.object(triton.JITFunction, "_do_compile", skip_compiling):
        for format in ("FP8", "Q4_K"):
            gate_up, down, dense = (random_weight(format, *shape, 256)[0] for shape in ((2, 512), (2, 256), (256,)))
            for tokens in lengths:
                x, ids = torch.empty(tokens, 256, dtype=torch.bfloat16), torch.zeros(tokens, 1, dtype=torch.int64)
                quantized_experts(x, gate_up, down, ids, ids.float())
                quantized_linear(x, dense)
    return seen


def build(format, tokens):
    """A linear layer's kernel, or for "one", "few" or "many" tokens the last product of some experts."""
    x = torch.empty(_EXPERTS_TOKENS.get(tokens) or int(tokens), 1024, dtype=torch.bfloat16)
    with compile_only() as compiled:
        if tokens in _EXPERTS_TOKENS:
            weight, ids = random_weight(format, 2, 1024, 1024)[0], torch.zeros(len(x), 1, dtype=torch.int64)
            quantized_experts(x, weight, weight, ids, ids.float(), activation="relu2")
        else:
            quantized_linear(x, random_weight(format, 256, 1024)[0])
    kernel = [kernel for kernel in compiled if kernel.name != "_combine_kernel"][-1]
    return {"name": kernel.name, "mma": "mma" in kernel.asm["ptx"], **resources(kernel)._asdict()}


if __name__ == "__main__":
    first = count_variants([round(20000 ** (step / 49)) for step in range(50)])
    second = count_variants([*random.Random(0).sample(range(1, 20000), 10), *(2**power for power in range(10))])
    report = {
        "variants": Counter(name for name, _ in first),
        "new_in_second_sweep": len(second - first),
        "built": [build(*case.split(":")) for case in sys.argv[1:]],
    }
    print(json.dumps(report))
