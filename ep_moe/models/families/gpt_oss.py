"""gpt-oss: attention sinks, a sliding window in every other layer, biases throughout, and a clamped activation."""

from typing import Any

from ep_moe.kernels.common.activations import Activation
from ep_moe.models.attention import GQA
from ep_moe.models.decoder import Decoder
from ep_moe.models.layers import Gate, SparseMLP
from ep_moe.models.settings import require_defaults, window_of
from ep_moe.moe.router import RouterConfig


def build(config: Any) -> Decoder:
    require_defaults(config, swiglu_alpha=1.702)
    if not hasattr(type(config), "swiglu_limit"):  # older releases of transformers do not read it
        require_defaults(config, swiglu_limit=7.0)
    activation = Activation("gpt_oss", float(getattr(config, "swiglu_limit", 7.0)))  # whatever hidden_act says

    def block(layer: int) -> tuple[GQA, SparseMLP]:
        attention = GQA(config, bias=config.attention_bias, window=window_of(config, layer), sinks=True)
        gate = Gate(config, config.num_local_experts, RouterConfig(), bias=True)
        return attention, SparseMLP(
            config, gate, config.intermediate_size, activation=activation, bias=True, transposed=True
        )

    blocks = [block(layer) for layer in range(config.num_hidden_layers)]
    return Decoder(config, blocks, renames={r"\.router\.": ".gate."})
