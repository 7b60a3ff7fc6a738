"""MLA over the tokens that an indexer picks, with the parameter names of transformers' GLM-5.3 and DeepSeek-V3.2."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe.attention.cache import LatentCache
from ep_moe.attention.indexed_cache import IndexedCache
from ep_moe.attention.indexer import Indexer
from ep_moe.attention.metadata import BatchMetadata
from ep_moe.attention.mla import MLA
from ep_moe.attention.sublayers import normalized
from ep_moe.kernels.attention.mla import sparse_mla


class SparseMLA(MLA):
    """Takes the arguments of `MLA`, and an `indexer`. With None it reuses an earlier layer's selection."""

    def __init__(
        self, hidden_size: int, num_heads: int, *, q_lora_rank: int, indexer: Indexer | None, **options: Any
    ) -> None:
        checks.check_range("q_lora_rank", q_lora_rank, 1)
        if not isinstance(indexer, Indexer | None):
            raise TypeError(f"indexer is a {type(indexer).__name__}, expected an Indexer or None")
        if indexer is not None and (sizes := (indexer.hidden_size, indexer.q_lora_rank)) != (hidden_size, q_lora_rank):
            raise ValueError(f"indexer has hidden_size and q_lora_rank {sizes}, expected {hidden_size, q_lora_rank}")
        super().__init__(hidden_size, num_heads, q_lora_rank=q_lora_rank, **options)
        self.indexer = indexer

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("SparseMLA is for inference from a paged cache: call step")

    def new_cache(self, num_blocks: int, block_size: int, *, fp8: bool = False) -> LatentCache:
        """An `IndexedCache`, or without an indexer a `LatentCache`, with the device and dtype of the layer's norms."""
        sizes, like = (num_blocks, block_size, self.kv_lora_rank, self.qk_rope_head_dim), self.kv_a_layernorm.weight
        options: dict[str, Any] = {"fp8": fp8, "device": like.device, "dtype": like.dtype}
        if self.indexer is None:
            return LatentCache(*sizes, **options)
        return IndexedCache(*sizes, self.indexer.head_dim, self.indexer.pool_size, **options)

    def step(  # type: ignore[override]
        self, x: Tensor, cache: LatentCache, metadata: BatchMetadata, selection: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `MLA.step`, but return the output and the selection: the cache slots [T, S] that each token attended to.

        A layer without an indexer needs the `selection` of the layer before it. A layer with one ignores it.
        """
        self._check_step(x, cache, metadata)
        w_uk_t, w_uv = self.absorbed_weights()
        cq = normalized(self.q_a_layernorm, self.q_a_proj(x))
        if self.indexer is not None:
            selection = self.indexer.step(x, cq, cache, metadata)  # type: ignore[arg-type]
        elif selection is None:
            raise ValueError("selection is None, expected that of the layer before: this layer has no indexer")
        checks.check_shape("selection", selection, len(x), "selected")
        q = self.q_b_proj(cq).unflatten(1, (self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim))
        self._store(x, q, cache, metadata)
        q_nope, q_rope = q.tensor_split([self.qk_nope_head_dim], 2)
        q_latent = torch.bmm(q_nope.transpose(0, 1), w_uk_t).transpose(0, 1)
        latents, _ = sparse_mla(
            q_latent, q_rope, cache.latent, cache.rope, selection, self.scale, latent_scales=cache.scales
        )
        return self._project(torch.bmm(latents.transpose(0, 1), w_uv).transpose(0, 1)), selection
