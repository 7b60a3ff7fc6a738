"""Gemma 4's decoder stack: each block has a norm after it as well as before, and a dense MLP runs beside the experts.

Tokens are [T, H]. All the norms between two blocks are one kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.kernels.dense.sandwich_norm import Update, sandwich_norm
from ep_moe.models.attention import CachedAttention
from ep_moe.models.decoder import Decoder, HyperConnection, Layer, Residual
from ep_moe.models.layers import Gate, SparseMLP, without_padding
from ep_moe.moe.layer import with_shared
from ep_moe.moe.router import RouterConfig


class ScaledGate(Gate):
    """A router whose input has a norm of its own, with the weight `scale`, and whose experts each have a factor."""

    def __init__(self, config: Any) -> None:
        super().__init__(config, config.num_experts, RouterConfig())
        self.scale = nn.Parameter(torch.empty(config.hidden_size))
        self.per_expert_scale = nn.Parameter(torch.empty(config.num_experts))

    def choose(self, x: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        weights, ids = super().choose(x, logits)
        return weights.mul_(self.per_expert_scale.index_select(0, ids.flatten()).view_as(ids)), ids


class SandwichResidual(Residual):
    """Between layers, `update` is an `Update`, which holds the norms that follow its block."""

    update: Any

    def read(self, norm: nn.RMSNorm, connection: HyperConnection | None = None) -> Tensor:
        return super().read(norm) if self.update is None else self.read_each([norm.weight], [1.0])[0]

    def read_each(self, weights: Sequence[Tensor], factors: Sequence[float]) -> list[Tensor]:
        return sandwich_norm(self._rows, self.update, weights, factors, self._eps)


class SandwichLayer(Layer):
    """The dense MLP is the shared expert of `mlp`. A norm that ends in _1 is its own, and one in _2 the experts'."""

    mlp: Any
    layer_scalar: Tensor

    def __init__(self, config: Any, attention: CachedAttention, mlp: SparseMLP, hyper_connected: bool) -> None:
        super().__init__(config, attention, mlp, hyper_connected)
        self.pre_feedforward_layernorm = nn.RMSNorm(config.hidden_size)
        self.pre_feedforward_layernorm_2 = nn.RMSNorm(config.hidden_size)
        self.post_feedforward_layernorm_1 = nn.RMSNorm(config.hidden_size)
        self.post_feedforward_layernorm_2 = nn.RMSNorm(config.hidden_size)
        self.post_feedforward_layernorm = nn.RMSNorm(config.hidden_size)
        self.register_buffer("layer_scalar", torch.empty(1))

    def feed_forward(self, residual: SandwichResidual, padding: Tensor | None) -> Tensor:
        mlp = self.mlp
        residual.update = Update((residual.update,), None, self.post_attention_layernorm.weight)
        before = self.pre_feedforward_layernorm.weight, self.pre_feedforward_layernorm_2.weight, mlp.gate.scale
        for_dense, for_experts, for_gate = residual.read_each(before, (1.0, 1.0, mlp.gate.in_features**-0.5))
        weights, ids = mlp.gate.choose(for_gate)
        sent = without_padding(ids, padding)
        if mlp.experts.dispatcher is None:
            routed, dense = mlp.run_locally(for_experts, sent, weights, None), mlp.shared_experts(for_dense)
        else:
            routed, dense = with_shared(
                mlp.experts, lambda _: mlp.shared_experts(for_dense), for_experts, sent, weights
            )
        after = self.post_feedforward_layernorm_1.weight, self.post_feedforward_layernorm_2.weight
        residual.update = Update((dense, routed), after, self.post_feedforward_layernorm.weight, self.layer_scalar)
        return ids


class SandwichDecoder(Decoder):
    layer_class = SandwichLayer

    def embed(self, tokens: Tensor) -> Residual:
        x = self.embed_tokens(tokens)
        # transformers rounds the scale to the weights' dtype: in bf16, that of 2816 channels is 53 and not 53.07.
        scale = torch.tensor(self.embedding_scale, dtype=x.dtype, device="cpu").item()
        return SandwichResidual(x.mul_(scale), self.config, 1.0)
