"""vLLM's Triton MoE, with the tile table that it finds for the card."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from vllm.model_executor.layers.fused_moe import fused_experts

from ep_moe.bench.cases import Inputs

INTERLEAVED = False


def experts(inputs: Inputs) -> Callable[[], Tensor]:
    x, gate_up, down, ids, weights = inputs
    return partial(fused_experts, x, gate_up, down, weights, ids.int())
