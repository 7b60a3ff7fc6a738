"""Compiles Triton kernels for NVIDIA and AMD, and a Gluon kernel, under either default for floating-point fusion.

The report is JSON: for each kernel a digest of its machine code, and whether it was compiled with fusion.
"""

import hashlib
import json
import os

import torch
import triton
import triton.language as tl

from benchmarks.compile_only import compile_only
from ep_moe.kernels.dense.norm import add_and_norm
from ep_moe.kernels.gemm.linear import linear
from ep_moe.kernels.gemm.mainloop import GroupedGemm


@triton.jit
def multiply_add_kernel(x):
    tl.store(x, tl.load(x) * tl.load(x + 1) + tl.load(x + 2))


def describe(kernel):
    # Forget it, since Triton's cache in memory does not know of the default.
    kernel.src.fn.device_caches.clear()
    return hashlib.sha256(kernel.kernel).hexdigest(), kernel.metadata.enable_fp_fusion


if __name__ == "__main__":
    report = {"ours": {}, "bare": {}}
    x = torch.empty(128, 128, dtype=torch.bfloat16)
    for default in ("0", "1"):
        os.environ["TRITON_DEFAULT_FP_FUSION"] = default
        with compile_only("MI300") as amd:
            add_and_norm(x, x, 0.5, x[0], 1e-6)
        with compile_only("H100") as nvidia:
            add_and_norm(x, x, 0.5, x[0], 1e-6)
            linear(GroupedGemm(x, x[None], torch.tensor([0, 128])))
            report["bare"][default] = describe(multiply_add_kernel.warmup(x.float(), grid=(1,)))[0]
        assert nvidia[1].src.fn.is_gluon()
        report["ours"][default] = [describe(kernel) for kernel in amd + nvidia]
    print(json.dumps(report))
