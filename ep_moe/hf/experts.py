"""Runs the experts of transformers' MoE models on our kernels and our dispatcher.

transformers gives every experts class the same few attributes (`has_gate`, `has_bias`, `is_transposed`,
`is_concatenated`, `_apply_gate`), so one forward function serves all families.

Shapes: T tokens, K experts a token, E experts in the module, H hidden size.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.hf.compat import GATE_METHOD, gate_of, post_expert_norm
from ep_moe.hf.gates import fusable_activation
from ep_moe.moe.expert_parallel import LocalExperts, expert_parallel_forward

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "is_concatenated", GATE_METHOD)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The weighted sum [T, H] of each token's experts, for hidden_states [T, H] and their routing [T, K].

    It follows the module's `dispatcher` and `lora` if it has them. Ids that are out of range are skipped.
    """
    first_name, down_name, transposed = matrix_layout(module)
    # Not get_parameter: FSDP and parametrizations put plain tensors in a parameter's place.
    first, down = getattr(module, first_name), getattr(module, down_name)
    _check_dtype(module, first_name, first)
    if transposed:
        first, down = first.transpose(1, 2), down.transpose(1, 2)
    first_bias = getattr(module, f"{first_name}_bias") if module.has_bias else None
    down_bias = module.down_proj_bias if module.has_bias else None
    lora = getattr(module, "lora", None)
    fusable = fusable_activation(module, width=first.shape[1])

    def norm(rows: Tensor, ids: Tensor) -> Tensor:
        return post_expert_norm(module, rows.to(hidden_states.dtype), ids)

    post_norm = norm if getattr(module, "has_post_expert_norm", False) else None
    activation = gate_of(module) if fusable is None else fusable
    experts = LocalExperts(first, down, first_bias, down_bias, activation, lora, post_norm)
    # Some families keep their experts in another precision than the residual stream. Autocast picks its own.
    x = hidden_states
    if isinstance(x, Tensor) and x.is_floating_point() and not torch.is_autocast_enabled(x.device.type):
        x = x.to(first.dtype)
    out = expert_parallel_forward(experts, getattr(module, "dispatcher", None), x, top_k_index, top_k_weights)
    return out.to(hidden_states.dtype)


def use_our_kernels(module: Any) -> None:
    """Make `experts_forward` the module's forward, whatever `experts_implementation` says. Ours stay as they are."""
    if not hasattr(module, "dispatcher"):
        module.dispatcher = None
        module.forward = functools.partial(experts_forward, module)


def matrix_layout(module: nn.Module) -> tuple[str, str, bool]:
    """The names of the two matrices, and whether they are stored as [E, in, out]. Our `Experts` have the defaults."""
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    return first, "down_proj", getattr(module, "is_transposed", False)


def is_experts(module: nn.Module) -> bool:
    """Whether `module` is a set of experts that uses transformers' experts interface."""
    return all(hasattr(module, name) for name in _INTERFACE)


def per_expert_tensors(module: nn.Module) -> list[str]:
    """The names of the tensors in `module` whose first axis is the expert, as `named_parameters` spells them.

    A name has a dot where the tensor belongs to a child, such as a norm with one weight vector per expert.
    Raises ValueError for experts that cannot be split: quantised, already distributed, or with unknown state.
    """
    owner = type(module).__name__
    tensors: dict[str, Tensor] = {**dict(module.named_parameters()), **dict(module.named_buffers())}
    *names, transposed = matrix_layout(module)
    if module.has_bias:
        names += [f"{name}_bias" for name in names]
    for name in names:
        if name not in tensors:
            raise ValueError(f"{owner} has no parameter {name!r}: quantised or wrapped experts are not supported")
        _check_dtype(module, name, tensors[name])
        if type(tensors[name]) not in (nn.Parameter, Tensor):
            raise ValueError(
                f"{owner}.{name} is a {type(tensors[name]).__name__}, expected a plain tensor: "
                "quantised or already distributed experts cannot be split"
            )

    down = tensors["down_proj"]
    experts, hidden = down.shape[0], down.shape[2 if transposed else 1]
    for name, tensor in tensors.items():
        # The activation is never told which expert a row belongs to, so its state is the same for all.
        if name in names or name.startswith("act_fn."):
            continue
        in_norm = name.startswith("post_expert_norm.")
        if name.startswith("lora.") or (in_norm and tensor.shape == (experts, hidden)):
            names.append(name)
        elif experts in tensor.shape and not (in_norm and tensor.shape == (hidden,)):
            raise ValueError(
                f"{owner}.{name} has shape {tuple(tensor.shape)}, which looks like state for each of the "
                f"{experts} experts, and ep_moe does not know how to apply or split it"
            )
    return names


def _check_dtype(module: nn.Module, name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        raise ValueError(
            f"{type(module).__name__}.{name} has dtype {tensor.dtype}, expected bfloat16, float16 or float32: "
            "quantised experts are not supported"
        )
