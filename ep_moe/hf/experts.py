"""Runs the experts of transformers' MoE models on our kernels.

transformers gives every experts class the same few attributes (`has_gate`, `has_bias`, `is_transposed`,
`is_concatenated`, `_apply_gate`), so one forward function serves all families.

Shapes: T tokens, K experts a token, E experts in the module, H hidden size.
"""

import math

import torch
from torch import Tensor, nn

from ep_moe.hf.compat import GATE_METHOD, gate_of, post_expert_norm
from ep_moe.hf.gates import fusable_activation
from ep_moe.kernels import fused_experts, unfused_experts
from ep_moe.parallel.dispatch.types import Dispatched, bytes_for_pair

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "is_concatenated", GATE_METHOD)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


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
    names = [_first_projection(module), "down_proj"]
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
    experts, hidden = down.shape[0], down.shape[2 if module.is_transposed else 1]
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


def experts_forward(
    module: nn.Module,
    hidden: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    max_pairs: int | None = None,
    expected_pairs: int | None = None,
) -> Tensor:
    """The weighted sum [T, H] of each token's experts in `module`, for hidden [T, H] and routing [T, K].

    E comes from the weights' shape, and ids outside [0, E) are skipped. `max_pairs` and `expected_pairs` are as in
    `fused_experts`.
    """
    pairs = max_pairs, expected_pairs
    if not getattr(module, "has_post_expert_norm", False):
        return _weighted_experts(module, hidden, top_k_index, top_k_weights, *pairs)

    # The norm comes before the routing weight and needs each row's expert: run every pair as a token of its own.
    tokens, top_k = top_k_index.shape
    ids = top_k_index.reshape(-1)
    unit = top_k_weights.new_ones(tokens * top_k, 1)
    rows = _weighted_experts(module, hidden.repeat_interleave(top_k, dim=0), ids[:, None], unit, *pairs)
    skipped = (ids < 0) | (ids >= _tensor(module, "down_proj").shape[0])
    # Skipped rows are zero, where a norm may have no finite gradient.
    rows = rows.masked_fill(skipped[:, None], 1.0)
    rows = post_expert_norm(module, rows, ids.masked_fill(skipped, 0))
    weights = top_k_weights.reshape(-1).masked_fill(skipped, 0.0)
    return (rows * weights[:, None]).unflatten(0, (tokens, top_k)).sum(dim=1).to(hidden.dtype)


def serve(module: nn.Module, here: Dispatched) -> Tensor:
    """`experts_forward` on the tokens that a dispatch has delivered."""
    first, x = _tensor(module, _first_projection(module)), here.dequantized()
    outputs = first.shape[2 if module.is_transposed else 1]
    plain = getattr(module, "lora", None) is None and not getattr(module, "has_post_expert_norm", False)
    fused = plain and fusable_activation(module, outputs) is not None
    most, expected = here.pairs(bytes_for_pair(x.shape[1], outputs // 2, first.itemsize) if fused else math.inf)
    return experts_forward(module, x, here.ids, here.weights, max_pairs=most, expected_pairs=expected)


def _weighted_experts(
    module: nn.Module, hidden: Tensor, ids: Tensor, weights: Tensor, max_pairs: int | None, expected_pairs: int | None
) -> Tensor:
    name = _first_projection(module)
    first, down = _tensor(module, name), _tensor(module, "down_proj")
    _check_dtype(module, name, first)
    if module.is_transposed:
        first, down = first.transpose(1, 2), down.transpose(1, 2)
    first_bias = _tensor(module, f"{name}_bias") if module.has_bias else None
    down_bias = _tensor(module, "down_proj_bias") if module.has_bias else None

    # Some families keep their experts in another precision than the residual stream. Autocast picks its own.
    x = hidden if torch.is_autocast_enabled(hidden.device.type) else hidden.to(first.dtype)
    if (lora := getattr(module, "lora", None)) is not None:
        out = lora(x, first, down, ids, weights, gate_of(module), first_bias, down_bias, max_pairs)
    elif (activation := fusable_activation(module, width=first.shape[1])) is None:
        out = unfused_experts(
            x,
            first,
            down,
            ids,
            weights,
            gate=gate_of(module),
            gate_up_bias=first_bias,
            down_bias=down_bias,
            max_pairs=max_pairs,
        )
    else:
        out = fused_experts(
            x,
            first,
            down,
            ids,
            weights,
            activation=activation.name,
            limit=activation.limit,
            interleaved=activation.interleaved,
            gate_up_bias=first_bias,
            down_bias=down_bias,
            max_pairs=max_pairs,
            expected_pairs=expected_pairs,
        )
    return out.to(hidden.dtype)


def _first_projection(module: nn.Module) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _tensor(module: nn.Module, name: str) -> Tensor:
    # Not get_parameter: FSDP and parametrizations put plain tensors in a parameter's place.
    return getattr(module, name)


def _check_dtype(module: nn.Module, name: str, tensor: Tensor) -> None:
    if tensor.dtype not in _DTYPES:
        raise ValueError(
            f"{type(module).__name__}.{name} has dtype {tensor.dtype}, expected bfloat16, float16 or float32: "
            "quantised experts are not supported"
        )
