"""The paged KV cache of one MLA layer: a normalised latent and a rotated RoPE key for each token."""

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe.attention.rope import Rope, check_rope, rope_arguments
from ep_moe.kernels.attention.indexer.operators import MAX_POOL
from ep_moe.kernels.attention.limits import MAX_HEAD_DIM, MAX_RANK
from ep_moe.kernels.attention.mla.operands import FP8, check_fp8_cache
from ep_moe.kernels.attention.mla.store import store_latents


class LatentCache:
    """`latent` [blocks, block_size, 1, r] and `rope` [blocks, block_size, 1, dr], which is None if dr is 0.

    With `fp8`, latents are e4m3, and `scales` [blocks, block_size] holds a factor for each. RoPE keys stay in `dtype`.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        kv_lora_rank: int,
        qk_rope_head_dim: int,
        *,
        fp8: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.check_range("num_blocks", num_blocks, 1)
        checks.check_range("block_size", block_size, 1)
        checks.check_range("kv_lora_rank", kv_lora_rank, 1, MAX_RANK)
        checks.check_range("qk_rope_head_dim", qk_rope_head_dim, 0, MAX_HEAD_DIM)
        like = torch.zeros(0, device=device, dtype=dtype)
        checks.check_float("the cache", like)
        if fp8:
            check_fp8_cache(like.device)
        self.dtype = like.dtype
        self.latent = like.new_zeros(num_blocks, block_size, 1, kv_lora_rank, dtype=FP8 if fp8 else like.dtype)
        self.rope = like.new_zeros(num_blocks, block_size, 1, qk_rope_head_dim) if qk_rope_head_dim else None
        self.scales = like.new_zeros(num_blocks, block_size, dtype=torch.float32) if fp8 else None

    @property
    def _widths(self) -> tuple[int, int]:
        return self.latent.shape[3], 0 if self.rope is None else self.rope.shape[3]

    def store(
        self,
        kv: Tensor,
        slots: Tensor,
        positions: Tensor,
        norm_weight: Tensor,
        *,
        rope: Rope | None,
        eps: float = 1e-6,
        q_rope: Tensor | None = None,
    ) -> None:
        """Normalise and rotate kv [T, r + dr], and write it to `slots` [T]. A slot of -1 is not written.

        The same kernel rotates `q_rope` [T, N, dr] in place, if it is given.
        """
        rank, rope_dim = self._widths
        checks.check_shape("kv", kv, "tokens", rank + rope_dim)
        checks.check_shape("norm_weight", norm_weight, rank)
        for name, tensor in (("kv", kv), ("norm_weight", norm_weight)):
            checks.check_float(name, tensor)
        for name, tensor in (("slots", slots), ("positions", positions)):
            checks.check_shape(name, tensor, len(kv))
            checks.check_dtype(name, tensor, checks.INDEX_DTYPES)
        if q_rope is not None:
            checks.check_shape("q_rope", q_rope, len(kv), "heads", rope_dim)
            checks.check_same_dtype(kv=kv, q_rope=q_rope)
            if torch.is_grad_enabled() and q_rope.requires_grad:
                raise RuntimeError("q_rope requires a gradient, but store has no backward: call it under no_grad()")
            if any(size > 1 and stride == 0 for size, stride in zip(q_rope.shape, q_rope.stride(), strict=True)):
                raise ValueError("q_rope is expanded, and cannot be rotated in place: expected a copy")
        check_rope(rope, rope_dim)
        checks.check_operands(
            cache=self.latent, kv=kv, slots=slots, positions=positions, norm_weight=norm_weight, q_rope=q_rope
        )
        last = self.latent.numel() // rank - 1
        checks.check_values(((slots >= -1) & (slots <= last)).all(), f"slots must be -1 to {last}, the cache's last")
        self._store(kv, slots, positions, norm_weight, rope, eps, q_rope)

    @torch.no_grad()
    def _store(
        self,
        kv: Tensor,
        slots: Tensor,
        positions: Tensor,
        norm_weight: Tensor,
        rope: Rope | None,
        eps: float,
        q_rope: Tensor | None,
    ) -> None:
        rotation = rope_arguments(None if self.rope is None else rope, self._widths[1], kv.device)
        store_latents(self.latent, self.rope, self.scales, q_rope, kv, slots, norm_weight, eps, positions, *rotation)

    def _read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The latents [S, r] and the RoPE keys [S, dr], in `dtype`."""
        latents = self.latent.flatten(0, 2)[slots]
        if self.scales is not None:
            latents = (latents.float() * self.scales.flatten()[slots, None]).to(self.dtype)
        return latents, latents[:, :0] if self.rope is None else self.rope.flatten(0, 2)[slots]


class IndexedCache(LatentCache):
    """For a layer with an indexer. It adds `keys` [blocks, block_size / P, Di], one for each pool of P tokens.

    `tail` [blocks, 2, P, Di] holds the raw keys and gates of a block's unfinished pool. It is None if P is 1.
    So all of a request's state lives in its blocks.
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
