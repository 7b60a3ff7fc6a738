"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. Its kernels' layout.py describes the tensors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.checks import check_range
from ep_moe.kernels.attention.gdn.decode import gdn_decode
from ep_moe.kernels.attention.gdn.layout import Mixer
from ep_moe.kernels.attention.gdn.prefill import gdn_prefill
from ep_moe.kernels.attention.kda.features import MAX_TAPS
from ep_moe.kernels.attention.kda.packing import MAX_HEAD_DIM, MAX_HEADS, Requests
from ep_moe.models.attention import CacheSpec, StepContext
from ep_moe.models.layers import Linear
from ep_moe.models.settings import require


@dataclass
class DeltaState:
    recurrent: Tensor
    history: Tensor


class GatedDeltaNet(nn.Module):
    """All projections of the input are one matrix. Qwen3-Next stores its rows `interleaved` by key head."""

    is_recurrent = True

    def __init__(self, config: Any, *, interleaved: bool) -> None:
        super().__init__()
        require("hidden_act", config.hidden_act, "silu")  # it follows the convolution too
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        check_range("linear_num_value_heads", heads, 1, MAX_HEADS)
        if key_heads < 1 or heads % key_heads:
            raise ValueError(f"linear_num_key_heads is {key_heads}, expected a divisor of the {heads} value heads")
        check_range("linear_key_head_dim", key_dim, 1, MAX_HEAD_DIM)
        check_range("linear_value_head_dim", value_dim, 1, MAX_HEAD_DIM)
        check_range("linear_conv_kernel_dim", config.linear_conv_kernel_dim, 2, MAX_TAPS)
        self.state_shape, self.key_heads = (heads, key_dim, value_dim), key_heads
        self.eps, self.interleaved = config.rms_norm_eps, interleaved

        values = heads * value_dim
        channels = 2 * key_heads * key_dim + values
        if interleaved:
            parts = {"in_proj_qkvz": channels + values, "in_proj_ba": 2 * heads}
        else:
            parts = {"in_proj_qkv": channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}
        self.fused = {"in_proj": parts}
        self.in_proj = Linear(config.hidden_size, sum(parts.values()), False)
        self.conv1d = nn.Conv1d(channels, channels, config.linear_conv_kernel_dim, groups=channels, bias=False)
        self.A_log, self.dt_bias = (nn.Parameter(torch.empty(heads)) for _ in range(2))
        self.norm = nn.RMSNorm(value_dim)
        self.out_proj = Linear(values, config.hidden_size, False)

    def new_cache(self, spec: CacheSpec) -> DeltaState:
        (heads, key_dim, value_dim), taps = self.state_shape, self.conv1d.weight.shape[2]
        history = torch.zeros(spec.num_states, taps - 1, heads, 2 * key_dim + value_dim, **spec.factory)
        wide = torch.promote_types(history.dtype, torch.float32)
        return DeltaState(history.new_zeros(spec.num_states, *self.state_shape, dtype=wide), history)

    def step(self, x: Tensor, cache: DeltaState, step_context: StepContext) -> Tensor:
        metadata, slots, states = step_context.metadata, step_context.state_slots, (cache.recurrent, cache.history)
        weights = self.conv1d.weight, self.A_log, self.dt_bias, self.norm.weight
        mixer, projected = Mixer(*weights, self.eps, self.key_heads, self.interleaved), self.in_proj(x).contiguous()
        out = x.new_empty(len(x), self.state_shape[0] * self.state_shape[2])
        done = decodes = metadata.num_decodes
        if decodes:
            gdn_decode(out, *states, projected, mixer, Requests(slots[:decodes], metadata.seq_lens[:decodes]))
        if (prefill := metadata.prefill) is not None:
            done, requests = metadata.num_actual_tokens, Requests(slots[decodes:], metadata.seq_lens[decodes:])
            gdn_prefill(out[decodes:done], *states, projected[decodes:done], mixer, requests, prefill.query_start_loc)
        if done < len(out):
            out[done:] = 0
        return self.out_proj(out)
