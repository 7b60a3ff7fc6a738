"""`quantized_experts` beside bf16 `fused_experts`, each checked against an fp32 loop over its own weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_moe.bench import measure
from ep_moe.bench.cases import Inputs, Shape, Workload, random_inputs
from ep_moe.bench.experts import experts_loop
from ep_moe.kernels import fused_experts
from ep_moe.kernels.quant import QuantizedWeight, encode_fp8, encode_nf4, encode_q8_0, quantized_experts
from ep_moe.kernels.quant.operators import takes_fp8_activations

ROW_MULTIPLES = {"FP8": 1, "Q8_0": 32, "Q4_K": 256, "Q6_K": 256, "MXFP4": 32, "NVFP4": 32, "INT4": 32, "NF4": 64}


@dataclass
class Result:
    format: str
    us: float
    bf16_us: float
    fp8_activations: bool
    error: float


def run_shape(
    shape: Shape, token_counts: Sequence[int], formats: Sequence[str], device: torch.device
) -> Iterator[tuple[int, Result]]:
    dense = random_inputs(shape, Workload(max(token_counts)), device)
    for format in formats:
        packed = random_weight(format, dense.gate_up_proj), random_weight(format, dense.down_proj)
        decoded = packed[0].dequantize(torch.bfloat16), packed[1].dequantize(torch.bfloat16)
        for tokens in token_counts:
            inputs = Inputs(dense.x[:tokens], *decoded, dense.ids[:tokens], dense.weights[:tokens])
            yield tokens, _run_case(inputs, *packed)


def _run_case(inputs: Inputs, gate_up: QuantizedWeight, down: QuantizedWeight) -> Result:
    x, _, _, ids, weights = inputs
    calls: list[Callable[[], Tensor]] = [
        partial(quantized_experts, x, gate_up, down, ids, weights),
        partial(fused_experts, *inputs),
    ]
    ours, bf16 = map(measure.graphed, calls) if Workload(len(x)).decoding else calls
    wide = x.float(), gate_up.dequantize(), down.dequantize(), ids, weights
    expected = experts_loop(*wide)
    measure.checked_error("bf16", [bf16()], [expected])
    rounds = takes_fp8_activations(x, gate_up, down, ids.numel())
    error = measure.checked_error(down.format, [ours()], [_loop_in_fp8(*wide) if rounds else expected])
    # In both orders, as the card slows when it heats.
    times = [measure.microseconds(call, milliseconds=50) for call in (bf16, ours, ours, bf16)]
    return Result(down.format, (times[1] + times[2]) / 2, (times[0] + times[3]) / 2, rounds, error)


def random_weight(format: str, like: Tensor) -> QuantizedWeight:
    """`like` encoded, or, where we have no encoder, random blocks of about its spread."""
    if format == "FP8":
        return QuantizedWeight.stack([QuantizedWeight.from_fp8(*encode_fp8(matrix)) for matrix in like])
    if format == "Q8_0":
        return QuantizedWeight.from_gguf(torch.stack([encode_q8_0(matrix) for matrix in like]), format)
    if format == "NF4":
        return encode_nf4(like)
    experts, rows, columns = like.shape
    size, generator = {"Q4_K": 144, "Q6_K": 210}.get(format, 16), torch.Generator(like.device).manual_seed(rows)
    grid = experts, rows, columns // ROW_MULTIPLES[format]
    blocks = like.new_empty(*grid, size, dtype=torch.uint8).random_(generator=generator)
    if format == "NVFP4":
        scales = like.new_empty(experts, rows, columns // 16).uniform_(100, 300, generator=generator)
        of_matrix = like.new_full((experts,), columns**-0.5 / 600)
        return QuantizedWeight.from_nvfp4(blocks.flatten(2), scales.to(torch.float8_e4m3fn), of_matrix)
    if format in ("MXFP4", "INT4"):
        scales = like.new_empty(grid).uniform_(0.1 * columns**-0.5, 0.3 * columns**-0.5, generator=generator)
        if format == "INT4":
            return QuantizedWeight.from_int4(blocks.flatten(2).view(torch.int32), scales, like.shape)
        return QuantizedWeight.from_mxfp4(blocks, (scales.log2().ceil() + 127).to(torch.uint8))
    halves = blocks.view(torch.float16)
    if format == "Q4_K":
        halves[..., 0], halves[..., 1] = columns**-0.5 / 260, 7.5 * columns**-0.5 / 260
    else:
        halves[..., -1] = columns**-0.5 / 1370
    return QuantizedWeight.from_gguf(blocks.flatten(2), format)


def _loop_in_fp8(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    def rounded(rows: Tensor) -> Tensor:
        return QuantizedWeight.from_fp8(*encode_fp8(rows, (1, 128)), (1, 128)).dequantize()

    x, out = rounded(x), torch.zeros_like(x)
    for expert in ids.unique().tolist():
        token, slot = torch.where(ids == expert)
        gate, up = F.linear(x[token], gate_up_proj[expert]).chunk(2, 1)
        out.index_add_(0, token, F.linear(rounded(F.silu(gate) * up), down_proj[expert]) * weights[token, slot, None])
    return out
