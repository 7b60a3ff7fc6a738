"""Multi-head latent attention, with the parameter names of transformers' DeepSeek-V3.

N heads, H hidden size, r = kv_lora_rank, dn = qk_nope_head_dim, dr = qk_rope_head_dim, dv = v_head_dim.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ep_moe._utils import checks
from ep_moe._utils.modules import plain_sublayer
from ep_moe._utils.tensors import needs_grad, widen
from ep_moe.attention.cache import LatentCache
from ep_moe.attention.metadata import BatchMetadata, DecodeMetadata, PrefillMetadata
from ep_moe.attention.rope import Rope, check_rope, magnitude, score_gain, turns_per_position
from ep_moe.kernels import merge_attention, mla_decode
from ep_moe.kernels.attention.limits import MAX_HEAD_DIM, MAX_RANK
from ep_moe.kernels.attention.mla.prefill import mla_prefill
from ep_moe.kernels.attention.rope import rotate
from ep_moe.parallel.collectives import rank_and_size


class MLA(nn.Module):
    """`mla(x)` trains on whole sequences, and `mla.step(x, cache, metadata)` serves a batch from a paged KV cache."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        rope: Rope | None,
        q_lora_rank: int | None = None,
        eps: float = 1e-6,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_range("hidden_size", hidden_size, 1)
        checks.check_range("num_heads", num_heads, 1)
        checks.check_range("kv_lora_rank", kv_lora_rank, 1, MAX_RANK)
        checks.check_range("qk_nope_head_dim", qk_nope_head_dim, 1, MAX_HEAD_DIM)
        checks.check_range("qk_rope_head_dim", qk_rope_head_dim, 0, MAX_HEAD_DIM)
        checks.check_range("v_head_dim", v_head_dim, 1, MAX_HEAD_DIM)
        check_rope(rope, qk_rope_head_dim)
        self.hidden_size, self.num_heads, self.rope, self.eps = hidden_size, num_heads, rope, eps
        self.kv_lora_rank, self.q_lora_rank = kv_lora_rank, q_lora_rank
        self.qk_nope_head_dim, self.qk_rope_head_dim, self.v_head_dim = qk_nope_head_dim, qk_rope_head_dim, v_head_dim
        self.scale = (qk_nope_head_dim + qk_rope_head_dim) ** -0.5 * score_gain(rope)
        self._group: dist.ProcessGroup | None = None

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        query_size = num_heads * (qk_nope_head_dim + qk_rope_head_dim)
        if q_lora_rank is None:
            self.q_proj = nn.Linear(hidden_size, query_size, False, **factory)
        else:
            checks.check_range("q_lora_rank", q_lora_rank, 1)
            self.q_a_proj = nn.Linear(hidden_size, q_lora_rank, bias, **factory)
            self.q_a_layernorm = nn.RMSNorm(q_lora_rank, eps, **factory)
            self.q_b_proj = nn.Linear(q_lora_rank, query_size, False, **factory)
        self.kv_a_proj_with_mqa = nn.Linear(hidden_size, kv_lora_rank + qk_rope_head_dim, bias, **factory)
        self.kv_a_layernorm = nn.RMSNorm(kv_lora_rank, eps, **factory)
        self.kv_b_proj = nn.Linear(kv_lora_rank, num_heads * (qk_nope_head_dim + v_head_dim), False, **factory)
        self.o_proj = nn.Linear(num_heads * v_head_dim, hidden_size, bias, **factory)

    def forward(self, x: Tensor, positions: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """Causal attention in expanded form over x [B, T, H], at `positions` [B, T], by default 0 to T - 1.

        Where the boolean `mask[b, i, j]` is False, token i does not see the earlier token j.
        """
        checks.check_shape("x", x, "batch", "tokens", self.hidden_size)
        batch, tokens, _ = x.shape
        if positions is None:
            positions = torch.arange(tokens, device=x.device).expand(batch, -1)
        checks.check_shape("positions", positions, batch, tokens)
        checks.check_dtype("positions", positions, checks.INDEX_DTYPES)
        if mask is not None:
            checks.check_shape("mask", mask, batch, tokens, tokens)
            checks.check_dtype("mask", mask, (torch.bool,))
            mask = (mask.tril() | torch.eye(tokens, dtype=torch.bool, device=mask.device))[:, None]
        checks.check_operands(x=x, positions=positions, mask=mask)
        if self._group is not None and needs_grad(x, *self.parameters()):
            raise RuntimeError("shard_heads is for inference and has no backward: call the layer under no_grad()")

        q = self._queries(x)
        latents, k_rope = self.kv_a_proj_with_mqa(x).tensor_split([self.kv_lora_rank], 2)
        k_nope, values = self._expand(_normalized(self.kv_a_layernorm, latents)).tensor_split(
            [self.qk_nope_head_dim], 3
        )
        k_rope = k_rope[:, :, None]
        if self.rope is not None and self.qk_rope_head_dim:
            turns = turns_per_position(self.rope, self.qk_rope_head_dim, x.device)
            rotation = positions[..., None], turns, magnitude(self.rope), self.rope.interleaved
            q_nope, q_rope = q.tensor_split([self.qk_nope_head_dim], 3)
            q, k_rope = torch.cat([q_nope, rotate(q_rope, *rotation)], 3), rotate(k_rope, *rotation)
        keys = torch.cat([k_nope, k_rope.expand(-1, -1, self.num_heads, -1)], 3)
        q, keys, values = q.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2)
        out = F.scaled_dot_product_attention(q, keys, values, mask, is_causal=mask is None, scale=self.scale)
        return self._project(out.transpose(1, 2))

    def step(self, x: Tensor, cache: LatentCache, metadata: BatchMetadata) -> Tensor:
        """Store the packed tokens x [T, H] in the cache, and attend over each request's tokens. No backward."""
        self._check_step(x, cache, metadata)
        absorbed, q, slots = self.absorbed_weights(), self._queries(x), metadata.slot_mapping
        self._store(x, q, cache, metadata)
        parts = []
        if metadata.decode is not None:
            part = slice(metadata.num_decode_tokens)
            parts.append(_attend_decodes(q[part], slots[part], cache, metadata.decode, absorbed, self.scale))
        if metadata.prefill is not None:
            part = slice(metadata.num_decode_tokens, metadata.num_actual_tokens)
            parts.append(_attend_prefills(q[part], slots[part], cache, metadata.prefill, self._expand, self.scale))
        if (padding := len(x) - sum(len(out) for out in parts)) or not parts:
            parts.append(q.new_zeros(padding, self.num_heads, self.v_head_dim))
        return self._project(torch.cat(parts) if len(parts) > 1 else parts[0])

    def absorbed_weights(self) -> tuple[Tensor, Tensor]:
        """`W_UK_T` [N, dn, r] and `W_UV` [N, r, dv]. They are views of `kv_b_proj.weight`, and so never stale."""
        projection = plain_sublayer(self, "kv_b_proj", nn.Linear)
        if projection.bias is not None:
            raise TypeError("kv_b_proj has a bias, expected an nn.Linear without one")
        w_uk_t, w_uv_t = projection.weight.unflatten(0, (self.num_heads, -1)).tensor_split([self.qk_nope_head_dim], 1)
        return w_uk_t, w_uv_t.mT

    def shard_heads(self, group: dist.ProcessGroup | None = None) -> Self:
        """Keep this rank's slice of the heads, in place, for inference. All ranks then pass the same tokens."""
        if self._group is not None:
            raise ValueError("the heads are already split over a group")
        rank, world = rank_and_size(group)
        if self.num_heads % world:
            raise ValueError(f"num_heads is {self.num_heads}, expected a multiple of the group's {world} ranks")
        if world > 1:
            axes = {"q_proj" if self.q_lora_rank is None else "q_b_proj": 0, "kv_b_proj": 0, "o_proj": 1}
            for linear, axis in [(plain_sublayer(self, name, nn.Linear), axis) for name, axis in axes.items()]:
                shard = linear.weight.detach().chunk(world, axis)[rank].clone(memory_format=torch.contiguous_format)
                linear.weight = nn.Parameter(shard, linear.weight.requires_grad)
                linear.out_features, linear.in_features = shard.shape
            self.num_heads //= world
            self._group = dist.group.WORLD if group is None else group
        return self

    def _check_step(self, x: Tensor, cache: LatentCache, metadata: BatchMetadata) -> None:
        checks.check_shape("x", x, metadata.num_input_tokens, self.hidden_size)
        checks.check_shape("cache.latent", cache.latent, *metadata._cache_shape, 1, self.kv_lora_rank)
        if cache._widths[1] != self.qk_rope_head_dim:
            raise ValueError(f"cache has RoPE keys of width {cache._widths[1]}, expected {self.qk_rope_head_dim}")
        checks.check_operands(x=x, cache=cache.latent, metadata=metadata.slot_mapping)
        if needs_grad(x, *self.parameters()):
            raise RuntimeError("step has no backward: call it under torch.no_grad() or torch.inference_mode()")

    def _store(self, x: Tensor, q: Tensor, cache: LatentCache, metadata: BatchMetadata) -> None:
        """It also rotates q in place."""
        norm = plain_sublayer(self, "kv_a_layernorm", nn.RMSNorm)
        eps = torch.finfo(norm.weight.dtype).eps if norm.eps is None else norm.eps
        if cache.dtype != q.dtype:
            raise ValueError(f"cache has dtype {cache.dtype}, expected {q.dtype}, in which the layer computes")
        kv, q_rope = self.kv_a_proj_with_mqa(x), q[..., self.qk_nope_head_dim :]
        cache._store(kv, metadata.slot_mapping, metadata.input_positions, norm.weight, self.rope, eps, q_rope)

    def _queries(self, x: Tensor) -> Tensor:
        q = self.q_proj(x) if self.q_lora_rank is None else self.q_b_proj(self._query_latents(x))
        return q.unflatten(-1, (self.num_heads, self.qk_nope_head_dim + self.qk_rope_head_dim))

    def _query_latents(self, x: Tensor) -> Tensor:
        return _normalized(self.q_a_layernorm, self.q_a_proj(x))

    def _expand(self, latents: Tensor) -> Tensor:
        return self.kv_b_proj(latents).unflatten(-1, (self.num_heads, self.qk_nope_head_dim + self.v_head_dim))

    def _project(self, heads: Tensor) -> Tensor:
        if self._group is None:
            return self.o_proj(heads.flatten(-2))
        projection = plain_sublayer(self, "o_proj", nn.Linear)
        out = F.linear(heads.flatten(-2), projection.weight)
        dist.all_reduce(out, group=self._group)
        return out if projection.bias is None else out.add_(projection.bias)  # once, and not on each rank


def _attend_decodes(
    q: Tensor, slots: Tensor, cache: LatentCache, decode: DecodeMetadata, absorbed: tuple[Tensor, Tensor], scale: float
) -> Tensor:
    """q is [T, N, dn + dr]. In absorbed form, the few queries move into latent space, and the many keys stay there."""
    w_uk_t, w_uv = absorbed
    if decode._token_of_row is not None:
        q = q[decode._token_of_row.flatten()]
    q_nope, q_rope = q.tensor_split([w_uk_t.shape[1]], 2)
    q_latent = torch.bmm(q_nope.transpose(0, 1), w_uk_t).transpose(0, 1)
    by_request = len(decode.seq_lens), len(q) // len(decode.seq_lens)
    latents, _ = mla_decode(
        q_latent.unflatten(0, by_request), q_rope.unflatten(0, by_request), cache.latent, cache.rope,
        decode.block_table, decode.seq_lens, scale, latent_scales=cache.scales,
    )  # fmt: skip
    out = torch.bmm(latents.flatten(0, 1).transpose(0, 1), w_uv).transpose(0, 1)
    if decode._row_of_token is None:
        return out
    return out[decode._row_of_token].masked_fill_(slots[:, None, None] < 0, 0)


def _attend_prefills(
    q: Tensor,
    slots: Tensor,
    cache: LatentCache,
    prefill: PrefillMetadata,
    expand: Callable[[Tensor], Tensor],
    scale: float,
) -> Tensor:
    """In expanded form, which takes a third of the arithmetic for each pair of query and key."""

    def attend(key_slots: Tensor, key_starts: Tensor | None) -> tuple[Tensor, Tensor]:
        latents, k_rope = cache._read(key_slots)
        return mla_prefill(q, expand(latents), k_rope, prefill.query_start_loc, key_starts, float(scale))

    # New tokens too are read back from the cache, so that FP8 rounds alike however the prefill is chunked.
    out, lse = attend(slots, None)
    if (context := prefill.chunked_context) is not None:
        if len(context.seq_tot) > 1:
            out = widen(out)  # rounding after every chunk would add up
        for chunk_slots, key_starts in zip(context._slots.split(context.seq_tot), context.cu_seq_lens, strict=True):
            out, lse = merge_attention(out, lse, *attend(chunk_slots, key_starts))
    return out.to(q.dtype)


def _normalized(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    return norm(x.to(norm.weight.dtype))  # the dtypes differ under autocast
