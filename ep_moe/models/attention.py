"""The Engine's attention layers, behind one protocol: grouped-query attention, and adapters for `ep_moe.attention`.

T tokens of a step, H hidden size. A new kind of attention is one more class with the members of `CachedAttention`.
"""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ep_moe._utils.checks import check_range
from ep_moe.attention import KDA, MLA, BatchMetadata, KDAState, LatentCache, SparseMLA
from ep_moe.attention.rope import magnitude, turns_per_position
from ep_moe.kernels.attention.gqa.one_token import store_and_attend, suits_one_token
from ep_moe.kernels.attention.gqa.paged import MAX_GROUP, MAX_HEAD_DIM, Context, gqa_decode, gqa_prefill
from ep_moe.kernels.attention.gqa.store import Preparation, store_keys
from ep_moe.kernels.dense.sigmoid_gates import gate_heads
from ep_moe.models.layers import Linear
from ep_moe.models.settings import rope_of, rotary_dim_of

_MLA_PROJECTIONS = "q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"  # kv_b_proj is absorbed


class CacheSpec(NamedTuple):
    num_blocks: int
    block_size: int
    num_states: int  # in a recurrent layer
    factory: dict[str, Any]  # the device and the dtype
    window_blocks: int | None = None  # if given, what a layer with a window has in place of num_blocks


@dataclass
class StepContext:
    """What all layers share in one forward pass."""

    metadata: BatchMetadata
    state_slots: Tensor  # [requests]: where a recurrent layer keeps each request's state, and -1 for padding
    selection: Tensor | None = None  # of the latest indexer, for the sparse layers that have none
    caches: dict[int | None, Tensor] = field(default_factory=dict)  # the latest by window, for layers that have none


class CachedAttention(Protocol):
    is_recurrent: bool  # its cache holds a state for each request, in place of blocks of tokens

    def new_cache(self, spec: CacheSpec) -> Any:
        """A tensor, or an object whose attributes hold tensors. Their first axis counts the blocks or the states."""

    def step(self, x: Tensor, cache: Any, step_context: StepContext) -> Tensor:
        """Add the tokens x [T, H] to the cache, and return their output [T, H]. It must not wait for the GPU."""


class GQA(nn.Module):
    """Grouped-query attention over a paged KV cache, with the sizes and the RoPE of a transformers config.

    `bias` gives all four projections a bias, and `qkv_bias` all but the output's. `qk_norm` normalises queries and
    keys by "head", or "joint"ly over all heads. `clip` then bounds q, k and v. `window` is a sliding window.
    `zero_centred` norms multiply by 1 + weight. `partial_rope` applies the config's partial_rotary_factor. If `gated`,
    q_proj also gives each head a vector whose sigmoid multiplies that head's output. `sinks` are learnt scores,
    one for each head, that take part in the softmax but have no value. `v_norm` normalises each head's values.
    `projections` may be "qk", where k_proj gives the values too, or "q", where the layer has no cache of its own and
    reads that of the last layer with the same window.
    """

    is_recurrent = False

    def __init__(
        self,
        config: Any,
        *,
        scale: float | None = None,
        bias: bool = False,
        qkv_bias: bool = False,
        qk_norm: Literal["head", "joint"] | None = None,
        clip: float | None = None,
        window: int | None = None,
        zero_centred: bool = False,
        partial_rope: bool = False,
        gated: bool = False,
        sinks: bool = False,
        v_norm: bool = False,
        projections: Literal["qkv", "qk", "q"] = "qkv",
    ) -> None:
        super().__init__()
        num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
        self.rope, self.eps = rope_of(config, interleaved=False, partial=partial_rope), config.rms_norm_eps
        check_range("head_dim", head_dim, 2, MAX_HEAD_DIM)
        check_range("num_key_value_heads", num_kv_heads, 1, num_heads, "num_attention_heads")
        if head_dim % 2:
            raise ValueError(f"head_dim is {head_dim}, expected an even number: RoPE turns pairs")
        if num_heads % num_kv_heads or num_heads > MAX_GROUP * num_kv_heads:
            raise ValueError(f"num_attention_heads is {num_heads}, expected 1 to {MAX_GROUP} times {num_kv_heads}")
        if window is not None:
            check_range("sliding_window", window, 1)
        self.num_kv_heads, self.head_dim, self.window = num_kv_heads, head_dim, window
        self.rotary_dim = rotary_dim_of(config, head_dim) if partial_rope else head_dim
        self.zero_centred, self.gated, self.v_norm, self.projections = zero_centred, gated, v_norm, projections
        self.scale = head_dim**-0.5 if scale is None else float(scale)
        self.clip = None if clip is None else float(clip)
        if not self.scale > 0:
            raise ValueError(f"the attention's scale is {scale}, expected a positive number")

        widths = {f"{part}_proj": (num_heads if part == "q" else num_kv_heads) * head_dim for part in projections}
        self.fused = {"qkv_proj": widths | {"q_proj": (1 + gated) * widths["q_proj"]}}
        self.qkv_proj = Linear(config.hidden_size, sum(self.fused["qkv_proj"].values()), bias or qkv_bias)
        self.o_proj = Linear(widths["q_proj"], config.hidden_size, bias)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(head_dim if qk_norm == "head" else widths[name]) if qk_norm and name in widths else None
            for name in ("q_proj", "k_proj")
        )
        self.sinks = nn.Parameter(torch.empty(num_heads)) if sinks else None

    def new_cache(self, spec: CacheSpec) -> Tensor:
        blocks = 0 if self.projections == "q" else (self.window and spec.window_blocks) or spec.num_blocks
        return torch.empty(blocks, 2, self.num_kv_heads, spec.block_size, self.head_dim, **spec.factory)

    def turns(self, device: torch.device) -> Tensor:
        """RoPE's frequencies."""
        return turns_per_position(self.rope, self.rotary_dim, device)

    def step(self, x: Tensor, cache: Tensor, step_context: StepContext) -> Tensor:
        return self.attend(self.qkv_proj(x), cache, step_context)

    def attend(self, qkv: Tensor, cache: Tensor, step_context: StepContext) -> Tensor:
        """`step`, from the output of `qkv_proj`."""
        metadata, positions = step_context.metadata, step_context.metadata.input_positions
        if self.window is not None and metadata._window is not None:
            metadata = metadata._window
        q_norm, k_norm = (None if norm is None else norm.weight for norm in (self.q_norm, self.k_norm))
        how = Preparation(
            q_norm, k_norm, self.eps, self.clip, self.turns(qkv.device), magnitude(self.rope), self.zero_centred,
            self.gated, self.v_norm, len(self.projections),
        )  # fmt: skip
        if self.projections == "q":
            cache = step_context.caches[self.window]
        step_context.caches[self.window] = cache
        if (decode := metadata.decode) is not None and metadata.prefill is None and suits_one_token(qkv, cache, how):
            out = store_and_attend(qkv, metadata.slot_mapping, positions, how, self._context(cache, decode))
        else:
            out = self._attend_batch(store_keys(cache, qkv, metadata.slot_mapping, positions, how), cache, metadata)
        if self.gated:
            gate_heads(out, qkv)
        return self.o_proj(out.flatten(1))

    def _attend_batch(self, queries: Tensor, cache: Tensor, metadata: BatchMetadata) -> Tensor:
        out = torch.zeros_like(queries) if metadata._is_padded else torch.empty_like(queries)
        split = metadata.num_decode_tokens  # one token for each decode
        if metadata.decode is not None:
            gqa_decode(out[:split], queries[:split], self._context(cache, metadata.decode))
        if (prefill := metadata.prefill) is not None:
            first = 0 if metadata._is_padded else split
            gqa_prefill(out[first:], queries[first:], prefill.query_start_loc, self._context(cache, prefill))
        return out

    def _context(self, cache: Tensor, requests: Any) -> Context:
        return Context(cache, requests.block_table, requests.seq_lens, self.scale, self.window, self.sinks)


class CachedMLA(MLA):
    is_recurrent = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _use_gemv(self, *_MLA_PROJECTIONS)

    def new_cache(self, spec: CacheSpec) -> LatentCache:
        return LatentCache(spec.num_blocks, spec.block_size, self.kv_lora_rank, self.qk_rope_head_dim, **spec.factory)

    def step(self, x: Tensor, cache: LatentCache, step_context: StepContext) -> Tensor:  # type: ignore[override]
        return super().step(x, cache, step_context.metadata)


class CachedSparseMLA(SparseMLA):
    is_recurrent = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        _use_gemv(self, *_MLA_PROJECTIONS)

    def new_cache(self, spec: CacheSpec) -> LatentCache:  # type: ignore[override]
        return super().new_cache(spec.num_blocks, spec.block_size)

    def step(self, x: Tensor, cache: LatentCache, step_context: StepContext) -> Tensor:  # type: ignore[override]
        out, step_context.selection = super().step(x, cache, step_context.metadata, step_context.selection)
        return out


class CachedKDA(KDA):
    is_recurrent = True

    def __init__(self, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.fused = {"conv1d": {f"{part}_conv1d": self.num_heads * self.head_dim for part in "qkv"}}
        _use_gemv(self, "o_proj")  # KDA runs the projections of its input together, in one kernel

    def new_cache(self, spec: CacheSpec) -> KDAState:
        return KDAState(spec.num_states, self.num_heads, self.head_dim, conv_size=self.conv_size, **spec.factory)

    def step(self, x: Tensor, cache: KDAState, step_context: StepContext) -> Tensor:  # type: ignore[override]
        return super().step(x, cache, step_context.metadata, step_context.state_slots)


def _use_gemv(layer: nn.Module, *names: str) -> None:
    """Replace those of the named projections that the layer has by our `Linear`."""
    for name in names:
        if (plain := getattr(layer, name, None)) is not None:
            setattr(layer, name, Linear(plain.in_features, plain.out_features, plain.bias is not None))
