"""The linear and feed-forward layers that all families share, plain and packed (quantised). They take tokens [T, H].

Tensors have transformers' names. A module's `fused` maps a child to the matrices that a checkpoint may hold apart, with
the rows of each. Loading and weight sync follow from those names alone.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe.kernels.common.activations import Activation
from ep_moe.kernels.dense.sigmoid_gates import gate_rows
from ep_moe.kernels.experts.fused import fused_inference
from ep_moe.kernels.experts.gemv import choose_and_run, project, suits_choosing
from ep_moe.kernels.quant import QuantizedWeight
from ep_moe.kernels.quant.weight_only import multiply
from ep_moe.kernels.routing.topk import choose_experts
from ep_moe.models.settings import activation_of
from ep_moe.moe import Experts
from ep_moe.moe.layer import with_shared
from ep_moe.moe.quantized import QuantizedLinear
from ep_moe.moe.router import RouterConfig


class Linear(nn.Linear):
    """A single token takes a GEMV kernel, with the gated `activation` fused. `wide` gives fp32."""

    def forward(self, x: Tensor, activation: Activation | None = None, wide: bool = False) -> Tensor:
        return project(x, self.weight, self.bias, activation=activation, wide=wide)


class MLP(nn.Module):
    def __init__(self, config: Any, width: int, bias: bool = False) -> None:
        super().__init__()
        self.activation = activation_of(config)
        self.fused = {"gate_up_proj": {"gate_proj": width, "up_proj": width}}
        self.gate_up_proj = Linear(config.hidden_size, 2 * width, bias)
        self.down_proj = Linear(width, config.hidden_size, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, self.activation))


class SigmoidGatedMLP(MLP):
    """A shared expert whose output is scaled, for each token, by the sigmoid of `output_gate`."""

    def __init__(self, config: Any, width: int) -> None:
        super().__init__(config, width)
        self.output_gate = Linear(config.hidden_size, 1, False)

    def forward(self, x: Tensor) -> Tensor:
        out, gate = super().forward(x), self.output_gate
        return gate_rows(out, x, gate.weight) if type(gate) is Linear else out.mul_(gate(x).sigmoid_())


class Gate(Linear):
    """The router."""

    e_score_correction_bias: Tensor | None

    def __init__(
        self, config: Any, num_experts: int, router: RouterConfig, selection_bias: bool = False, bias: bool = False
    ) -> None:
        super().__init__(config.hidden_size, num_experts, bias)
        self.top_k, self.router = config.num_experts_per_tok, router
        router.check(num_experts, self.top_k, names=("num_experts_per_tok", "n_group", "topk_group"))
        correction = torch.empty(num_experts, dtype=torch.float32) if selection_bias else None
        self.register_buffer("e_score_correction_bias", correction)

    def choose(self, x: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Weights and ids [T, K]. The caller may already have the fp32 `logits` of x."""
        logits = self(x, wide=True) if logits is None else logits
        return choose_experts(logits, self.e_score_correction_bias, None, self.top_k, *self.router, torch.int32)


class SparseMLP(nn.Module):
    """The MoE block: a router, routed experts of `width`, and perhaps a shared expert.

    The routed experts may have a `bias`, and an `activation` that is not the config's. `transposed` says that
    transformers holds their matrices as [E, in, out], with gate and up interleaved. Loading undoes both.
    """

    def __init__(
        self,
        config: Any,
        gate: Gate,
        width: int,
        shared: MLP | None = None,
        *,
        activation: Activation | None = None,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.activation, self.transposed = activation or activation_of(config), transposed
        self.gate, self.shared_experts = gate, shared
        options: dict[str, Any] = {"activation": self.activation.name, "limit": self.activation.limit, "bias": bias}
        self.experts = Experts(config.hidden_size, width, gate.out_features, **options)

    def forward(self, x: Tensor, padding: Tensor | None = None, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The output, and the ids [T, K] of the experts that gave it. `padding` [T, 1] goes to none of them."""
        experts = self.experts
        if experts.dispatcher is not None:
            weights, ids = self.gate.choose(x, logits)
            out, shared = with_shared(experts, self.shared_experts, x, without_padding(ids, padding), weights)
            return out if shared is None else out.add_(shared), ids
        shared = None if self.shared_experts is None else self.shared_experts(x)
        if logits is not None and padding is None and self._chooses_in_gemv(logits):
            router = self.gate.router
            choice = logits, self.gate.top_k, router.score, router.normalize, router.scale
            return choose_and_run(self._operands(x), *choice, self.activation, shared)
        weights, ids = self.gate.choose(x, logits)
        return self.run_locally(x, without_padding(ids, padding), weights, shared), ids

    def run_locally(self, x: Tensor, ids: Tensor, weights: Tensor, add: Tensor | None) -> Tensor:
        """The routed experts' output plus `add`, where all of them are on this rank."""
        experts = self.experts
        if type(experts) is Experts:  # `fused_experts` without its checks, which would slow an eager decode step
            return fused_inference(self._operands(x), weights, ids, self.activation, ids.numel(), ids.numel(), add=add)
        out = experts(x, ids, weights)
        return out if add is None else out.add_(add)

    def _operands(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
        experts = self.experts
        return x, experts.gate_up_proj, experts.down_proj, experts.gate_up_proj_bias, experts.down_proj_bias

    def _chooses_in_gemv(self, logits: Tensor) -> bool:
        gate, experts = self.gate, self.experts
        ranks_by_logit = gate.e_score_correction_bias is None and gate.router.top_groups == gate.router.num_groups
        is_plain = type(experts) is Experts and self.activation.gated
        is_plain = is_plain and experts.gate_up_proj.is_contiguous() and experts.down_proj.is_contiguous()
        return ranks_by_logit and is_plain and suits_choosing(logits, gate.top_k)


def without_padding(ids: Tensor, padding: Tensor | None) -> Tensor:
    return ids if padding is None else ids.masked_fill(padding, -1)


def can_stay_packed(path: str, module: nn.Module) -> bool:
    """Whether a matrix may stay quantised in memory. A router needs exact logits, and MLA absorbs kv_b_proj."""
    is_matrix = isinstance(module, (nn.Linear, nn.Embedding))
    return is_matrix and not isinstance(module, Gate) and not path.endswith("kv_b_proj")


class PackedLinear(nn.Module):
    """A `Linear` that stays quantised. Its `parts` follow each other along the output axis, in any mix of formats."""

    def __init__(self, parts: Sequence[Tensor | QuantizedWeight], bias: nn.Parameter | None) -> None:
        super().__init__()
        self.bias = bias
        self.runs: Any = nn.ModuleList()
        for format, run in groupby(parts, _packing):
            weights: list = list(run)
            self.runs.append(QuantizedLinear(QuantizedWeight.cat(weights)) if format else _plain(torch.cat(weights)))

    def forward(self, x: Tensor, activation: Activation | None = None, wide: bool = False) -> Tensor:
        outs = [multiply(x, run.weight, None, dtype=torch.float32) if wide else run(x) for run in self.runs]
        out = torch.cat(outs, 1) if len(outs) > 1 else outs[0]
        out = out if self.bias is None else out.add_(self.bias)
        return out if activation is None else activation(out)


class PackedEmbedding(nn.Module):
    """`head` multiplies by the same matrix, for a model that ties the two."""

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        super().__init__()
        self.head, self._dtype = PackedLinear([weight], None), dtype

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head.runs[0].weight.select_rows(tokens).dequantize(self._dtype)


def _packing(part: Tensor | QuantizedWeight) -> tuple[str, int] | None:
    """What the parts that one `QuantizedWeight` joins must have in common."""
    return None if isinstance(part, Tensor) else (part.format, part.block_size[1])


def _plain(weight: Tensor) -> Linear:
    layer = Linear(weight.shape[1], len(weight), False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
