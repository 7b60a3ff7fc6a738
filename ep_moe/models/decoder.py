"""The stack that every family fills with its own attention and feed-forward blocks.

T packed tokens, H hidden size, V vocabulary, K experts a token.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.attention import KDA, MLA, BatchMetadata, KDAState, LatentCache, SparseMLA
from ep_moe.kernels.experts.gemv import project
from ep_moe.models.layers import Linear, SparseMLP
from ep_moe.models.residuals import HyperConnection, Stream, Streams


class Layer(nn.Module):
    def __init__(self, config: Any, attention: Any, mlp: nn.Module, hyper_connected: bool) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size)
        self.self_attn = attention
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size)
        self.mlp = mlp
        self.attn_hc, self.ffn_hc = (HyperConnection(config) if hyper_connected else None for _ in range(2))
        for name, plain in list(attention.named_children()):
            # MLA absorbs one weight, and KDA runs those of its input in one kernel.
            if type(plain) is nn.Linear and name != "kv_b_proj" and (name == "o_proj" or type(attention) is not KDA):
                setattr(attention, name, Linear(plain.in_features, plain.out_features, plain.bias is not None))


class Decoder(nn.Module):
    """`blocks` holds each layer's attention and feed-forward block.

    `renames` turns the family's own tensor names into ours, and `unused` matches those of ours that have no place
    here, such as a draft layer's. All are regular expressions.
    """

    def __init__(
        self,
        config: Any,
        blocks: Sequence[tuple[nn.Module, nn.Module]],
        *,
        renames: Mapping[str, str] | None = None,
        unused: Sequence[str] = (),
        hyper_connected: bool = False,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.config, self.renames, self.unused = config, renames or {}, [*unused, r"rotary_emb\.inv_freq$"]
        self.embedding_scale, self.logit_scale = embedding_scale, logit_scale
        self.residual_scale = float(residual_scale)
        self._stream = Streams if hyper_connected else Stream
        self.embed_tokens: Any = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(Layer(config, *pair, hyper_connected) for pair in blocks)
        self.norm = nn.RMSNorm(config.hidden_size)
        self.lm_head: Any = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size, False)
        self.is_recurrent = any(isinstance(attention, KDA) for attention, _ in blocks)
        self.routed_layers = len(self.routed_experts)
        if not self.routed_layers:
            raise ValueError(f"none of the model's {len(blocks)} layers has experts")

    @property
    def routed_experts(self) -> list[Any]:
        """The experts of each layer that has any."""
        return [layer.mlp.experts for layer in self.layers if isinstance(layer.mlp, SparseMLP)]

    def new_caches(self, num_blocks: int, block_size: int, num_states: int) -> list[Any]:
        """Each layer keeps either tokens, in blocks, or a state for each request."""
        like = self.norm.weight
        factory: dict[str, Any] = {"device": like.device, "dtype": like.dtype}

        def new_cache(layer: Any) -> Any:
            if isinstance(layer, KDA):
                return KDAState(num_states, layer.num_heads, layer.head_dim, conv_size=layer.conv_size, **factory)
            if isinstance(layer, SparseMLA):
                return layer.new_cache(num_blocks, block_size)
            if isinstance(layer, MLA):
                return LatentCache(num_blocks, block_size, layer.kv_lora_rank, layer.qk_rope_head_dim, **factory)
            return layer.new_cache(num_blocks, block_size, like)

        return [new_cache(layer.self_attn) for layer in self.layers]

    def forward(
        self,
        tokens: Tensor,
        caches: list[Any],
        batch: BatchMetadata,
        states: Tensor,
        rows: Tensor,
        padding: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run tokens [T]. Return the fp32 logits [rows, V] of those in `rows`, and the experts [T, layers, K].

        `states` holds each request's place in the recurrent layers' states. `padding` [T, 1] is not dispatched.
        """
        x = self.embed_tokens(tokens)
        x = x if self.embedding_scale == 1 else x.mul_(self.embedding_scale)
        stream = self._stream(x, self.config, self.residual_scale)
        selection, routing = None, []
        for layer, cache in zip(self.layers, caches, strict=True):
            attention, x = layer.self_attn, stream.read(layer.input_layernorm, layer.attn_hc)
            if isinstance(attention, KDA):
                stream.update = attention.step(x, cache, batch, states)
            elif isinstance(attention, SparseMLA):
                stream.update, selection = attention.step(x, cache, batch, selection)
            else:
                stream.update = attention.step(x, cache, batch)
            x = stream.read(layer.post_attention_layernorm, layer.ffn_hc)
            if isinstance(layer.mlp, SparseMLP):
                stream.update, ids = layer.mlp(x, padding)
                routing.append(ids)
            else:
                stream.update = layer.mlp(x)
        x = stream.read(self.norm).index_select(0, rows)
        logits = project(x, self.embed_tokens.weight, wide=True) if self.lm_head is None else self.lm_head(x, wide=True)
        return logits if self.logit_scale == 1 else logits.mul_(self.logit_scale), torch.stack(routing, 1)
