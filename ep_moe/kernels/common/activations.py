"""The activations that run in GEMM epilogues, with their gradients and their PyTorch reference."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.checks import check_choice

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gpt_oss", "relu2")

_GPT_OSS_ALPHA = tl.constexpr(1.702)


@dataclass(frozen=True)
class Activation:
    """What turns pre-activations [..., 2F] (or [..., F] if ungated) into activations [..., F].

    `limit` caps the gate from above and the up value on both sides. `interleaved` means that gate and up alternate,
    where otherwise all gates come first.
    """

    name: str
    limit: float | None = None
    interleaved: bool = False

    def __post_init__(self) -> None:
        check_choice("activation", self.name, ACTIVATIONS)
        if self.limit is not None and not self.limit > 0:
            raise ValueError(f"limit is {self.limit}, expected a positive number or None")
        if not self.gated and (self.limit is not None or self.interleaved):
            raise ValueError(f"activation {self.name!r} has no gate, so it takes neither limit nor interleaved")

    @property
    def gated(self) -> bool:
        return self.name != "relu2"

    @property
    def inputs(self) -> int:
        """Pre-activations per activation."""
        return 2 if self.gated else 1

    def split(self, pre: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the gate and up values."""
        half = pre.shape[-1] // 2
        return (pre[..., ::2], pre[..., 1::2]) if self.interleaved else (pre[..., :half], pre[..., half:])

    def __call__(self, pre: Tensor) -> Tensor:
        if not self.gated:
            return F.relu(pre).square()
        gate, up = self.split(pre)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        if self.name == "gpt_oss":
            return gate * torch.sigmoid(_GPT_OSS_ALPHA.value * gate) * (up + 1)
        if self.name == "silu":
            return F.silu(gate) * up
        return F.gelu(gate, approximate="tanh" if self.name == "gelu_tanh" else "none") * up

    def with_gradient(self, pre: Tensor, d_out: Tensor) -> tuple[Tensor, Tensor]:
        """The activations, and the gradient of `pre`. Written out, as autograd is off inside an operator."""
        if not self.gated:
            return self(pre), 2 * F.relu(pre) * d_out
        gate, up = self.split(pre)
        limit = torch.inf if self.limit is None else self.limit
        d_pre = torch.empty_like(pre)
        d_gate, d_up = self.split(d_pre)
        capped, factor = gate.clamp(max=limit), up.clamp(-limit, limit) + (self.name == "gpt_oss")
        if self.name.startswith("gelu"):
            form = "tanh" if self.name == "gelu_tanh" else "none"
            value = F.gelu(capped, approximate=form)
            d_capped = torch.ops.aten.gelu_backward(d_out * factor, capped, approximate=form)
        else:
            alpha = _GPT_OSS_ALPHA.value if self.name == "gpt_oss" else 1.0
            value = capped * torch.sigmoid(alpha * capped)
            d_capped = torch.ops.aten.silu_backward(d_out * factor, alpha * capped)
        d_gate.copy_(d_capped.masked_fill(gate > limit, 0))
        d_up.copy_((d_out * value).masked_fill(up.abs() > limit, 0))
        return value * factor, d_pre


@triton.jit
def _sigmoid_in_ptx(x):
    """As accurate as `tl.sigmoid`, but zero below 2⁻¹²⁶, which takes four instructions in place of ten."""
    code: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 1.0; rcp.approx.ftz.f32 $0, $0;"
    return tl.inline_asm_elementwise(code, "=f,f", [x * -1.4426950408889634], tl.float32, is_pure=True, pack=1)


@triton.jit
def _gate_function(gate, NAME: tl.constexpr, PTX: tl.constexpr):
    """The function's value and slope. The compiler drops the slope where it is unused."""
    if NAME == "relu2":
        positive = tl.where(gate < 0, 0.0, gate)
        value, slope = positive * positive, 2 * positive
    elif NAME == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        value, slope = gate * cdf, cdf + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    else:  # gate · sigmoid(inner), where gate_d_inner is gate times the slope of inner
        if NAME == "gelu_tanh":
            cube = 0.044715 * gate * gate * gate
            inner, gate_d_inner = 1.5957691216057308 * (gate + cube), 1.5957691216057308 * (gate + 3 * cube)
        else:
            inner = gate * _GPT_OSS_ALPHA if NAME == "gpt_oss" else gate
            gate_d_inner = inner
        sigmoid = _sigmoid_in_ptx(inner) if PTX else tl.sigmoid(inner)
        value, slope = gate * sigmoid, sigmoid + gate_d_inner * sigmoid * (1 - sigmoid)
    return value, slope


@triton.jit
def mark_capped(gate, up, limit):
    """Make clamped values infinite. Rounded to 16 bits they could fall back inside the limit, and get a gradient."""
    if limit is not None:
        gate = tl.where(gate > limit, float("inf"), gate)
        up = tl.where(up > limit, float("inf"), tl.where(up < -limit, -float("inf"), up))
    return gate, up


@triton.jit
def activate(gate, up, limit, NAME: tl.constexpr, PTX: tl.constexpr = False):
    """The activation, and its slopes by gate and by up. An ungated one ignores `up`."""
    if limit is not None:
        gate_capped, up_capped = gate > limit, tl.abs(up) > limit
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.clamp(up, -limit, limit, tl.PropagateNan.ALL)
    value, slope = _gate_function(gate, NAME, PTX)
    by_up = value
    if NAME != "relu2":
        if NAME == "gpt_oss":
            up += 1
        value, slope = value * up, slope * up
    if limit is not None:
        slope, by_up = tl.where(gate_capped, 0.0, slope), tl.where(up_capped, 0.0, by_up)
    return value, slope, by_up
