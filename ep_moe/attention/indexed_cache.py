"""The paged cache of a layer with an indexer. All of a request's state lives in its blocks."""

import torch

from ep_moe._utils import checks
from ep_moe.attention.cache import LatentCache
from ep_moe.kernels.attention.indexer.operators import MAX_POOL
from ep_moe.kernels.attention.limits import MAX_HEAD_DIM


class IndexedCache(LatentCache):
    """Adds the indexer's `keys` [blocks, block_size / P, Di], one for each pool of P tokens.

    `tail` [blocks, 2, P, Di] holds the raw keys and gates of a block's unfinished pool. It is None if P is 1.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        kv_lora_rank: int,
        qk_rope_head_dim: int,
        index_head_dim: int,
        pool_size: int = 1,
        *,
        fp8: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.check_range("index_head_dim", index_head_dim, 1, MAX_HEAD_DIM)
        checks.check_range("pool_size", pool_size, 1, MAX_POOL)
        checks.check_range("block_size", block_size, 1)
        if block_size % pool_size:
            raise ValueError(f"block_size is {block_size}, expected a multiple of the pool size, {pool_size}")
        super().__init__(num_blocks, block_size, kv_lora_rank, qk_rope_head_dim, fp8=fp8, device=device, dtype=dtype)
        self.keys = self.latent.new_zeros(num_blocks, block_size // pool_size, index_head_dim, dtype=self.dtype)
        self.tail = self.keys.new_zeros(num_blocks, 2, pool_size, index_head_dim) if pool_size > 1 else None
