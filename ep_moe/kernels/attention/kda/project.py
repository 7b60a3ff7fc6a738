"""Several linear layers without bias over a few tokens, in one launch: x_i [T, K], weight_i [M_i, K] -> [T, M_i].

With few tokens the time goes to reading the weights, and a small layer alone would leave most of the GPU idle.
"""

from collections.abc import Sequence

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv
from ep_moe.kernels.attention.kda.packing import tile_of
from ep_moe.kernels.common.runtime import gpu_of, launch, use_kernel

MOST_TOKENS = 64
_OUTPUTS, _DEPTH = 64, 128  # a program's tile of a weight


def project_together(inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """All operands have one 16-bit dtype, and the inputs one shape, with at most MOST_TOKENS rows."""
    if not use_kernel(inputs[0]):
        return [F.linear(x, weight) for x, weight in zip(inputs, weights, strict=True)]
    (tokens, width), sizes = inputs[0].shape, tuple(len(weight) for weight in weights)
    outs = [inputs[0].new_empty(tokens, size) for size in sizes]
    operands = (tuple(tensor.contiguous() for tensor in tensors) for tensors in (outs, inputs, weights))
    launch(
        _project_kernel, sum(cdiv(size, _OUTPUTS) for size in sizes), outs[0], *operands, sizes, tokens,
        WIDTH=width, DEPTH=min(tile_of(width), _DEPTH), TOKENS=MOST_TOKENS, OUTPUTS=_OUTPUTS,
        num_stages=gpu_of(outs[0].device).stages(3),
    )  # fmt: skip
    return outs


@triton.jit(do_not_specialize=["tokens"])
def _project_kernel(
    outs, inputs, weights, sizes, tokens,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    for layer in tl.static_range(len(weights)):
        tiles = (sizes[layer] + OUTPUTS - 1) // OUTPUTS
        if (tile >= 0) & (tile < tiles):
            output, token = tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None], tl.arange(0, TOKENS)[None, :]
            exists, summed = output < sizes[layer], tl.zeros((OUTPUTS, TOKENS), tl.float32)
            rows, columns = weights[layer] + output.to(tl.int64) * WIDTH, inputs[layer] + token * WIDTH
            for first in range(0, WIDTH, DEPTH):
                depth = first + tl.arange(0, DEPTH)
                weight = tl.load(rows + depth[None, :], exists & (depth[None, :] < WIDTH), 0.0)
                x = tl.load(columns + depth[:, None], (token < tokens) & (depth[:, None] < WIDTH), 0.0)
                summed = tl.dot(weight, x, summed)
            tl.store(outs[layer] + token * sizes[layer] + output, summed, exists & (token < tokens))
        tile -= tiles
