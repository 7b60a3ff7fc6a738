"""MiniMax-M2: queries and keys are normalised over all heads together, RoPE is partial, and routing is by sigmoid."""

from typing import Any

from ep_moe.hf.configs import with_partial_rope
from ep_moe.models.attention import GQA
from ep_moe.models.decoder import Decoder
from ep_moe.models.families import mixtral
from ep_moe.models.families.deepseek import draft_layers
from ep_moe.models.layers import Gate, SparseMLP
from ep_moe.models.settings import require, require_defaults
from ep_moe.moe.router import RouterConfig

_RENAMES = mixtral.RENAMES | {r"\.mlp\.e_score_": ".mlp.gate.e_score_"}


def build(published: Any) -> Decoder:
    config = with_partial_rope(published)
    require_defaults(config, use_qk_norm=True, qk_norm_type="per_layer", sliding_window=None)
    require_defaults(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    for kind in getattr(config, "attn_type_list", ()):
        require("an entry of attn_type_list", kind, 1)  # 0 is linear attention

    def mlp() -> SparseMLP:
        gate = Gate(config, config.num_local_experts, RouterConfig("sigmoid"), selection_bias=True)
        return SparseMLP(config, gate, config.intermediate_size)

    blocks = [(GQA(config, qk_norm="joint", partial_rope=True), mlp()) for _ in range(config.num_hidden_layers)]
    return Decoder(config, blocks, renames=_RENAMES, unused=draft_layers(config, "num_mtp_modules"))
