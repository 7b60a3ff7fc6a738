"""Model FLOP utilisation: the matrix products that a step needs, over what its GPUs could do in that time.

Recomputation, padding, recurrent layers' state and the logits of tokens that are no targets do not count.
"""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.hf.documents import transformers_model
from ep_moe.moe.module_state import state_of
from ep_moe.sharding.split import find_experts

# Dense bf16, from the makers' data sheets. The first pattern that matches the card's name counts.
_PEAK_TFLOPS = {
    r"H100 PCIe": 756, r"H[12]00 NVL": 835, r"H[128]00\b": 989, r"\bB200\b": 2250, r"A[18]00\b": 312, r"L40S": 362,
    r"MI300X": 1307,
}  # fmt: skip


def peak_flops(device: torch.device) -> float | None:
    """A second, in bf16. None for the CPU, and for a card that is not listed."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * peak for pattern, peak in _PEAK_TFLOPS.items() if re.search(pattern, name)), None)


class ModelFlops:
    """A matrix costs 2 operations a value in forward, 2 for its input's gradient, and 2 more if it trains."""

    def __init__(self, model: nn.Module) -> None:
        inner = transformers_model(model)
        decoder, config = inner.get_decoder(), inner.config.get_text_config()
        stacks = list(find_experts(decoder).values())
        self._by_pair = sum(map(_expert_cost, stacks)) / len(stacks)
        others = {p for m in decoder.modules() if not isinstance(m, nn.Embedding) for p in m.parameters(recurse=False)}
        others -= {p for module in stacks for p in module.parameters()}
        self._by_token = sum(_cost(parameter) for parameter in others if parameter.ndim == 2)
        self._by_target = _cost(inner.get_output_embeddings().weight)
        self._by_key = _attention_costs(config)

    def of_attention(self, positions: Tensor) -> Tensor:
        """For the tokens at these positions in their documents."""
        costs = ((positions + 1).clamp(max=window).sum() * cost for window, cost in self._by_key.items())
        return sum(costs, positions.new_zeros(()))

    def of_weights(self, tokens: float, targets: float, pairs: float) -> float:
        """`pairs` are those of all layers."""
        return tokens * self._by_token + targets * self._by_target + pairs * self._by_pair


def _cost(matrix: Tensor) -> int:
    return (6 if matrix.requires_grad else 4) * matrix.numel()


def _expert_cost(experts: nn.Module) -> int:
    plain = sum(_cost(p) // len(p) for p in experts.parameters() if p.ndim == 3 and p.is_floating_point())
    packed = state_of(experts).packing.items()
    return plain + sum(4 * getattr(experts, name).shape[1] * packing.inputs for name, packing in packed)


def _head_widths(config: Any) -> int:
    """A key's and a value's together."""
    if getattr(config, "kv_lora_rank", None):
        return config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
    return 2 * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _attention_costs(config: Any) -> Counter[int]:
    """The cost of a key, summed over the layers that see at most so many. Layers may differ, as Gemma 4's heads do."""
    costs, whole = Counter[int](), 2**31
    kinds = getattr(config, "layer_types", None) or ["sliding"] * config.num_hidden_layers
    for kind, layer in zip(kinds, config.per_layer_config, strict=False):
        if re.search("sliding|full", kind):
            window = getattr(layer, "sliding_window", None) if "sliding" in kind else None
            costs[window or whole] += 6 * layer.num_attention_heads * _head_widths(layer)
    return costs
