"""Reports as JSON which Gluon modules are loaded after the import, the portable path and the Hopper path."""

import json
import sys
from unittest import mock

import torch
import triton

from benchmarks.compile_only import compile_only
from ep_moe import kernels
from ep_moe.kernels.attention.mla.prefill import mla_prefill


def loaded():
    """Triton's Gluon, and the module of ours that all our Gluon kernels import."""
    return [name for name in ("triton.experimental.gluon", "ep_moe.kernels.common.gluon") if name in sys.modules]


def launches(card, wrap):
    names = set()

    def skip_compiling(kernel, *details):
        names.add(kernel.__name__)

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    x, ids = empty(256, 128), torch.zeros(256, 1, dtype=torch.int32)
    gate_up, down = empty(2, 256, 128).requires_grad_(), empty(2, 128, 128).requires_grad_()
    weight = kernels.QuantizedWeight.from_fp8(*kernels.encode_fp8(torch.zeros(128, 128)))
    with compile_only(card), mock.patch.object(triton.JITFunction, "_do_compile", skip_compiling):
        wrap(kernels.fused_experts)(x, gate_up, down, ids, ids.float()).backward(x)
        wrap(kernels.mla_decode)(empty(1, 16, 512), None, empty(64, 512), None, None, ids[0], 0.1)
        wrap(lambda *args: mla_prefill(*args))(empty(8, 2, 192), empty(8, 2, 256), empty(8, 64), ids[:2, 0], None, 0.1)
        wrap(kernels.quantized_linear)(x, weight)
    return sorted(names)


if __name__ == "__main__":
    report = {"after_import": loaded()}
    report |= {"portable_launches": launches("A100", lambda function: function), "after_portable": loaded()}
    report["hopper_launches"] = launches("H100", lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))
    print(json.dumps(report | {"after_hopper": loaded()}))
