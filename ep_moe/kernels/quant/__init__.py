"""Quantised weights that stay packed in memory, and the operators that multiply by them."""

from ep_moe.kernels.quant.encoders import encode_fp8, encode_nf4, encode_q8_0
from ep_moe.kernels.quant.operators import quantized_experts, quantized_linear
from ep_moe.kernels.quant.weight import QuantizedWeight

__all__ = ["QuantizedWeight", "encode_fp8", "encode_nf4", "encode_q8_0", "quantized_experts", "quantized_linear"]
