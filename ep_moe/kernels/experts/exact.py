"""The reference of exact mode's experts, in fp64. It rounds where the kernels do. No backward."""

from collections.abc import Callable

import torch
from torch import Tensor

from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.common.exact import product


@torch.no_grad()
def rows_of_pairs(
    x: Tensor,
    ids: Tensor,
    matrices: Callable[[int], tuple[Tensor, Tensor]],
    num_experts: int,
    biases: tuple[Tensor | None, Tensor | None],
    activation: Activation,
    lora: tuple[Tensor, ...] | None,
    lora_scale: float,
) -> Tensor:
    """Each pair's unweighted result [T·K, H], or zeros for an id out of range. `matrices` gives one expert's two."""

    def project(rows: Tensor, expert: int, stage: int, weight: Tensor) -> Tensor:
        out = product(rows, weight)
        if lora is not None:
            a, b = (factor[expert].to(x.dtype) for factor in lora[2 * stage : 2 * stage + 2])
            out += product((lora_scale * product(rows, a)).to(x.dtype), b)
        return out if (bias := biases[stage]) is None else out + bias[expert].to(x.dtype)

    flat = ids.flatten()
    out = x.new_zeros(len(flat), x.shape[1])
    for expert in flat[(flat >= 0) & (flat < num_experts)].unique().tolist():
        pairs, (gate_up, down) = (flat == expert).nonzero()[:, 0], matrices(expert)
        hidden = activation(project(x[pairs // ids.shape[1]], expert, 0, gate_up)).to(x.dtype)
        out[pairs] = project(hidden, expert, 1, down).to(x.dtype)
    return out
