"""Kimi K2.5's text model, which is DeepSeek-V3."""

from typing import Any

from ep_moe.models.decoder import Decoder
from ep_moe.models.families.deepseek import draft_layers, latent_blocks
from ep_moe.models.settings import require, require_defaults, rope_of, text_config_of

_RENAMES = {
    r"^language_model\.": "",  # as published
    r"^model\.language_model\.": "model.",  # in transformers' model
    r"^model\.blocks\.": "model.layers.",  # save_pretrained gives the layers the name of the vision tower's
}


def build(whole: Any) -> Decoder:
    config = text_config_of(whole)
    require("text_config's model_type", config.model_type, "kimi_k2", "deepseek_v3")
    require_defaults(config, moe_layer_freq=1)
    blocks = latent_blocks(config, rope_of(config, interleaved=config.rope_interleave))
    unused = [*draft_layers(config), r"^(model\.)?(vision_tower|mm_projector)\."]
    return Decoder(config, blocks, renames=_RENAMES, unused=unused)
