"""The gated MLP of dense layers and shared experts. Its projections stay modules, which PEFT may wrap."""

from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.hf.fusion.forwards import replace_forward
from ep_moe.hf.gates import matching_activation
from ep_moe.hf.stand_ins import can_skip_call, plain_settings, run_probe, stand_in_for
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.dense.gated import gated_activation

_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_PROBE_WIDTH = 64


def fuse_mlp(module: Any) -> bool:
    if dict(module.named_children()).keys() != _PARTS or any(module.act_fn.state_dict()):
        return False
    if (activation := run_probe(_probe, module)) is None:
        return False
    replace_forward(module, _mlp_forward, module.act_fn, activation)
    return True


def _mlp_forward(module: Any, act_fn: nn.Module, activation: Activation, *args: Any, **kwargs: Any) -> Any:
    if module.act_fn is not act_fn or not can_skip_call(act_fn) or kwargs or len(args) != 1:
        return type(module).forward(module, *args, **kwargs)
    gate, up = module.gate_proj(*args), module.up_proj(*args)
    dtype = torch.promote_types(gate.dtype, up.dtype)  # an adapter on one of them may widen it
    return module.down_proj(gated_activation(gate.to(dtype), up.to(dtype), activation))


def _probe(module: nn.Module) -> Activation | None:
    """The input holds the gates and the up values, scaled so that whatever came outside the projections would show."""
    half = _PROBE_WIDTH // 2
    parts = {"gate_proj": lambda x: x[..., :half] / 2, "up_proj": lambda x: x[..., half:] / 2}
    stand_in = stand_in_for(module, torch.ones_like, **parts, down_proj=lambda x: 4 * x).train()

    def gate(pre: Tensor) -> Tensor:
        return stand_in(2 * pre[None])[0] / 4

    return matching_activation(gate, _PROBE_WIDTH, plain_settings(module), gated=True, interleaved=False)
