"""`nn.Linear` and `Experts` on quantised weights that stay packed, for inference."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.quant import QuantizedWeight, quantized_linear
from ep_moe.kernels.quant.operators import check_experts, check_fp8_activations, check_linear
from ep_moe.moe.expert_parallel import LocalExperts, expert_parallel_forward
from ep_moe.moe.lora import LoRA
from ep_moe.parallel import Dispatcher


class _Packed(nn.Module):
    """Holds a weight as buffers of bytes, which follow the module to a device and which no cast touches."""

    values: Tensor
    scales: Tensor

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.format, self.block_size = weight.format, weight.block_size
        self.register_buffer("values", weight.values)
        self.register_buffer("scales", weight.scales)

    @property
    def weight(self) -> QuantizedWeight:
        return QuantizedWeight(self.format, self.values, self.scales, self.block_size)

    def extra_repr(self) -> str:
        return f"{self.format} {list(self.weight.shape)}"


class QuantizedLinear(_Packed):
    """`quantized_linear` with this `weight` [out, in] and `bias`."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None = None, *, fp8_activations: bool = True) -> None:
        check_linear(weight, bias)
        super().__init__(weight)
        self.out_features, self.in_features = weight.shape
        self.bias, self.fp8_activations = _frozen(bias), fp8_activations

    def forward(self, x: Tensor) -> Tensor:
        return quantized_linear(x, self.weight, self.bias, fp8_activations=self.fp8_activations)


class QuantizedExperts(nn.Module):
    """`quantized_experts` with this `gate_up_proj` [E, 2F, H] (gate rows first) and `down_proj` [E, H, F].

    With a `dispatcher`, the weights and biases hold its `local_experts` only, while `num_experts` and the ids are
    global.
    """

    def __init__(
        self,
        gate_up_proj: QuantizedWeight,
        down_proj: QuantizedWeight,
        *,
        activation: str = "silu",
        limit: float | None = None,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        dispatcher: Dispatcher | None = None,
        fp8_activations: bool = True,
    ) -> None:
        super().__init__()
        check_experts(gate_up_proj, down_proj, gate_up_bias, down_bias, Activation(activation, limit))
        check_fp8_activations(fp8_activations)
        _, self.hidden_size, self.intermediate_size = down_proj.shape
        self.gate_up, self.down = _Packed(gate_up_proj), _Packed(down_proj)
        self.gate_up_proj_bias, self.down_proj_bias = _frozen(gate_up_bias), _frozen(down_bias)
        self.activation, self.limit, self.fp8_activations = activation, limit, fp8_activations
        self.dispatcher = dispatcher
        self.lora: LoRA | None = None
        self.interleaved = False  # gate and up rows alternate, as in a gpt-oss that is being trained

    @property
    def gate_up_proj(self) -> QuantizedWeight:
        return self.gate_up.weight

    @property
    def down_proj(self) -> QuantizedWeight:
        return self.down.weight

    @property
    def device(self) -> torch.device:
        return self.down.values.device

    @property
    def num_experts(self) -> int:
        return len(self.down.values) if self.dispatcher is None else self.dispatcher.placement.num_experts

    def forward(
        self, x: Tensor, ids: Tensor, weights: Tensor, *, meanwhile: Callable[[], None] | None = None
    ) -> Tensor:
        """As `Experts.forward`."""
        tensors = self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias
        activation = Activation(self.activation, self.limit, self.interleaved)
        experts = LocalExperts(*tensors, activation, self.lora, fp8_activations=self.fp8_activations)
        return expert_parallel_forward(experts, self.dispatcher, x, ids, weights, meanwhile)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, activation={self.activation!r}"


def _frozen(bias: Tensor | None) -> nn.Parameter | None:
    return None if bias is None else nn.Parameter(bias.detach(), requires_grad=False)
