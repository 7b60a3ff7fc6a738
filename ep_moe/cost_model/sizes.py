"""The sizes of a model that memory, traffic and time depend on."""

from typing import NamedTuple

from torch import nn

from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import Choice, Gate, SparseMLP


class Sizes(NamedTuple):
    hidden: int
    width: int
    experts: int
    top_k: int
    choice: Choice = Choice()
    shared_width: int = 0
    routed_layers: int = 1
    packable_weights: int = 0  # beside the routed experts: those that a quantised checkpoint packs
    plain_weights: int = 0


def sizes_of(model: Decoder) -> Sizes:
    """The model may be on the meta device. In every family, the routed layers are alike."""
    mlp = next(module for module in model.modules() if isinstance(module, SparseMLP))
    experts = mlp.experts
    packable = sum(
        module.weight.numel()
        for path, module in model.layers.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, Gate) and not path.endswith("kv_b_proj")
    )
    routed = model.routed_layers * sum(weight.numel() for weight in experts.parameters())
    return Sizes(
        experts.hidden_size,
        experts.intermediate_size,
        experts.num_experts,
        mlp.gate.top_k,
        mlp.gate.choice,
        shared_width=0 if mlp.shared_experts is None else mlp.shared_experts.down_proj.in_features,
        routed_layers=model.routed_layers,
        packable_weights=packable,
        plain_weights=sum(weight.numel() for weight in model.state_dict().values()) - routed - packable,
    )
