"""The operands of a decode, checked and brought into one form."""

from typing import NamedTuple

import torch
from torch import Tensor

from ep_moe._utils import checks
from ep_moe.kernels.attention.limits import MAX_HEAD_DIM, MAX_KEYS, MAX_RANK
from ep_moe.kernels.common.runtime import gpu_of

FP8 = torch.float8_e4m3fn


class Pages(NamedTuple):
    latent: Tensor  # [blocks, block_size, r]
    rope: Tensor | None  # [blocks, block_size, dr]
    scales: Tensor | None  # [blocks, block_size], with FP8 latents
    table: Tensor | None  # [B, blocks of a request]; without it, every request reads block 0
    seq_lens: Tensor
    by_slot: bool  # the table names each key's slot, which is known to exist, in place of blocks

    @property
    def block_size(self) -> int:
        """As kernels are compiled for it: the same for every compact cache."""
        return MAX_KEYS if self.table is None else self.latent.shape[1]

    @property
    def table_width(self) -> int:
        return 1 if self.table is None else self.table.shape[1]

    @property
    def capacity(self) -> int:
        """The longest request that the table can describe."""
        return min(MAX_KEYS, self.table_width * (1 if self.by_slot else self.latent.shape[1]))

    @property
    def loads_by_tma(self) -> bool:
        """True if each of the Hopper kernel's tiles of 64 keys lies in one block, and needs no dequantising."""
        return self.scales is None and not self.by_slot and self.block_size % 64 == 0


def check_queries(q_latent: Tensor, q_rope: Tensor | None) -> None:
    several = isinstance(q_latent, Tensor) and q_latent.ndim == 4
    checks.check_shape("q_latent", q_latent, "batch", *["tokens"] * several, "heads", "rank")
    checks.check_float("q_latent", q_latent)
    checks.check_range("the width of q_latent", q_latent.shape[-1], 1, MAX_RANK)
    if q_rope is not None:
        checks.check_shape("q_rope", q_rope, *q_latent.shape[:-1], "rope_dim")
        checks.check_range("the width of q_rope", q_rope.shape[-1], 0, MAX_HEAD_DIM)
        checks.check_same_dtype(q_latent=q_latent, q_rope=q_rope)


def check_fp8_cache(device: torch.device) -> None:
    if not gpu_of(device).has_fp8:
        raise ValueError(
            "an FP8 cache needs compute capability 8.9 or more, as an L40S or an H100 has and an A100 has not: "
            "use a 16-bit cache"
        )


def checked_caches(
    q_latent: Tensor, q_rope: Tensor | None, latent: Tensor, rope: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The first three fields of `Pages`. A compact cache becomes one block."""
    compact = isinstance(latent, Tensor) and latent.ndim == 2
    slots: tuple[int | str, ...] = ("capacity",) if compact else ("blocks", "block_size", 1)
    checks.check_shape("latent_cache", latent, *slots, q_latent.shape[-1])
    if latent.numel() == 0:
        raise ValueError(f"latent_cache has shape {list(latent.shape)}, expected room for at least one token")
    readable = checks.FLOAT_DTYPES if q_latent.dtype == torch.float32 else (q_latent.dtype,)
    checks.check_dtype("latent_cache", latent, (*readable, FP8))
    if q_rope is None:
        rope = None
    else:
        checks.check_shape("rope_cache", rope, *latent.shape[:-1], q_rope.shape[-1])  # type: ignore[arg-type]
        checks.check_dtype("rope_cache", rope, readable)  # type: ignore[arg-type]
    if (scales is None) == (latent.dtype == FP8):
        raise ValueError(f"latent_cache has dtype {latent.dtype}: latent_scales go with {FP8}, and with nothing else")
    if scales is not None:
        checks.check_shape("latent_scales", scales, *latent.shape[: 1 if compact else 2])
        checks.check_dtype("latent_scales", scales, (torch.float32,))
    checks.check_operands(q_latent=q_latent, q_rope=q_rope, latent_cache=latent, rope_cache=rope, latent_scales=scales)

    def in_blocks(cache: Tensor) -> Tensor:
        return cache[None] if compact else cache[:, :, 0]

    if compact and scales is not None:
        scales = scales[None]
    return in_blocks(latent), None if rope is None else in_blocks(rope), scales


def checked_pages(
    q_latent: Tensor,
    q_rope: Tensor | None,
    latent: Tensor,
    rope: Tensor | None,
    scales: Tensor | None,
    table: Tensor | None,
    seq_lens: Tensor,
) -> Pages:
    caches = checked_caches(q_latent, q_rope, latent, rope, scales)
    batch, compact = q_latent.shape[0], latent.ndim == 2
    if compact and table is not None:
        raise ValueError(f"latent_cache is compact, {list(latent.shape)}, and has no blocks: expected block_table=None")
    if not compact:
        checks.check_shape("block_table", table, batch, "blocks")  # type: ignore[arg-type]
        checks.check_dtype("block_table", table, checks.INDEX_DTYPES)  # type: ignore[arg-type]
    checks.check_shape("seq_lens", seq_lens, batch)
    checks.check_dtype("seq_lens", seq_lens, checks.INDEX_DTYPES)
    checks.check_operands(q_latent=q_latent, block_table=table, seq_lens=seq_lens)
    pages = Pages(*caches, table, seq_lens, by_slot=False)
    check_work(batch, pages.capacity)
    return pages


def check_work(batch: int, keys: int) -> None:
    if batch * (keys // 16 + 3) >= 2**31:  # the work is counted in int32, in tiles of 16 keys or more
        raise ValueError(f"{batch} requests of up to {keys} keys are too many: expected under 2³⁵ keys in all")
