"""The feed-forward blocks that all families share. They take tokens [T, H], and have transformers' tensor names."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ep_moe._utils.checks import check_range
from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.experts.gemv import few_experts, few_experts_suit, project
from ep_moe.kernels.routing.topk import choose_experts
from ep_moe.models.settings import activation_of
from ep_moe.moe import Experts
from ep_moe.moe.layer import with_shared


class Linear(nn.Linear):
    def forward(self, x: Tensor, activation: Activation | None = None, wide: bool = False) -> Tensor:
        return project(x, self.weight, self.bias, activation=activation, wide=wide)


class MLP(nn.Module):
    def __init__(self, config: Any, width: int, bias: bool = False) -> None:
        super().__init__()
        self.activation = activation_of(config)
        self.joined = {"gate_up_proj": {"gate_proj": width, "up_proj": width}}
        self.gate_up_proj = Linear(config.hidden_size, 2 * width, bias)
        self.down_proj = Linear(width, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, self.activation))


class Choice(NamedTuple):
    """How a router chooses, in the terms and the order of `choose_experts`."""

    score: str = "softmax"
    normalize: bool = True
    scale: float = 1.0
    num_groups: int = 1
    top_groups: int = 1
    group_voters: int = 2


class Gate(Linear):
    e_score_correction_bias: Tensor | None

    def __init__(self, config: Any, num_experts: int, choice: Choice, selection_bias: bool = False) -> None:
        super().__init__(config.hidden_size, num_experts, False)
        self.top_k, self.choice = config.num_experts_per_tok, choice
        check_range("n_group", choice.num_groups, 1)
        if num_experts % choice.num_groups:
            raise ValueError(f"n_group is {choice.num_groups}, expected a divisor of the {num_experts} experts")
        check_range("topk_group", choice.top_groups, 1, choice.num_groups, "n_group")
        eligible = num_experts // choice.num_groups * choice.top_groups
        check_range("num_experts_per_tok", self.top_k, 1, eligible, "the experts to choose from")
        bias = torch.empty(num_experts, dtype=torch.float32) if selection_bias else None
        self.register_buffer("e_score_correction_bias", bias)

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and ids [T, K]."""
        logits = self(x, wide=True)
        return choose_experts(logits, self.e_score_correction_bias, None, self.top_k, *self.choice, torch.int32)


class SparseMLP(nn.Module):
    def __init__(self, config: Any, gate: Gate, width: int, shared: MLP | None = None) -> None:
        super().__init__()
        self.activation = activation_of(config)
        self.gate, self.shared_experts = gate, shared
        options: dict[str, Any] = {"activation": self.activation.name, "limit": self.activation.limit}
        self.experts = Experts(config.hidden_size, width, gate.out_features, **options)

    def forward(self, x: Tensor, padding: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and the ids [T, K] of the experts that gave it. `padding` [T, 1] stays on this rank."""
        experts = self.experts
        if experts.dispatcher is not None:
            weights, ids = self.gate.choose(x)
            routed = ids if padding is None else ids.masked_fill(padding, -1)
            out, shared = with_shared(experts, self.shared_experts, x, routed, weights)
            return out if shared is None else out.add_(shared), ids
        shared = None if self.shared_experts is None else self.shared_experts(x)
        weights, ids = self.gate.choose(x)
        if type(experts) is Experts and few_experts_suit(x, ids, experts.num_experts):
            return few_experts(x, experts.gate_up_proj, experts.down_proj, ids, weights, self.activation, shared), ids
        out = experts(x, ids, weights)
        return out if shared is None else out.add_(shared), ids
