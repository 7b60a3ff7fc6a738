"""The activation of a dense gated MLP, between cuBLAS's GEMMs. gate and up [..., F] -> [..., F].

One launch forward and one backward, which recomputes the activation from the two inputs, so that it is not saved.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils.tensors import cdiv, next_power_of_2, widen
from ep_moe.kernels.common.activations import Activation, activate
from ep_moe.kernels.common.ops import custom_op
from ep_moe.kernels.common.runtime import launch, use_kernel


def gated_activation(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    """`gate` and `up` have one shape and dtype."""
    if use_kernel(gate):
        return _forward(gate, up, activation.name, activation.limit)
    return activation(widen(torch.cat([gate, up], -1))).to(gate.dtype)


def _launch(gate: Tensor, up: Tensor, out: Tensor, gradients: tuple, name: str, limit: float | None) -> None:
    width = gate.shape[-1]
    if gate.numel():
        block = min(next_power_of_2(width), 1024)
        programs = gate.numel() // width * cdiv(width, block)
        operands = gate.contiguous(), up.contiguous(), out, *gradients
        launch(_gated_kernel, programs, gate, *operands, limit, NAME=name, WIDTH=width, BLOCK=block)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.settings = inputs[2:]
    ctx.save_for_backward(*inputs[:2])


def _backward(ctx: Any, d_out: Tensor) -> tuple:
    arguments: tuple = d_out, *ctx.saved_tensors, *ctx.settings
    return *_gradients(*arguments), None, None


@custom_op("gated_activation", lambda gate, *_: gate.new_empty(gate.shape), _backward, _save)
def _forward(gate: Tensor, up: Tensor, name: str, limit: float | None) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch(gate, up, out, (None, None), name, limit)
    return out


def _empty_gradients(d_out: Tensor, *unused: Any) -> tuple[Tensor, Tensor]:
    return d_out.new_empty(d_out.shape), d_out.new_empty(d_out.shape)


@custom_op("gated_activation_backward", _empty_gradients)
def _gradients(d_out: Tensor, gate: Tensor, up: Tensor, name: str, limit: float | None) -> tuple[Tensor, Tensor]:
    gradients = _empty_gradients(d_out)
    _launch(gate, up, d_out.contiguous(), gradients, name, limit)
    return gradients


@triton.jit
def _gated_kernel(gate, up, out, d_gate, d_up, limit, NAME: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Fills `out`, or with `d_gate` reads it as the output's gradient."""
    blocks = tl.cdiv(WIDTH, BLOCK)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    place, inside = (tl.program_id(0) // blocks).to(tl.int64) * WIDTH + column, column < WIDTH
    gates, ups = tl.load(gate + place, inside).to(tl.float32), tl.load(up + place, inside).to(tl.float32)
    value, by_gate, by_up = activate(gates, ups, limit, NAME)
    if d_gate is None:
        tl.store(out + place, value, inside)
    else:
        grad = tl.load(out + place, inside).to(tl.float32)
        tl.store(d_gate + place, grad * by_gate, inside)
        tl.store(d_up + place, grad * by_up, inside)
