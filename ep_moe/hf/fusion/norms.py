"""RMSNorm, and the decoder layer whose residual addition joins the norm after it."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ep_moe._utils.torch_compat import own_tensors
from ep_moe.hf.compat import own_forward
from ep_moe.hf.fusion.forwards import fused_forward_of, replace_forward
from ep_moe.hf.stand_ins import agree, can_skip_call, normal, random_like, run_probe, stand_in_for
from ep_moe.kernels.dense.rms_norm import MAX_WIDTH, add_rms_norm

FUSED_LAYER = "residual with RMSNorm"  # as `fused_parts` names it
_LAYER_PARTS = "input_layernorm", "self_attn", "post_attention_layernorm"
_ATTENTION_NEEDS = {"attention_mask", "position_embeddings"}


class Norm(NamedTuple):
    eps_name: str  # the attribute is read at each call
    offset: float  # Gemma's and Qwen3-Next's gain is 1 + weight


def fuse_norm(module: Any) -> bool:
    parameters, buffers = own_tensors(module)
    if list(parameters) != ["weight"] or buffers or any(module.children()) or module.weight is None:
        return False
    if module.weight.ndim != 1 or len(module.weight) > MAX_WIDTH or (norm := run_probe(_probe_norm, module)) is None:
        return False
    replace_forward(module, _norm_forward, norm)
    return True


def norm_of(module: Any) -> Norm | None:
    """If the module is a fused norm whose call may be skipped, because nothing else happens in it."""
    fused = fused_forward_of(module)
    return fused.settings[0] if fused and fused.ours is _norm_forward and can_skip_call(module) else None


def suits_norm(module: Any, x: Tensor) -> bool:
    """With mixed dtypes, families differ in the result's."""
    weight = module.weight
    return type(x) is Tensor and x.dtype == weight.dtype and x.device == weight.device and x.shape[-1:] == weight.shape


def _norm_forward(module: Any, norm: Norm, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 or not suits_norm(module, args[0]):
        return type(module).forward(module, *args, **kwargs)
    return _add_and_norm(module, norm, args[0], None, 1.0)[0]


def _add_and_norm(module: Any, norm: Norm, x: Tensor, update: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    return add_rms_norm(x, update, scale, module.weight, norm.offset, float(getattr(module, norm.eps_name)))


def _probe_norm(module: nn.Module) -> Norm | None:
    stand_in = stand_in_for(module, random_like).train()
    # Rows from far below eps to where any clamp would act.
    x = normal(2, 4, len(stand_in.weight), std=torch.logspace(-5, 5, 8).view(2, 4, 1))
    theirs = stand_in(x)
    half = stand_in_for(module, lambda tensor: torch.ones(tensor.shape, dtype=torch.bfloat16))
    if half(x.bfloat16()).dtype != torch.bfloat16:
        return None
    names = [name for name, value in vars(module).items() if type(value) is float and "eps" in name]
    for norm in (Norm(name, offset) for name in names for offset in (0.0, 1.0)):
        if agree([theirs], _add_and_norm(stand_in, norm, x, None, 1.0)[:1], [x, stand_in.weight]):
            return norm
    return None


class _Layer(NamedTuple):
    mlp_name: str
    dropped: frozenset[str]  # the layer's arguments that do not reach its attention


def fuse_layer(module: Any) -> bool:
    """For x + attention(norm(x)), and the same again with the MLP. Call it after `fuse_norm` on its children."""
    children = dict(module.named_children())
    others = [name for name in children if name not in _LAYER_PARTS]
    if len(children) != 4 or len(others) != 1 or norm_of(module.post_attention_layernorm) is None:
        return False
    probes = (run_probe(_probe_layer, module, others[0], in_tuple) for in_tuple in (False, True))
    if (layer := next(filter(None, probes), None)) is None:
        return False
    replace_forward(module, _layer_forward, layer)
    return True


def _layer_forward(module: Any, layer: _Layer, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or not kwargs.keys() >= _ATTENTION_NEEDS:
        return own_forward(type(module))(module, *args, **kwargs)
    x, second, scale = args[0], module.post_attention_layernorm, float(vars(module).get("residual_multiplier", 1))
    passed = {name: value for name, value in kwargs.items() if name not in layer.dropped}
    update = module.self_attn(hidden_states=module.input_layernorm(x), **passed)[0]
    if (norm := norm_of(second)) and suits_norm(second, x) and (update.dtype, update.shape) == (x.dtype, x.shape):
        normed, x = _add_and_norm(second, norm, x, update, scale)
    else:
        x = torch.add(x, update, alpha=scale)
        normed = second(x)
    update = getattr(module, layer.mlp_name)(normed)
    return torch.add(x, update[0] if isinstance(update, tuple) else update, alpha=scale)


def _probe_layer(module: nn.Module, mlp_name: str, in_tuple: bool) -> _Layer | None:
    """With simple functions for its four parts, and a mark for each argument, to see where that goes."""
    _, _, *parameters = inspect.signature(type(module).forward).parameters.values()
    marks = {parameter.name: object() for parameter in parameters}  # that of **kwargs stands for any other
    received: dict[str, object] = {}

    def attention(hidden_states: Tensor, **kwargs: object) -> tuple[Tensor, None]:
        received.update(kwargs)
        return hidden_states.roll(1, 1).sin(), None

    def mlp(x: Tensor) -> Any:
        return (x.cos(), None) if in_tuple else x.cos()

    parts = dict(zip((*_LAYER_PARTS, mlp_name), (nn.Tanh(), attention, nn.Softsign(), mlp), strict=True))
    stand_in, x = stand_in_for(module, random_like, **parts).train(), normal(2, 8, 8, std=torch.logspace(-2, 5, 8))
    theirs = own_forward(type(module))(stand_in, x, **marks)
    layer = _Layer(mlp_name, frozenset(marks.keys() - received.keys()))
    if not isinstance(theirs, Tensor) or not received.items() <= marks.items() or parameters[-1].name in layer.dropped:
        return None
    ours = _layer_forward(stand_in, layer, x, **marks)
    return layer if marks.keys() >= _ATTENTION_NEEDS and agree([theirs - x, theirs], [ours - x, ours], [x]) else None
