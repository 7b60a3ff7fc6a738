"""The stack that every family fills with its own attention and feed-forward blocks.

T packed tokens, H hidden size, V vocabulary, K experts a token.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.attention import BatchMetadata
from ep_moe.kernels.matvec import project
from ep_moe.kernels.norm import add_and_norm
from ep_moe.models.layers import Linear, SparseMLP


class Layer(nn.Module):
    def __init__(self, config: Any, attention: Any, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size)
        self.self_attn = attention
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size)
        self.mlp = mlp
        for name, plain in list(attention.named_children()):
            if type(plain) is nn.Linear and name != "kv_b_proj":  # MLA absorbs that one's weight
                setattr(attention, name, Linear(plain.in_features, plain.out_features, plain.bias is not None))


class Decoder(nn.Module):
    """`blocks` holds each layer's attention and feed-forward block. An attention has `new_cache` and `step`.

    `renames` turns the family's own tensor names into ours, by regular expressions. `spare_layers` follow the last
    one in a checkpoint, and are not used.
    """

    def __init__(
        self,
        config: Any,
        blocks: Sequence[tuple[nn.Module, nn.Module]],
        *,
        renames: Mapping[str, str] | None = None,
        spare_layers: int = 0,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.config, self.renames, self.spare_layers = config, renames or {}, spare_layers
        self.embedding_scale, self.residual_scale, self.logit_scale = embedding_scale, residual_scale, logit_scale
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Layer(config, *pair) for pair in blocks)
        self.norm = nn.RMSNorm(config.hidden_size)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size, False)
        self.routed_layers = sum(isinstance(mlp, SparseMLP) for _, mlp in blocks)
        if not self.routed_layers:
            raise ValueError(f"none of the model's {len(blocks)} layers has experts")

    def new_caches(self, num_blocks: int, block_size: int) -> list[Any]:
        return [layer.self_attn.new_cache(num_blocks, block_size, self.norm.weight) for layer in self.layers]

    def forward(self, tokens: Tensor, caches: list[Any], batch: BatchMetadata, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Run tokens [T]. Return the fp32 logits [rows, V] of those in `rows`, and the experts [T, layers, K]."""
        stream, update, routing = self.embed_tokens(tokens), None, []
        if self.embedding_scale != 1:
            stream *= self.embedding_scale

        def add_then(norm: nn.RMSNorm) -> Tensor:
            return add_and_norm(stream, update, float(self.residual_scale), norm.weight, self.config.rms_norm_eps)

        for layer, cache in zip(self.layers, caches, strict=True):
            update = layer.self_attn.step(add_then(layer.input_layernorm), cache, batch)
            x = add_then(layer.post_attention_layernorm)
            if isinstance(layer.mlp, SparseMLP):
                update, ids = layer.mlp(x)
                routing.append(ids)
            else:
                update = layer.mlp(x)
        x = add_then(self.norm).index_select(0, rows)
        logits = project(x, self.embed_tokens.weight, wide=True) if self.lm_head is None else self.lm_head(x, wide=True)
        return logits if self.logit_scale == 1 else logits.mul_(self.logit_scale), torch.stack(routing, 1)
