"""The `matmul_ogs` of Triton's own kernel library, in the version that vLLM 0.24 bundles."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
from triton_kernels.routing import routing

from ep_moe.bench.cases import Inputs

INTERLEAVED = True


@triton.jit
def _swiglu(pre):
    """Its own is gpt-oss's, which adds 1 to the up values."""
    gate, up = pre.reshape(pre.shape[0], pre.shape[1] // 2, 2).split()
    return gate * tl.sigmoid(gate) * up


def experts(inputs: Inputs) -> Callable[[], Tensor]:
    x, gate_up, down, ids, weights = inputs
    # It reads the weights from logits, and expects a token's experts in rising order. int16 would overflow its masks.
    logits = x.new_zeros(len(x), len(down)).scatter_(1, ids, weights.log().to(x.dtype))
    rising, activation = ids.sort().values.int(), FusedActivation(FnSpecs("swiglu", _swiglu, ()), (), 2)

    def forward() -> Tensor:
        routed, gather, scatter = routing(logits, ids.shape[1], expt_indx=rising)
        hidden = matmul_ogs(x, gate_up.mT, None, routed, gather_indx=gather, fused_activation=activation)
        return matmul_ogs(hidden, down.mT, None, routed, scatter_indx=scatter, gammas=routed.gate_scal)

    return forward
