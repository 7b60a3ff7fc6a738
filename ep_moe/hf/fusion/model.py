"""Fuses what it can of the transformers models in a module tree, and reports what that was."""

from collections import Counter
from typing import Any

from torch import nn

from ep_moe.hf.compat import is_model
from ep_moe.hf.documents import BY_DOCUMENT
from ep_moe.hf.fusion.attention import fuse_attention
from ep_moe.hf.fusion.loss import fuse_loss
from ep_moe.hf.fusion.mlp import fuse_mlp
from ep_moe.hf.fusion.norms import FUSED_LAYER, fuse_layer, fuse_norm
from ep_moe.hf.fusion.recurrent import fuse_recurrent_layers
from ep_moe.hf.fusion.rope import fuse_rope
from ep_moe.hf.fusion.router import plan_for
from ep_moe.moe.module_state import own_state, state_of, states_in


def fuse_model(model: nn.Module) -> None:
    """Call it after `watch_routers`, and before FSDP2 changes the modules' classes."""
    probed: dict[Any, bool] = {}
    for module in reversed(list(model.modules())):  # children first
        is_stock = type(module).forward.__module__.startswith("transformers.models.")
        if is_stock and not state_of(module).fused and (parts := _fuse(module, probed)):
            own_state(module).fused = parts


def fused_parts(model: nn.Module) -> dict[str, int]:
    """What `fuse=True` has replaced in the model: how many modules of each kind."""
    return dict(Counter(part for state in states_in(model) for part in state.fused))


def _fuse(module: Any, probed: dict[Any, bool]) -> list[str]:
    if is_model(module):
        attention = hasattr(module, "lm_head") and fuse_attention(module)
        parts = ["attention without a mask"] * attention + ["loss"] * fuse_loss(module)
        return parts + [BY_DOCUMENT] * fuse_recurrent_layers(module)
    if state_of(module).tracker is not None:  # hf/routers.py has wrapped its forward, and reads this mark
        return ["router"] if plan_for(module) else []
    if "forward" in vars(module):  # the experts, or another library's patch
        return []
    for part, fuse in (("RMSNorm", fuse_norm), ("gated MLP", fuse_mlp), (FUSED_LAYER, fuse_layer)):
        if fuse(module):
            return [part]
    return [rope] if (rope := fuse_rope(module, probed)) else []
