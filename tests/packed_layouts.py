"""Quantises the files of a checkpoint as each format's maker lays them out, with no help from the package.

A layout takes a matrix's name and values. It returns the tensors to store, and the fp32 values that they stand for.
"""

import functools
import json
import re
import zlib

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.kernels.quant.cases import e2m1

E4M3 = torch.float8_e4m3fn


def _nearest_e2m1(scaled):
    codes = (scaled[..., None] - e2m1(torch.arange(16))).abs().argmin(-1)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), e2m1(codes)


def _fp8(weight, rows, columns):
    scales = F.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    factors = torch.kron(scales, torch.ones(rows, columns))[: len(weight), : weight.shape[1]]
    values = (weight / factors).to(E4M3)
    return values, scales, values.float() * factors


def block_fp8(name, weight, suffix="_scale_inv"):
    values, scales, wide = _fp8(weight, 128, 128)
    return {name: values, name + suffix: scales}, wide


def tensor_fp8(name, weight):
    values, scales, wide = _fp8(weight, *weight.shape)
    activations = {name.replace(".weight", ".input_scale"): torch.tensor(0.03)}
    return {name: values, f"{name}_scale": scales.reshape(()), **activations}, wide


def channel_fp8(name, weight):
    values, scales, wide = _fp8(weight, 1, weight.shape[1])
    return {name: values, f"{name}_scale": scales}, wide


def mxfp4(name, weight):
    """Of gpt-oss's [E, in, out]."""
    blocks = weight.mT.unflatten(-1, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
    data, values = _nearest_e2m1(blocks / 2 ** exponents[..., None])
    wide = (values * 2 ** exponents[..., None]).flatten(-2).mT
    return {f"{name}_blocks": data, f"{name}_scales": (exponents + 127).byte()}, wide


def nvfp4(name, weight, modelopt=True):
    """No two matrices get the same scale of their own."""
    blocks, own = weight.unflatten(1, (-1, 16)), weight.abs().max() / 6 / (100 + zlib.crc32(name.encode()) % 300)
    scales = (blocks.abs().amax(2) / 6 / own).to(E4M3)
    factors = (scales.float() * own if modelopt else scales.float() / (1 / own))[..., None]
    data, values = _nearest_e2m1(blocks / factors)
    if modelopt:
        tensors = {"weight": data.flatten(1), "weight_scale_2": own, "input_scale": torch.tensor(0.002)}
    else:
        tensors = {"weight_packed": data.flatten(1), "weight_global_scale": 1 / own[None]}
        tensors["input_global_scale"] = torch.tensor([500.0])
    tensors["weight_scale"] = scales
    return {name.removesuffix("weight") + key: each for key, each in tensors.items()}, (values * factors).flatten(1)


def int4(name, weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2) / 7).bfloat16()
    numbers = (groups / scales[..., None]).round()
    words = ((numbers.long() + 8).flatten(1).unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(-1).int()
    tensors = {"packed": words, "scale": scales, "shape": torch.tensor(weight.shape, dtype=torch.int32)}
    return {f"{name}_{key}": each for key, each in tensors.items()}, (numbers * scales[..., None]).flatten(1)


def _group(format, activations=None, **weights):
    return {"format": format, "targets": ["Linear"], "input_activations": activations, "weights": weights}


# Each is a quantization_config, and the layout of the matrices whose names match each pattern.
MODELOPT = (
    {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
    {r"_proj\.weight": nvfp4},
)
_FLOAT8 = {"format": "float-quantized", "num_bits": 8, "type": "float"}
_FLOAT4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
MIXED = (
    {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": {
            "group_0": _group("nvfp4-pack-quantized", _FLOAT4 | {"dynamic": "local"}, **_FLOAT4),
            "group_1": _group(**_FLOAT8, strategy="channel"),
            "group_2": _group(**_FLOAT8, strategy="tensor"),
            "group_3": _group(**_FLOAT8, strategy="block", block_structure=[128, 128]),
            "group_4": _group("pack-quantized", num_bits=4, strategy="group", group_size=32),
        },
    },
    {
        r"experts.*weight": functools.partial(nvfp4, modelopt=False),
        r"q_proj\.weight|lm_head": channel_fp8,
        r"k_proj\.weight": tensor_fp8,
        r"v_proj\.weight": int4,
        r"o_proj\.weight": functools.partial(block_fp8, suffix="_scale"),
    },
)


def quantize_folder(folder, quantization, layouts):
    """In place. Its subfolder `wide` gets the same weights, plain. A text model's config may be the one to say so."""
    settings, tensors, wide = json.loads((folder / "config.json").read_text()), {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        layout = next((layout for pattern, layout in layouts.items() if re.search(pattern, name)), None)
        stored, wide[name] = (
            ({name: tensor.clone()}, tensor.clone()) if layout is None else layout(name, tensor.float())
        )
        tensors |= stored
    (folder / "wide").mkdir()
    (folder / "wide/config.json").write_text(json.dumps(settings))
    owner = settings["text_config"] if settings["model_type"] == "kimi_k25" else settings
    owner["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(settings))
    for path, these in ((folder, tensors), (folder / "wide", wide)):
        save_file(
            {name: each.contiguous() for name, each in these.items()}, path / "model.safetensors", {"format": "pt"}
        )
    return folder
