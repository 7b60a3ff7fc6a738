"""Grouped-query attention over a paged cache, for the Engine's models.

N query heads, M key and value heads, D = head_dim, H hidden size.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from ep_moe._utils.checks import check_range
from ep_moe.attention.metadata import BatchMetadata
from ep_moe.attention.rope import Rope, magnitude, turns_per_position
from ep_moe.kernels.attention.gqa.decode import gqa_decode
from ep_moe.kernels.attention.gqa.keys import MAX_GROUP, MAX_HEAD_DIM, Context
from ep_moe.kernels.attention.gqa.prefill import gqa_prefill
from ep_moe.kernels.attention.gqa.store import Preparation, store_keys


class GQA(nn.Module):
    """`qk_norm` normalises queries and keys by "head", or "joint"ly over all heads. `clip` then bounds q, k and v."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        rope: Rope,
        scale: float | None = None,
        bias: bool = False,
        qk_norm: Literal["head", "joint"] | None = None,
        eps: float = 1e-6,
        clip: float | None = None,
        window: int | None = None,
    ) -> None:
        super().__init__()
        check_range("head_dim", head_dim, 2, MAX_HEAD_DIM)
        check_range("num_key_value_heads", num_kv_heads, 1, num_heads, "num_attention_heads")
        if head_dim % 2:
            raise ValueError(f"head_dim is {head_dim}, expected an even number: RoPE turns pairs")
        if num_heads % num_kv_heads or num_heads > MAX_GROUP * num_kv_heads:
            raise ValueError(f"num_attention_heads is {num_heads}, expected 1 to {MAX_GROUP} times {num_kv_heads}")
        if window is not None:
            check_range("sliding_window", window, 1)
        self.num_kv_heads, self.head_dim, self.rope, self.eps, self.window = num_kv_heads, head_dim, rope, eps, window
        self.scale = head_dim**-0.5 if scale is None else float(scale)
        self.clip = None if clip is None else float(clip)
        if not self.scale > 0:
            raise ValueError(f"the attention's scale is {scale}, expected a positive number")

        widths = {"q_proj": num_heads * head_dim, "k_proj": num_kv_heads * head_dim, "v_proj": num_kv_heads * head_dim}
        self.joined = {"qkv_proj": widths}  # the matrices that a checkpoint holds apart
        self.qkv_proj = nn.Linear(hidden_size, sum(widths.values()), bias)
        self.o_proj = nn.Linear(widths["q_proj"], hidden_size, bias)
        self.q_norm = self.k_norm = None
        if qk_norm is not None:
            self.q_norm, self.k_norm = (
                nn.RMSNorm(head_dim if qk_norm == "head" else widths[name]) for name in ("q_proj", "k_proj")
            )

    def new_cache(self, num_blocks: int, block_size: int, like: Tensor) -> Tensor:
        return like.new_empty(num_blocks, 2, self.num_kv_heads, block_size, self.head_dim)

    def step(self, x: Tensor, cache: Tensor, metadata: BatchMetadata) -> Tensor:
        """Store the packed tokens x [T, H] in the cache, and attend. Each decode has one token."""
        q_norm, k_norm = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
        turns = turns_per_position(self.rope, self.head_dim, x.device)
        how = Preparation(q_norm, k_norm, self.eps, self.clip, turns, magnitude(self.rope))
        queries = store_keys(cache, self.qkv_proj(x), metadata.slot_mapping, metadata.input_positions, how)
        out, split = torch.empty_like(queries), metadata.num_decode_tokens
        if (decode := metadata.decode) is not None:
            context = Context(cache, decode.block_table, decode.seq_lens, self.scale, self.window)
            gqa_decode(out[:split], queries[:split], context)
        if (prefill := metadata.prefill) is not None:
            context = Context(cache, prefill.block_table, prefill.seq_lens, self.scale, self.window)
            gqa_prefill(out[split:], queries[split:], prefill.query_start_loc, context)
        return self.o_proj(out.flatten(1))
