"""Kimi Delta Attention, with the parameter names of transformers' GLM-5.3-Flash and Kimi Linear.

N heads of width D, H hidden size.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils import checks
from ep_moe._utils.modules import plain_sublayer
from ep_moe._utils.tensors import autocast_dtype, needs_grad
from ep_moe._utils.torch_compat import has_hooks
from ep_moe.attention.metadata import BatchMetadata
from ep_moe.kernels.attention.kda.decode import kda_decode
from ep_moe.kernels.attention.kda.features import MAX_TAPS
from ep_moe.kernels.attention.kda.packing import MAX_HEAD_DIM, MAX_HEADS
from ep_moe.kernels.attention.kda.prefill import kda_prefill
from ep_moe.kernels.attention.kda.project import MOST_TOKENS, project_together


class KDAState:
    """One layer's recurrent state, for each of `num_slots` requests.

    `recurrent` is fp32 [slots, N, D key, D value]. `conv` [slots, conv_size - 1, 3·N·D] holds the last rows of q, k
    and v before the convolution, oldest first, in `dtype`.
    """

    def __init__(
        self,
        num_slots: int,
        num_heads: int,
        head_dim: int,
        *,
        conv_size: int = 4,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        checks.check_range("num_slots", num_slots, 1)
        _check_sizes(num_heads, head_dim, conv_size)
        self.conv = torch.zeros(num_slots, conv_size - 1, 3 * num_heads * head_dim, device=device, dtype=dtype)
        checks.check_float("the state", self.conv)
        self.recurrent = self.conv.new_zeros(num_slots, num_heads, head_dim, head_dim, dtype=_wide(self.conv.dtype))


class KDA(nn.Module):
    """`kda.step(x, state, metadata, state_slots)` serves a batch, and `kda(x)` takes whole sequences. No backward.

    The log-decay lies between `lower_bound` and 0 (GLM-5.3-Flash), or has no bound if that is None (Kimi Linear).
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        *,
        lower_bound: float | None,
        conv_size: int = 4,
        eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.check_range("hidden_size", hidden_size, 1)
        _check_sizes(num_heads, head_dim, conv_size)
        if lower_bound is not None and not -math.inf < lower_bound < 0:
            raise ValueError(f"lower_bound is {lower_bound!r}, expected a negative number or None")
        self.hidden_size, self.num_heads, self.head_dim, self.conv_size = hidden_size, num_heads, head_dim, conv_size
        self.lower_bound = None if lower_bound is None else float(lower_bound)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        channels = num_heads * head_dim
        self.q_proj = nn.Linear(hidden_size, channels, False, **factory)
        self.k_proj = nn.Linear(hidden_size, channels, False, **factory)
        self.v_proj = nn.Linear(hidden_size, channels, False, **factory)
        self.conv1d = nn.Conv1d(
            3 * channels, 3 * channels, conv_size, groups=3 * channels, bias=False, device=device, dtype=_wide(dtype)
        )
        self.forget_gate = _ForgetGate(hidden_size, num_heads, head_dim, lower_bound is not None, **factory)
        self.b_proj = nn.Linear(hidden_size, num_heads, False, **factory)
        self.g_a_proj = nn.Linear(hidden_size, head_dim, False, **factory)
        self.g_b_proj = nn.Linear(head_dim, channels, False, **factory)
        self.o_norm = nn.RMSNorm(head_dim, eps, **factory)
        self.o_proj = nn.Linear(channels, hidden_size, False, **factory)

    def forward(self, x: Tensor) -> Tensor:
        """Each sequence of x [B, T, H], from a zero state."""
        checks.check_shape("x", x, "batch", "tokens", self.hidden_size)
        batch, tokens, _ = x.shape
        (weights, eps), projections = self._mixing_weights(x), self._project(x.flatten(0, 1))
        out = torch.empty_like(projections[0])
        if len(out):
            sizes = batch, self.num_heads, self.head_dim
            state = KDAState(*sizes, conv_size=self.conv_size, device=x.device, dtype=out.dtype)
            index = torch.arange(batch + 1, dtype=torch.int32, device=x.device)
            requests = index[:-1], index.new_full((batch,), tokens), index * tokens
            kda_prefill(out, state.recurrent, state.conv, projections, weights, *requests, self.lower_bound, eps)
        return self.o_proj(out).view(x.shape)

    def step(self, x: Tensor, state: KDAState, metadata: BatchMetadata, state_slots: Tensor) -> Tensor:
        """Continue each request with its packed tokens in x [T, H], and update its slot of `state` in place.

        `state_slots` [requests] names a different slot for each request, and -1 for padding. A request with no earlier
        tokens starts from zeros, whatever its slot holds. A slot out of range gives NaN for its request on a GPU, and
        raises on the CPU.
        """
        self._check_step(x, state, metadata, state_slots)
        (weights, eps), projections = self._mixing_weights(x), self._project(x)
        out, slots, seq_lens = torch.empty_like(projections[0]), state_slots.contiguous(), metadata.seq_lens
        if state.conv.dtype != out.dtype:
            raise ValueError(f"state has dtype {state.conv.dtype}, expected {out.dtype}, in which the layer computes")
        states, options = (state.recurrent, state.conv), (self.lower_bound, eps)
        done = decodes = metadata.num_decodes
        if decodes:
            kda_decode(out, *states, projections, weights, slots[:decodes], seq_lens[:decodes], *options)
        if metadata.prefill is not None:
            done = metadata.num_actual_tokens
            rows = [tensor[decodes:done] for tensor in projections]
            requests = slots[decodes:], seq_lens[decodes:], metadata.prefill.query_start_loc
            kda_prefill(out[decodes:done], *states, rows, weights, *requests, *options)
        if done < len(out):
            out[done:] = 0
        return self.o_proj(out)

    def _check_step(self, x: Tensor, state: KDAState, metadata: BatchMetadata, state_slots: Tensor) -> None:
        heads, width = self.num_heads, self.head_dim
        checks.check_shape("x", x, metadata.num_input_tokens, self.hidden_size)
        checks.check_shape("state.recurrent", state.recurrent, "slots", heads, width, width)
        checks.check_shape("state.conv", state.conv, len(state.recurrent), self.conv_size - 1, 3 * heads * width)
        checks.check_dtype("state.recurrent", state.recurrent, (_wide(state.conv.dtype),))
        if not (state.recurrent.is_contiguous() and state.conv.is_contiguous()):
            raise ValueError("state has gaps or is transposed, expected contiguous tensors")
        checks.check_shape("state_slots", state_slots, len(metadata.seq_lens))
        checks.check_dtype("state_slots", state_slots, checks.INDEX_DTYPES)
        checks.check_operands(
            x=x, state=state.recurrent, conv=state.conv, metadata=metadata.seq_lens, state_slots=state_slots
        )
        if metadata.num_decode_tokens != metadata.num_decodes:
            raise ValueError(
                f"metadata has {metadata.num_decode_tokens} tokens for {metadata.num_decodes} decodes, expected one "
                "each: a state cannot take back speculative tokens"
            )

    def _mixing_weights(self, x: Tensor) -> tuple[list[Tensor], float]:
        if needs_grad(x, *self.parameters()):
            raise RuntimeError("KDA has no backward: call it under torch.no_grad() or torch.inference_mode()")
        conv, norm = plain_sublayer(self, "conv1d", nn.Conv1d), plain_sublayer(self, "o_norm", nn.RMSNorm)
        weights = {
            "conv1d": conv.weight,
            "A_log": self.forget_gate.A_log,
            "dt_bias": self.forget_gate.dt_bias,
            "o_norm": norm.weight,
        }
        checks.check_operands(x=x, **weights)
        return [weight.contiguous() for weight in weights.values()], norm.eps

    def _project(self, x: Tensor) -> list[Tensor]:
        """q, k, v, f, z and b."""
        gate = self.forget_gate
        # The narrow layers go first. At the end of the launch, their few programs would leave most of the GPU idle.
        layers = gate.f_a_proj, self.g_a_proj, self.b_proj, self.q_proj, self.k_proj, self.v_proj
        f, z, b, q, k, v = _apply_each(layers, [x] * len(layers))
        f, z = _apply_each((gate.f_b_proj, self.g_b_proj), [f, z])
        return [tensor.contiguous() for tensor in (q, k, v, f, z, b)]


class _ForgetGate(nn.Module):
    def __init__(self, hidden_size: int, num_heads: int, head_dim: int, bounded: bool, **factory: Any) -> None:
        super().__init__()
        self.f_a_proj = nn.Linear(hidden_size, head_dim, False, **factory)
        self.f_b_proj = nn.Linear(head_dim, num_heads * head_dim, False, **factory)
        factory["dtype"] = _wide(factory["dtype"])
        self.dt_bias = nn.Parameter(torch.zeros(num_heads * head_dim, **factory))
        self.A_log = nn.Parameter(torch.zeros((num_heads,) if bounded else (1, 1, num_heads, 1), **factory))


def _wide(dtype: torch.dtype | None) -> torch.dtype:
    return torch.promote_types(dtype or torch.get_default_dtype(), torch.float32)


def _check_sizes(num_heads: int, head_dim: int, conv_size: int) -> None:
    checks.check_range("num_heads", num_heads, 1, MAX_HEADS)
    checks.check_range("head_dim", head_dim, 1, MAX_HEAD_DIM)
    checks.check_range("conv_size", conv_size, 2, MAX_TAPS)


def _apply_each(layers: tuple[nn.Linear, ...], inputs: list[Tensor]) -> list[Tensor]:
    x = inputs[0]
    few = 0 < len(x) <= MOST_TOKENS and x.itemsize == 2 and autocast_dtype(x) == x.dtype
    if few and not torch.compiler.is_compiling() and all(map(_is_bare, layers, inputs)):
        return project_together(inputs, [layer.weight for layer in layers])
    return [layer(each) for layer, each in zip(layers, inputs, strict=True)]


def _is_bare(layer: nn.Module, x: Tensor) -> bool:
    """Whether the layer does no more than multiply x by its weight: no quantisation, adapter, bias or hook."""
    if type(layer) is not nn.Linear or has_hooks(layer) or "forward" in vars(layer):
        return False
    weight = layer.weight
    fits = (weight.dtype, weight.device, weight.shape[1]) == (x.dtype, x.device, x.shape[1])
    return fits and layer.bias is None and type(weight) is nn.Parameter
