"""Sparse attention: MLA over the tokens that an indexer selects.

The parameter names are those of transformers' GLM-5.3-Flash, whose indexer pools its keys, and of DeepSeek-V3.2.
"""

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ep_moe._utils import checks
from ep_moe._utils.modules import plain_sublayer
from ep_moe.attention.cache import IndexedCache, LatentCache
from ep_moe.attention.metadata import BatchMetadata
from ep_moe.attention.mla import MLA
from ep_moe.attention.rope import Rope, check_rope, rope_arguments
from ep_moe.kernels.attention.indexer.operators import MAX_HEADS, MAX_POOL, check_contiguous
from ep_moe.kernels.attention.indexer.search import Contexts, search
from ep_moe.kernels.attention.indexer.select import MAX_SELECTED
from ep_moe.kernels.attention.indexer.store import store_pools, store_token_keys
from ep_moe.kernels.attention.limits import MAX_HEAD_DIM
from ep_moe.kernels.attention.mla import sparse_mla


class Indexer(nn.Module):
    """Picks `top_k` tokens for each query, in whole pools if it has a `pool_size`.

    `rope` rotates the first `rope_dim` channels, in a layout of its own: DeepSeek-V3.2 needs `interleaved=False` here.
    """

    def __init__(
        self,
        hidden_size: int,
        q_lora_rank: int,
        *,
        num_heads: int,
        head_dim: int,
        top_k: int,
        pool_size: int | None = None,
        select_tail: bool = True,
        rope: Rope | None = None,
        rope_dim: int = 0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        pool = 1 if pool_size is None else pool_size
        checks.check_range("hidden_size", hidden_size, 1)
        checks.check_range("q_lora_rank", q_lora_rank, 1)
        checks.check_range("num_heads", num_heads, 1, MAX_HEADS)
        checks.check_range("head_dim", head_dim, 1, MAX_HEAD_DIM)
        checks.check_range("pool_size", pool, 1, MAX_POOL)
        checks.check_range("top_k", top_k, 1, MAX_SELECTED * pool)
        if top_k % pool:
            raise ValueError(f"top_k is {top_k}, expected a multiple of pool_size, {pool}")
        checks.check_range("rope_dim", rope_dim, 0, head_dim)
        check_rope(rope, 0)
        if rope_dim % 2 or (rope is None) != (rope_dim == 0):
            raise ValueError(f"rope_dim is {rope_dim}, expected a positive even number with a rope, and 0 without")
        if rope is not None and pool > 1:
            raise ValueError(f"pool_size is {pool}, expected None with a rope: pooled keys do not rotate")
        self.hidden_size, self.q_lora_rank = hidden_size, q_lora_rank
        self.num_heads, self.head_dim = num_heads, head_dim
        self.top_k, self.pool_size, self.select_tail = top_k, pool, bool(select_tail)
        self.rope, self.rope_dim = rope, rope_dim

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.wq_b = nn.Linear(q_lora_rank, num_heads * head_dim, False, **factory)
        self.wk = nn.Linear(hidden_size, head_dim, False, **factory)
        self.k_norm = nn.LayerNorm(head_dim, 1e-6, **factory)
        self.weights_proj = nn.Linear(hidden_size, num_heads, False, **factory)
        if pool_size is not None:
            self.index_kpool_compress_ape = nn.Parameter(torch.zeros(pool, head_dim, **factory))
            self.index_kpool_compress_gate = nn.Parameter(torch.zeros(head_dim, hidden_size, **factory))

    @torch.no_grad()
    def step(self, x: Tensor, cq: Tensor, cache: IndexedCache, metadata: BatchMetadata) -> Tensor:
        """Store the keys of x [T, H], and return the cache slots int32 [T, S] that each token attends to, or -1.

        cq [T, q_lora_rank] is the attention's normalised query latent.
        """
        self._check_step(x, cq, cache, metadata)
        q, k = self.wq_b(cq).unflatten(1, (self.num_heads, self.head_dim)), self.wk(x)
        checks.check_same_dtype(**{"the indexer's keys": k, "its queries": q, "the cache": cache.keys})
        # transformers keeps this one projection in fp32.
        weights = self.weights_proj(x.to(self.weights_proj.weight.dtype) if type(self.weights_proj) is nn.Linear else x)
        norm, slots = plain_sublayer(self, "k_norm", nn.LayerNorm), metadata.slot_mapping
        if cache.tail is not None:
            gates, ape = F.linear(x, self.index_kpool_compress_gate), self.index_kpool_compress_ape
            store_pools(cache.keys, cache.tail, k, gates, slots, ape, norm.weight, norm.bias, norm.eps)
        else:
            rotation = rope_arguments(self.rope, self.rope_dim, x.device)
            store_token_keys(
                cache.keys, q, k, slots, norm.weight, norm.bias, norm.eps, metadata.input_positions, *rotation
            )
        return search(q, weights, cache.keys, _contexts(metadata), self.top_k, self.pool_size, self.select_tail)

    def _check_step(self, x: Tensor, cq: Tensor, cache: IndexedCache, metadata: BatchMetadata) -> None:
        checks.check_shape("x", x, metadata.num_input_tokens, self.hidden_size)
        checks.check_shape("cq", cq, metadata.num_input_tokens, self.q_lora_rank)
        if not isinstance(cache, IndexedCache):
            raise TypeError(f"cache is a {type(cache).__name__}, expected an IndexedCache: the layer has an indexer")
        blocks, block_size = metadata._cache_shape
        pool = 1 if cache.tail is None else cache.tail.shape[2]
        if pool != self.pool_size:
            raise ValueError(f"cache has pools of {pool}, expected {self.pool_size}")
        checks.check_shape("cache.latent", cache.latent, blocks, block_size, 1, "rank")
        checks.check_shape("cache.keys", cache.keys, blocks, block_size // pool, self.head_dim)
        check_contiguous(**{"cache.keys": cache.keys, "cache.tail": cache.tail})
        checks.check_operands(x=x, cq=cq, cache=cache.keys, metadata=metadata.slot_mapping)
        if pool > 1 and metadata.num_decode_tokens > metadata.num_decodes:
            raise ValueError(
                f"metadata has {metadata.num_decode_tokens} tokens in {metadata.num_decodes} decodes, expected one in "
                "each: a rejected speculative token cannot be taken back out of a pool"
            )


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
        cq = self._query_latents(x)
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


def _contexts(metadata: BatchMetadata) -> Contexts:
    tokens = metadata.num_input_tokens
    decodes = metadata.num_decodes if metadata.num_decodes == metadata.num_decode_tokens else 0
    if decodes == tokens:
        return Contexts(metadata.block_tables, None, metadata.seq_lens, decodes)
    token = torch.arange(tokens, dtype=torch.int32, device=metadata.slot_mapping.device)
    requests = torch.searchsorted(metadata.query_start_loc[1:], token, right=True, out_int32=True)
    lengths = (metadata.input_positions + 1) * (metadata.slot_mapping >= 0)
    return Contexts(metadata.block_tables, requests, lengths, decodes)
