"""Checkpoints to export from, and what tests read back."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.families import tiny_family_config
from tests.tiny_models import randomize

PROCESSOR = '{"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}'


def stored(folder):
    return {key: tensor.clone() for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def settings(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def rewrite(folder, changes):
    """Adds or replaces tensors in a checkpoint of one file."""
    save_file(stored(folder) | changes, folder / "model.safetensors", {"format": "pt"})


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(actual[key].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), key


def share_kept(before, exact, after):
    """The change from `before` to `after`, projected on that to `exact`."""
    true, got = (torch.cat([(to[key].double() - before[key]).flatten() for key in exact]) for to in (exact, after))
    return (true @ got / (true @ true)).item()


def save_multimodal(folder, seed=0):
    """As Qwen3.5 is published: a vision tower, fused experts, a layer that predicts more tokens, and some fp32."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    text = tiny_family_config("qwen3_5_moe").get_text_config().to_dict() | {"vocab_size": 257}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text, vision_config=vision | {"patch_size": 2, "num_position_embeddings": 4}
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    randomize(model, seed).save_pretrained(folder, save_original_format=False)
    generator = torch.Generator().manual_seed(seed)
    more = {
        f"mtp.layers.0.mlp.experts.{expert}.{name}_proj.weight": torch.randn(4, 4, generator=generator).bfloat16()
        for expert in range(2)
        for name in ("gate", "up", "down")
    }
    rewrite(folder, more | {"model.language_model.layers.0.linear_attn.A_log": torch.rand(2, generator=generator)})
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return folder
