"""Small checkpoints with the tensor names and the `quantization_config` of published ones, and their stock loading."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from tests.packed_layouts import MODELOPT, int4, quantize_folder
from tests.tiny_models import byte_tokenizer, randomize, tiny_config, tiny_model
from tests.training.export.folders import settings, stored

SIZES = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
INT4_WEIGHTS = {
    "num_bits": 4,
    "type": "int",
    "symmetric": True,
    "strategy": "group",
    "group_size": 32,
    "actorder": None,
}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "input_activations": None, "weights": INT4_WEIGHTS}},
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    "kv_cache_scheme": None,
}
_MORE = {
    "granitemoe": {"attention_multiplier": 0.05},  # or the softmax saturates, and its gradient is rounding noise
    "minimax_m2": {"num_local_experts": 8, "head_dim": 16},
    "glm4_moe": {"n_routed_experts": 8, "head_dim": 16},
}


def write(folder, tensors, config):
    save_file({key: t.contiguous() for key, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_plain(folder, family="qwen3_moe", **overrides):
    tiny_model(family, **SIZES | _MORE.get(family, {}) | overrides).bfloat16().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def save_fp8(folder, family="qwen3_moe", **overrides):
    """Every projection is FP8, attention's too."""
    tensors = stored(save_plain(folder, family, **overrides))
    for key in [
        key for key in tensors if key.endswith(("proj.weight", "mqa.weight", "w1.weight", "w2.weight", "w3.weight"))
    ]:
        rows, columns = tensors[key].shape
        scales = F.max_pool2d(tensors[key].float().abs()[None], 128, ceil_mode=True)[0] / 448
        factors = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        tensors[key], tensors[f"{key}_scale_inv"] = (tensors[key] / factors).to(torch.float8_e4m3fn), scales
    return write(folder, tensors, settings(folder) | {"quantization_config": FP8})


def save_mxfp4(folder):
    tensors, generator = stored(save_plain(folder, "gpt_oss")), torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        grid = experts, outputs, inputs // 32
        tensors[f"{key}_blocks"] = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(119, 123, grid, generator=generator, dtype=torch.uint8)
    config = settings(folder) | {"quantization_config": MXFP4}
    del config["dtype"]  # as published
    return write(folder, tensors, config)


def save_int4(folder):
    """Kimi K2.5: a vision tower, and the settings in the text model's config. Packed by compressed-tensors."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    vision = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(
        "kimi_k25",
        text_config=tiny_config("deepseek_v3", **SIZES).to_dict(),
        vision_config=vision | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    randomize(model).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    tensors = {  # transformers saves these three under other names than the published ones
        key.replace("model.blocks", "model.layers").replace("encoder.patch", "patch").replace("model.mm_", "mm_"): t
        for key, t in stored(folder).items()
    }
    scheme = QuantizationScheme(**INT4["config_groups"]["group_0"])
    for key in [key for key in tensors if ".experts." in key]:
        weight = tensors.pop(key)
        # Of four significant bits, so that bf16, in which compressed-tensors decodes, holds each product exactly.
        scale = (weight.unflatten(1, (-1, 32)).abs().amax(-1) / 7).to(torch.float8_e4m3fn).bfloat16()
        compressor = BaseCompressor.get_value_from_registry("pack-quantized")
        packed = compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
        tensors |= {key.removesuffix("weight") + name: tensor for name, tensor in packed.items()}
    config = settings(folder)
    config["text_config"] |= {"quantization_config": INT4, "model_type": "kimi_k2"}
    return write(folder, tensors, config)


def save_int4_by_hand(folder):
    """For a machine without compressed-tensors. Its subfolder `wide` holds the same weights, plain."""
    return quantize_folder(save_plain(folder), INT4, {r"\.experts\.": int4})


def save_nvfp4(folder):
    return quantize_folder(save_plain(folder), *MODELOPT)


def stock_dequantized(folder, dtype=torch.float32):
    config = settings(folder)
    if (folder / "wide").is_dir():
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder / "wide", dtype=dtype, experts_implementation="eager"
        )
    if "text_config" in config:
        given = transformers.CompressedTensorsConfig(**INT4 | {"run_compressed": False})
        return transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, quantization_config=given, experts_implementation="eager"
        ).to(dtype)
    is_fp8 = config["quantization_config"]["quant_method"] == "fp8"
    given = (transformers.FineGrainedFP8Config if is_fp8 else transformers.Mxfp4Config)(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=given, experts_implementation="eager"
    ).to(dtype)
