"""The decoder stack, which every family fills with its own attention and feed-forward blocks.

T tokens of a step, H hidden size, V vocabulary, K experts a token.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.checks import check_range
from ep_moe.kernels.dense.hyper_connections import Mixing, read_streams, write_streams
from ep_moe.kernels.dense.norm import add_and_norm
from ep_moe.kernels.dense.norm_gemv import norm_and_project, suits_norm_gemv
from ep_moe.kernels.experts.gemv import project
from ep_moe.models.attention import GQA, CachedAttention, CacheSpec, StepContext
from ep_moe.models.layers import Gate, Linear, SparseMLP


class Layer(nn.Module):
    def __init__(self, config: Any, attention: CachedAttention, mlp: nn.Module, hyper_connected: bool) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size)
        self.self_attn = attention
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size)
        self.mlp = mlp
        self.attn_hc, self.ffn_hc = (HyperConnection(config) if hyper_connected else None for _ in range(2))

    def feed_forward(self, residual: Any, padding: Tensor | None) -> Tensor | None:
        """The layer's second half. It returns the chosen experts [T, K], if it has any."""
        norm, mlp = self.post_attention_layernorm, self.mlp
        if not isinstance(mlp, SparseMLP):
            residual.update = mlp(residual.read(norm, self.ffn_hc))
            return None
        if residual.can_project(mlp.gate):
            x, logits = residual.project(norm, mlp.gate, wide=True)
        else:
            x, logits = residual.read(norm, self.ffn_hc), None
        residual.update, ids = mlp(x, padding, logits)
        return ids


class Decoder(nn.Module):
    """`blocks` holds each layer's attention and feed-forward block.

    `renames` turns a checkpoint's tensor names into this module's, in order. `unused` matches the renamed tensors that
    loading skips, such as a draft layer's. Both hold regular expressions. `zero_centred` norms multiply by 1 + weight.
    `logit_cap` is a soft cap on the logits.
    """

    layer_class: type[Layer] = Layer
    is_exact = False

    def __init__(
        self,
        config: Any,
        blocks: Sequence[tuple[CachedAttention, nn.Module]],
        *,
        renames: Mapping[str, str] | None = None,
        unused: Sequence[str] = (),
        hyper_connected: bool = False,
        zero_centred: bool = False,
        embedding_scale: float = 1.0,
        residual_scale: float = 1.0,
        logit_scale: float = 1.0,
        logit_cap: float | None = None,
    ) -> None:
        super().__init__()
        self.config, self.renames, self.unused = config, renames or {}, [*unused, r"rotary_emb\.inv_freq$"]
        self.embedding_scale, self.logit_scale, self.logit_cap = embedding_scale, logit_scale, logit_cap
        self.residual_scale = float(residual_scale)
        self._new_residual = HyperConnectedResidual if hyper_connected else partial(Residual, zero_centred=zero_centred)
        self.embed_tokens: Any = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers: Any = nn.ModuleList(self.layer_class(config, *pair, hyper_connected) for pair in blocks)
        self.norm = nn.RMSNorm(config.hidden_size)
        self.lm_head: Any = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size, False)
        self.is_recurrent = any(attention.is_recurrent for attention, _ in blocks)
        self.window = max(getattr(attention, "window", None) or 0 for attention, _ in blocks)  # 0 if no layer has one
        self.routed_layers = len(self.routed_experts)
        if not self.routed_layers:
            raise ValueError(f"none of the model's {len(blocks)} layers has experts")

    @property
    def routed_experts(self) -> list[Any]:
        """The experts of each layer that has any."""
        return [layer.mlp.experts for layer in self.layers if isinstance(layer.mlp, SparseMLP)]

    @property
    def device(self) -> torch.device:
        return self.norm.weight.device

    def new_caches(
        self, num_blocks: int, block_size: int, num_states: int, window_blocks: int | None = None
    ) -> list[Any]:
        """Each layer's KV cache, or its recurrent states."""
        factory = {"device": self.device, "dtype": self.norm.weight.dtype}
        spec = CacheSpec(num_blocks, block_size, num_states, factory, window_blocks)
        return [layer.self_attn.new_cache(spec) for layer in self.layers]

    def cache_tensors(self, caches: list[Any], *, recurrent: bool) -> list[Tensor]:
        """The tensors that hold states, or those that hold blocks."""
        parts: list[Any] = []
        for layer, cache in zip(self.layers, caches, strict=True):
            if layer.self_attn.is_recurrent == recurrent:
                parts += [cache] if isinstance(cache, Tensor) else vars(cache).values()
        return [part for part in parts if isinstance(part, Tensor)]

    def embed(self, tokens: Tensor) -> "Residual":
        x = self.embed_tokens(tokens)
        x = x if self.embedding_scale == 1 else x.mul_(self.embedding_scale)
        return self._new_residual(x, self.config, self.residual_scale)

    def forward(
        self,
        tokens: Tensor,
        caches: list[Any],
        step_context: StepContext,
        padding: Tensor | None = None,
        attend: Callable[[CachedAttention, Tensor, Any], Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Run tokens [T]. Return their last hidden states [T, H], and the chosen experts [T, layers, K].

        `padding` [T, 1] marks the tokens that go to no expert. `attend` is called in place of each attention's `step`.
        """
        residual, routing = self.embed(tokens), []
        for layer, cache in zip(self.layers, caches, strict=True):
            norm, attention = layer.input_layernorm, layer.self_attn
            if attend is not None:
                residual.update = attend(attention, residual.read(norm, layer.attn_hc), cache)
            elif isinstance(attention, GQA) and residual.can_project(attention.qkv_proj):
                residual.update = attention.attend(residual.project(norm, attention.qkv_proj)[1], cache, step_context)
            else:
                residual.update = attention.step(residual.read(norm, layer.attn_hc), cache, step_context)
            if (ids := layer.feed_forward(residual, padding)) is not None:
                routing.append(ids)
        return residual.read(self.norm), torch.stack(routing, 1)

    def logits(self, x: Tensor) -> Tensor:
        """fp32 [rows, V], of some of the last hidden states."""
        logits = project(x, self.embed_tokens.weight, wide=True) if self.lm_head is None else self.lm_head(x, wide=True)
        if self.logit_cap is not None:
            logits.div_(self.logit_cap).tanh_().mul_(self.logit_cap)
        return logits if self.logit_scale == 1 else logits.mul_(self.logit_scale)


class HyperConnection(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        check_range("hc_mult", config.hc_mult, 1, 8)
        count = config.hc_mult * (config.hc_mult + 2)
        self.iterations, self.floor = config.hc_sinkhorn_iters, config.hc_eps
        self.fn = nn.Parameter(torch.empty(count, config.hc_mult * config.hidden_size))
        self.base, self.scale = nn.Parameter(torch.empty(count)), nn.Parameter(torch.empty(3))


class Residual:
    """A block leaves its output in `update`. `read` adds it and normalises the sum, in one kernel."""

    def __init__(self, embeddings: Tensor, config: Any, scale: float, zero_centred: bool = False) -> None:
        self.update: Tensor | None = None
        self._rows, self._eps, self._scale, self._zero_centred = embeddings, config.rms_norm_eps, scale, zero_centred

    def read(self, norm: nn.RMSNorm, connection: HyperConnection | None = None) -> Tensor:
        return add_and_norm(self._rows, self.update, self._scale, norm.weight, self._eps, self._zero_centred)

    def can_project(self, linear: nn.Module) -> bool:
        """A subclass of either has arithmetic of its own, which `project` would skip."""
        return type(self) is Residual and type(linear) in (Linear, Gate) and suits_norm_gemv(self._rows)

    def project(self, norm: nn.RMSNorm, linear: Linear, wide: bool = False) -> tuple[Tensor, Tensor]:
        """`read`, and `linear` of that, in one kernel."""
        how = self._scale, norm.weight, self._eps, self._zero_centred
        self._rows, x, out = norm_and_project(self._rows, self.update, *how, linear.weight, linear.bias, wide)
        return x, out


class HyperConnectedResidual(Residual):
    """`hc_mult` residuals [T, hc_mult, H]. Each block's `HyperConnection` mixes them on the way in and out."""

    def __init__(self, embeddings: Tensor, config: Any, scale: float) -> None:
        super().__init__(embeddings[:, None].repeat(1, config.hc_mult, 1), config, scale)
        self._weights = embeddings[:0]  # of the last read: they spread its block's update over the residuals

    def read(self, norm: nn.RMSNorm, connection: HyperConnection | None = None) -> Tensor:
        """Without a connection, it reads the residuals' mean."""
        if self.update is not None:
            self._rows = write_streams(self._rows, self.update, self._weights)
        if connection is None:
            return add_and_norm(self._rows.mean(1), None, 1.0, norm.weight, self._eps)
        logits = project(self._rows.flatten(1), connection.fn, wide=True)
        how = Mixing(connection.base, connection.scale, connection.iterations, connection.floor)
        x, self._weights = read_streams(self._rows, logits, how, norm.weight, self._eps)
        return x
