"""SonicMoE, through its entry for routing that is given."""

from collections.abc import Callable

import torch
from sonicmoe import moe_general_routing_inputs
from sonicmoe.enums import ActivationType
from torch import Tensor

from ep_moe.bench.cases import Inputs

INTERLEAVED = True


def experts(inputs: Inputs) -> Callable[[], Tensor]:
    x, gate_up, down, ids, weights = inputs
    tokens = torch.arange(len(x), device=x.device, dtype=torch.int32).repeat_interleave(ids.shape[1])
    chosen, stream = ids.flatten().int(), torch.cuda.current_stream().cuda_stream
    return lambda: moe_general_routing_inputs(
        x, weights.flatten(), tokens, chosen, gate_up.permute(1, 2, 0), None, down.permute(1, 2, 0), None,
        len(down), stream, ActivationType.SWIGLU, is_inference_mode_enabled=not x.requires_grad,
    )[0]  # fmt: skip
