"""Stand-ins for a model's layers whose weights stay quantised in memory."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.kernels.quant.product import multiply
from ep_moe.models.layers import Linear
from ep_moe.moe.quantized import QuantizedLinear


class PackedLinear(nn.Module):
    """The `parts` follow each other along the output axis, and need not have one format."""

    def __init__(self, parts: Sequence[Tensor | QuantizedWeight], bias: nn.Parameter | None) -> None:
        super().__init__()
        self.bias = bias
        self.runs: Any = nn.ModuleList()
        for format, run in groupby(parts, lambda part: getattr(part, "format", None)):
            weights: list = list(run)
            self.runs.append(QuantizedLinear(QuantizedWeight.cat(weights)) if format else _plain(torch.cat(weights)))

    def forward(self, x: Tensor, activation: Activation | None = None, wide: bool = False) -> Tensor:
        outs = [multiply(x, run.weight, None, dtype=torch.float32) if wide else run(x) for run in self.runs]
        out = torch.cat(outs, 1) if len(outs) > 1 else outs[0]
        out = out if self.bias is None else out.add_(self.bias)
        return out if activation is None else activation(out)


class PackedEmbedding(nn.Module):
    """`head` multiplies by the same matrix, for a model that ties the two."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.head, self._dtype = PackedLinear([weight], None), dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head.runs[0].weight.select_rows(tokens).dequantize(self._dtype)


def _plain(weight: Tensor) -> Linear:
    layer = Linear(weight.shape[1], len(weight), False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
