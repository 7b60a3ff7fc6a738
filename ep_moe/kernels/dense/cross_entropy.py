"""A language model's head and its cross-entropy, without the logits of all tokens.

hidden [T, H], weight [V, H], targets [T] -> losses [T]. The rows that have a target go through cuBLAS in chunks, and
one kernel turns a chunk's logits into their losses and, in place, their gradient. Where the losses' own gradients can
only scale the result, forward computes the gradients too, and the logits are never computed twice.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe._utils import checks
from ep_moe._utils.tensors import aligned_parts, autocast, cdiv, needs_grad, next_power_of_2, widen
from ep_moe.kernels.common.ops import contiguous, custom_op
from ep_moe.kernels.common.runtime import launch, use_kernel
from ep_moe.kernels.dense.cast import scaled
from ep_moe.kernels.dense.linear import linear_into
from ep_moe.kernels.dense.logprobs import exact_logprobs

IGNORE_INDEX = -100

_CHUNK_BYTES = 5 * 2**28  # of logits. With fewer rows, adding to the weight's gradient would be bound by memory.
_MIN_CHUNK_ROWS = 256
_GAIN = 2.0**14  # of the logits' gradient, so that fp16 keeps small probabilities


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    reduction: str = "none",
    exact: bool = False,
) -> Tensor:
    """The fp32 cross-entropy [T] of the logits `scale · (hidden @ weight.T + bias)`, and 0 where the target is -100.

    `softcap` turns each logit z into `softcap · tanh(z / softcap)`. `reduction="sum"` returns the losses' sum, which
    spares a head that trains one GEMM in four. With `exact`, the losses have the bits of an exact Engine's.
    """
    if not exact:
        hidden, weight, bias = autocast(hidden), autocast(weight), autocast(bias)
    checks.check_shape("hidden", hidden, "tokens", "hidden")
    checks.check_float("hidden", hidden)
    checks.check_shape("weight", weight, "vocabulary", hidden.shape[1])
    checks.check_range("the number of rows in weight", weight.shape[0], 1, 2**30)
    checks.check_shape("targets", targets, hidden.shape[0])
    checks.check_dtype("targets", targets, checks.INDEX_DTYPES)
    if bias is not None:
        checks.check_shape("bias", bias, weight.shape[0])
    checks.check_same_dtype(hidden=hidden, weight=weight, bias=bias)
    checks.check_operands(hidden=hidden, weight=weight, targets=targets, bias=bias)
    checks.check_choice("reduction", reduction, ("none", "sum"))
    if not math.isfinite(scale):
        raise ValueError(f"scale is {scale}, expected a finite number")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap is {softcap}, expected a positive number or None")
    if exact and not (bias is None and softcap is None and scale > 0):
        raise ValueError("exact takes neither bias nor softcap, and needs a positive scale")
    wanted, summed = [needs_grad(tensor) for tensor in (hidden, weight, bias)], reduction == "sum"
    early = wanted if summed or not any(wanted[1:]) else [False] * 3
    softcap = None if softcap is None else float(softcap)
    return _forward(hidden, weight, bias, targets, None, float(scale), softcap, exact, early, summed)[0]


def _empty_results(hidden: Tensor, weight: Tensor, *arguments: Any) -> list[Tensor]:
    *_, wanted, summed = arguments
    shapes = [() if summed else hidden.shape[:1]]
    shapes += [
        shape for shape, want in zip((hidden.shape, weight.shape, weight.shape[:1]), wanted, strict=True) if want
    ]
    return [hidden.new_empty(shape, dtype=torch.promote_types(hidden.dtype, torch.float32)) for shape in shapes]


def _save(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    hidden, weight, bias, targets, _, ctx.scale, ctx.softcap, _, ctx.early, ctx.summed = inputs
    ctx.dtype = hidden.dtype
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(targets, *(output[1:] if any(ctx.early) else (hidden, weight, bias)))


def _backward(ctx: Any, d_losses: Tensor | None, *unused: None) -> tuple:
    if d_losses is None:
        return (None,) * 10
    targets, *saved = ctx.saved_tensors
    real = targets != IGNORE_INDEX
    # A mean over no targets divides by zero, and must still leave gradients of zero.
    factor = d_losses.where(real.any(), 0) if ctx.summed else d_losses.where(real, 0)[:, None]
    wanted = ctx.early
    if not any(wanted):
        wanted, by_row = list(ctx.needs_input_grad[:3]), factor.flatten().expand(len(targets))
        factor = torch.cat([by_row.abs(), by_row.new_full((1,), 1e-30)]).max()
        hidden, weight, bias = saved
        settings = ctx.scale, ctx.softcap, False, wanted, False
        saved = _forward(hidden, weight, bias, targets, by_row / factor, *settings)[1:]
    factor, wide = factor * (ctx.scale / _GAIN), iter(saved)
    return *(scaled(next(wide), factor, ctx.dtype) if want else None for want in wanted), *[None] * 7


@custom_op("linear_cross_entropy", _empty_results, _backward, _save)
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    row_factors: Tensor | None,
    scale: float,
    softcap: float | None,
    exact: bool,
    wanted: Sequence[bool],
    summed: bool,
) -> list[Tensor]:
    """The losses, then the `wanted` gradients of hidden, weight and bias: unrounded, and times `_GAIN / scale`.

    They are those of the losses' sum, weighted by `row_factors` [T] of at most 1.
    """
    vocabulary, real = len(weight), targets != IGNORE_INDEX
    in_range = (~real | ((targets >= 0) & (targets < vocabulary))).all()
    checks.check_values(in_range, f"a target is outside the vocabulary of {vocabulary}, and is not {IGNORE_INDEX}")
    # Counting the targets waits for the GPU, which a CUDA graph cannot.
    captured = hidden.is_cuda and torch.cuda.is_current_stream_capturing()
    rows = torch.arange(len(real), device=real.device) if captured else real.nonzero()[:, 0]

    losses, *grads = _empty_results(hidden, weight, wanted, False)
    found = iter(grads)
    d_hidden, d_weight, d_bias = (next(found) if want else None for want in wanted)
    for total in (losses, d_hidden, d_bias, None if len(rows) else d_weight):
        if total is not None:
            total.zero_()
    stride = cdiv(vocabulary, 64) * 64  # cuBLAS's fast kernels need aligned rows
    chunks = count_chunks(len(rows), stride * hidden.itemsize)
    buffer = hidden.new_empty(cdiv(len(rows), max(chunks, 1)), stride)
    parts = aligned_parts(vocabulary)
    with torch.autocast(hidden.device.type, enabled=False):
        for index, chunk in enumerate(rows.tensor_split(chunks) if chunks else ()):
            x, logits = hidden[chunk], buffer[: len(chunk), :vocabulary]
            if exact:
                linear_into(logits, x, weight)
                logprobs = exact_logprobs(logits, targets[chunk, None].clamp(0, vocabulary - 1), scale)[:, 0]
            else:
                for part in parts:
                    torch.mm(x, weight[part].T, out=logits[:, part])
            if any(wanted) or not exact:
                _losses_into(losses, logits, bias, chunk, targets, row_factors, scale, softcap, any(wanted))
            if exact:
                losses[chunk] = -logprobs.where(real[chunk], 0)
            if d_hidden is not None:
                d_hidden[chunk] = _sum_of_products(d_hidden.new_empty(x.shape), logits, weight, parts)
            if d_weight is not None:
                for part in parts:
                    _add_product(d_weight[part], min(index, 1), logits[:, part].T, x)
            if d_bias is not None:
                d_bias += logits.sum(0, dtype=d_bias.dtype)
    return [losses.sum() if summed else losses, *grads]


def count_chunks(rows: int, row_bytes: int) -> int:
    return cdiv(rows, max(_CHUNK_BYTES // row_bytes, _MIN_CHUNK_ROWS))


def _sum_of_products(total: Tensor, left: Tensor, right: Tensor, parts: list[slice]) -> Tensor:
    for index, part in enumerate(parts):
        _add_product(total, min(index, 1), left[:, part], right[part])
    return total


def _add_product(total: Tensor, beta: int, left: Tensor, right: Tensor) -> Tensor:
    """total = beta · total + left @ right, without rounding the product to 16 bits."""
    if left.is_cuda and left.dtype != total.dtype:
        return torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    return total.addmm_(widen(left), widen(right), beta=beta)


def _losses_into(
    losses: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    rows: Tensor,
    targets: Tensor,
    row_factors: Tensor | None,
    scale: float,
    softcap: float | None,
    to_gradient: bool,
) -> None:
    """`logits` [R, V] are those of the tokens `rows`. With `to_gradient`, their gradient replaces them.

    Each row has room for a multiple of 8 values.
    """
    if use_kernel(logits):
        block = min(next_power_of_2(logits.shape[1]), 16384 if torch.version.hip else 32768)
        launch(
            _loss_kernel, len(rows), logits,
            logits, logits.stride(0), contiguous(bias), rows, targets.contiguous(), contiguous(row_factors), losses,
            scale, softcap, VOCABULARY=logits.shape[1], GAIN=_GAIN if to_gradient else None, BLOCK=block,
            num_warps=max(block // 1024, min(max(block // 512, 1), 16)),
        )  # fmt: skip
        return
    values, slope = scale * (widen(logits) if bias is None else widen(logits) + bias), _GAIN
    if softcap is not None:
        capped = torch.tanh(values / softcap)
        values, slope = softcap * capped, _GAIN * (1 - capped.square())  # type: ignore[assignment]
    logprobs, chosen = values.log_softmax(1), (torch.arange(len(rows), device=rows.device), targets[rows])
    losses[rows] = -logprobs[chosen]
    if to_gradient:
        errors = logprobs.exp_()
        errors[chosen] -= 1
        logits.copy_(errors.mul_(slope) if row_factors is None else errors.mul_(slope * row_factors[rows, None]))


@triton.jit
def _load_logits(logits, bias, column, in_row, inside, scale, softcap, EVICT: tl.constexpr):
    """The final logits, and the slope of their soft cap. Only those `inside` the vocabulary count."""
    values, slope = tl.load(logits + column, in_row, other=0.0, eviction_policy=EVICT).to(tl.float32), 1.0
    if bias is not None:
        values += tl.load(bias + column, inside, other=0.0).to(tl.float32)
    values *= scale
    if softcap is not None:
        # Near zero, tanh from an exponential would lose its last digits, which the cap then magnifies.
        ratio = values / softcap
        square = ratio * ratio
        series = ratio * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
        capped = tl.where(square < 0.0625, series, 2 * tl.sigmoid(2 * ratio) - 1)
        values, slope = softcap * capped, 1 - capped * capped
    return tl.where(inside, values, -float("inf")), slope


@triton.jit
def _loss_kernel(
    logits, stride, bias, rows, targets, row_factors, losses, scale, softcap,
    VOCABULARY: tl.constexpr, GAIN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    logits += tl.program_id(0).to(tl.int64) * stride
    token = tl.load(rows + tl.program_id(0))
    target = tl.load(targets + token)
    real = (target >= 0) & (target < VOCABULARY)
    chosen, _slope = _load_logits(logits, bias, target, real, real, scale, softcap, "")
    ROW: tl.constexpr = (VOCABULARY + 7) // 8 * 8  # a mask that ends elsewhere would rule out vector loads
    KEEP: tl.constexpr = "evict_first" if GAIN is None else "evict_last"  # in L2, for the second pass
    top, total = -3.0e38, 0.0  # finite, since a whole block may be -inf
    for first in range(0, VOCABULARY, BLOCK):
        column = first + tl.arange(0, BLOCK)
        values = _load_logits(logits, bias, column, column < ROW, column < VOCABULARY, scale, softcap, KEEP)[0]
        new_top = tl.maximum(top, tl.max(values))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
    tl.store(losses + token, top - chosen + tl.log(total), real)
    if GAIN is not None:
        factor = GAIN if row_factors is None else GAIN * tl.load(row_factors + token)
        inverse = 1 / total
        tl.debug_barrier()  # every thread has read the target's logit
        for step in range(tl.cdiv(VOCABULARY, BLOCK)):  # from the end, which is still in L2
            column = (tl.cdiv(VOCABULARY, BLOCK) - 1 - step) * BLOCK + tl.arange(0, BLOCK)
            in_row, inside = column < ROW, column < VOCABULARY
            values, slope = _load_logits(logits, bias, column, in_row, inside, scale, softcap, "evict_first")
            errors = tl.exp(values - top) * inverse - tl.where(column == target, 1.0, 0.0)
            gradient = tl.where(real, errors * slope * factor, 0.0)
            tl.store(logits + column, gradient, in_row, eviction_policy="evict_first")
