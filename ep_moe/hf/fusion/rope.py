"""RoPE in a family's attention module, with the norms of the queries' and the keys' heads before it.

The module's own `forward` still runs, since families differ in all the rest of it. It sees our function under the name
`apply_rotary_pos_emb`, and, where a probe shows that their results go nowhere else, norms that do nothing.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe._utils.functions import home_of, with_globals
from ep_moe.hf.fusion.forwards import replace_forward
from ep_moe.hf.fusion.norms import norm_of, suits_norm
from ep_moe.hf.stand_ins import agree, normal, plain_settings, random_like, run_probe, stand_in_for
from ep_moe.kernels.dense.rope import MAX_HEAD_DIM, norm_and_rope

_ROPE = "apply_rotary_pos_emb"


def fuse_rope(module: Any, probed: dict[Any, bool]) -> str | None:
    """Return what it fused. Call it after `fuse_norm`. `probed` keeps what is known of the model's other layers."""
    forward = inspect.unwrap(type(module).forward)
    if _ROPE not in forward.__code__.co_names or not isinstance(width := getattr(module, "head_dim", None), int):
        return None
    rope = forward.__globals__.get(_ROPE)
    if not (_half(rope, width, width) or _half(rope, width, width // 2)):
        return None
    norms = [getattr(module, name, None) for name in ("q_norm", "k_norm")]
    takes_norms = all(norm is not None and norm_of(norm) and norm.weight.shape == (width,) for norm in norms)
    if takes_norms:
        key = type(module), *(setting for setting in plain_settings(module) if setting[0] != "layer_idx")
        if key not in probed:
            probed[key] = bool(run_probe(_norms_go_only_into_rope, module))
        takes_norms = probed[key]
    replace_forward(module, _attention_forward, takes_norms)
    return "RoPE with the norms of q and k" if takes_norms else "RoPE"


def _attention_forward(module: Any, takes_norms: bool, *args: Any, **kwargs: Any) -> Any:
    takes_norms = takes_norms and kwargs.get("position_embeddings") is not None
    return _forward_with(module, _norm_and_rope, takes_norms and all(map(norm_of, _norms(module))), {}, args, kwargs)


def _norms(module: Any) -> tuple[Any, Any]:
    return module.q_norm, module.k_norm


@torch.compiler.disable  # it would look the function's globals up in their module
def _forward_with(module: Any, ours: Callable, takes_norms: bool, names: dict, args: tuple, kwargs: dict) -> Any:
    """Run the module's forward with these global `names`, and with `ours(theirs, norms, ...)` as its RoPE."""
    forward, view = type(module).forward, module
    theirs = names.get(_ROPE) or inspect.unwrap(forward).__globals__[_ROPE]
    waiting = [_norms(module)] if takes_norms else []
    if takes_norms:
        view = object.__new__(type(module))
        vars(view).update(vars(module), q_norm=_unchanged, k_norm=_unchanged)

    def rope(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, waiting.pop() if waiting else None, *args, **kwargs)

    result = with_globals(forward, names | {_ROPE: rope})(view, *args, **kwargs)
    if waiting:
        raise RuntimeError(f"{type(module).__name__} skipped RoPE, and with it the fused norms: pass fuse=False")
    return result


def _unchanged(x: Tensor) -> Tensor:
    return x


def _norm_and_rope(theirs: Callable, norms: Any, *args: Any, **kwargs: Any) -> Any:
    """Their arguments are q [B, N, S, D], k [B, G, S, D], cos and sin."""
    half = None if kwargs or len(args) != 4 else _half_for(theirs, *args)
    if not half:
        return _unfused(theirs, norms, *args, **kwargs)
    q, k, cos, sin = args[0].transpose(1, 2), args[1].transpose(1, 2), *args[2:]
    settings: tuple = ()
    if norms is not None:
        plans = [(plan.offset, float(getattr(norm, plan.eps_name))) for norm in norms if (plan := norm_of(norm))]
        if plans[0] == plans[1] and suits_norm(norms[0], q) and suits_norm(norms[1], k):
            settings = (norms[0].weight, norms[1].weight), *plans[0]
        else:
            return _unfused(theirs, norms, *args)
    return tuple(x.transpose(1, 2) for x in norm_and_rope(q, k, cos, sin, half, *settings))


def _unfused(theirs: Callable, norms: Any, *args: Any, **kwargs: Any) -> Any:
    if norms is not None:
        args = *(norm(x) for norm, x in zip(norms, args, strict=False)), *args[2:]
    return theirs(*args, **kwargs)


def _half_for(theirs: Callable, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> int | None:
    if not (q.ndim == k.ndim == 4 and cos.ndim == 3 and q.dtype == k.dtype == cos.dtype == sin.dtype):
        return None
    batch, _, length, width = q.shape
    fits = (k.shape[0], *k.shape[2:]) == (batch, length, width) and cos.shape == sin.shape and cos.device == q.device
    fits = fits and len(cos) in (1, batch) and cos.shape[1] == length and not (cos.requires_grad or sin.requires_grad)
    return _half(theirs, width, cos.shape[2]) if fits else None


@functools.lru_cache(1024)
def _half(rope: Callable, width: int, table_width: int) -> int | None:
    """The `half` with which our RoPE equals this one, for heads and tables of these widths."""

    def probe() -> int | None:
        q, k, (cos, sin) = normal(2, 5, 4, width), normal(2, 5, 2, width), normal(2, 2, 5, table_width).detach()
        theirs = [x.transpose(1, 2) for x in rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)]
        halves = [
            half for half in (table_width // 2, table_width) if table_width in (half, 2 * half) and 2 * half <= width
        ]
        return next((half for half in halves if agree(theirs, norm_and_rope(q, k, cos, sin, half), [q, k])), None)

    # A function that the user has put in its place may depend on more than its arguments.
    home = home_of(inspect.unwrap(rope)) or "transformers."
    return run_probe(probe) if width <= MAX_HEAD_DIM and home.startswith("transformers.") else None


def _norms_go_only_into_rope(module: Any) -> bool:
    """With simple functions in place of RoPE and of the attention itself."""

    def attention(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return (q * k.roll(1, 2).mean(1, keepdim=True) + v.mean(1, keepdim=True)).transpose(1, 2), None

    names = {
        _ROPE: lambda q, k, cos, sin: (q.sin(), k.cos()),
        "ALL_ATTENTION_FUNCTIONS": SimpleNamespace(get_interface=lambda *args: attention),
    }
    stand_in, x = stand_in_for(module, random_like).eval(), normal(2, 3, module.config.hidden_size)
    call = {"hidden_states": x, "position_embeddings": (None, None), "attention_mask": None}
    theirs, ours = (_forward_with(stand_in, _unfused, takes, names, (), call)[:1] for takes in (False, True))
    return agree(theirs, ours, [x, stand_in.q_norm.weight, stand_in.k_norm.weight])
