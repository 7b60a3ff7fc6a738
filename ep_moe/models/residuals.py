"""What carries a step's tokens from block to block: one residual stream, or hyper-connections."""

from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.checks import check_range
from ep_moe.kernels.dense.hyper_connections import Mixing, read_streams, write_streams
from ep_moe.kernels.dense.norm import add_and_norm
from ep_moe.kernels.experts.gemv import project


class HyperConnection(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        check_range("hc_mult", config.hc_mult, 1, 8)
        count = config.hc_mult * (config.hc_mult + 2)
        self.iterations, self.floor = config.hc_sinkhorn_iters, config.hc_eps
        self.fn = nn.Parameter(torch.empty(count, config.hc_mult * config.hidden_size))
        self.base, self.scale = nn.Parameter(torch.empty(count)), nn.Parameter(torch.empty(3))


class Stream:
    """A block's output is left in `update`, and is added by the kernel that makes the next block's input."""

    def __init__(self, embeddings: Tensor, config: Any, scale: float) -> None:
        self.update: Tensor | None = None
        self._rows, self._eps, self._scale = embeddings, config.rms_norm_eps, scale

    def read(self, norm: nn.RMSNorm, connection: HyperConnection | None = None) -> Tensor:
        return add_and_norm(self._rows, self.update, self._scale, norm.weight, self._eps)


class Streams(Stream):
    def __init__(self, embeddings: Tensor, config: Any, scale: float) -> None:
        super().__init__(embeddings[:, None].repeat(1, config.hc_mult, 1), config, scale)
        self._weights = embeddings[:0]  # by which the pending update is written

    def read(self, norm: nn.RMSNorm, connection: HyperConnection | None = None) -> Tensor:
        """Without a connection, from the streams' mean."""
        if self.update is not None:
            self._rows = write_streams(self._rows, self.update, self._weights)
        if connection is None:
            return add_and_norm(self._rows.mean(1), None, 1.0, norm.weight, self._eps)
        logits = project(self._rows.flatten(1), connection.fn, wide=True)
        how = Mixing(connection.base, connection.scale, connection.iterations, connection.floor)
        x, self._weights = read_streams(self._rows, logits, how, norm.weight, self._eps)
        return x
