"""Random packed weights with their fp64 values, decoded from the formats' definitions, and seeded experts."""

import torch
import torch.nn.functional as F

from ep_moe.kernels.quant import QuantizedWeight, encode_nf4, quantized_experts
from ep_moe.kernels.quant.four_bit import NF4
from tests.oracles import assert_near, experts_loop

FORMATS = ["FP8", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "NVFP4", "INT4", "NF4"]

# Weights and bytes of a block, and for each fp16 field its place and a size that gives weights of about 1.
_BLOCKS = {
    "Q8_0": (32, 34, {0: 1 / 74}),
    "Q4_K": (256, 144, {0: 1 / 260, 1: 7.5 / 260}),
    "Q6_K": (256, 210, {104: 1 / 1370}),
}


def random_blocks(format, *shape, seed=0):
    """Rows as GGUF stores them."""
    generator, (weights, size, fields) = torch.Generator().manual_seed(seed), _BLOCKS[format]
    blocks = torch.randint(256, (*shape[:-1], shape[-1] // weights, size), dtype=torch.uint8, generator=generator)
    for place, typical in fields.items():
        factors = torch.randn(blocks.shape[:-1], generator=generator)
        blocks.view(torch.float16)[..., place] = factors * typical * shape[-1] ** -0.5
    return blocks.flatten(-2)


def decode_blocks(format, data):
    blocks = data.unflatten(-1, (-1, _BLOCKS[format][1]))
    halves, signed, byte = blocks.view(torch.float16).double(), blocks.view(torch.int8), blocks.long()
    if format == "Q8_0":
        return (halves[..., :1] * signed[..., 2:]).flatten(-2)
    k = torch.arange(256)
    if format == "Q6_K":
        low = byte[..., k // 128 * 64 + k % 64] // 16 ** (k // 64 % 2) % 16
        high = byte[..., 128 + k // 128 * 32 + k % 32] // 4 ** (k // 32 % 4) % 4
        return (halves[..., 104:] * signed[..., 192 + k // 16] * (low + 16 * high - 32)).flatten(-2)
    s, j = byte[..., 4:16], k // 32
    scale = torch.where(j < 4, s[..., j] % 64, s[..., j + 4] % 16 + 16 * (s[..., j - 4] // 64))
    minimum = torch.where(j < 4, s[..., j + 4] % 64, s[..., j + 4] // 16 + 16 * (s[..., j] // 64))
    q = byte[..., 16 + 32 * (j // 2) + k % 32] // 16 ** (j % 2) % 16
    return (halves[..., :1] * scale * q - halves[..., 1:2] * minimum).flatten(-2)


def e2m1(codes):
    power, fraction = codes // 2 % 4, codes % 2 / 2
    return (1 - 2 * (codes // 8)) * torch.where(power == 0, fraction, (1 + fraction) * 2.0 ** (power - 1))


def _random_four_bit(format, shape, device, seed, group, scale_dtype):
    generator, group = torch.Generator().manual_seed(seed), {"MXFP4": 32, "NVFP4": 16, "NF4": 64}.get(format, group)
    codes = torch.randint(16, (*shape[:-1], shape[-1] // group, group), generator=generator)
    scales = (0.2 + torch.rand(codes.shape[:-1], generator=generator)) * shape[-1] ** -0.5
    data = (codes[..., ::2] + 16 * codes[..., 1::2]).to(device, torch.uint8)
    if format == "MXFP4":
        values, exponents = e2m1(codes), (scales / 2).log2().round()
        weight, scales = QuantizedWeight.from_mxfp4(data, (exponents + 127).to(device, torch.uint8)), 2**exponents
    elif format == "NVFP4":  # each matrix has a scale of its own. Its product with a block's is rounded to fp32.
        of_matrix = (1 + torch.rand(shape[:-2], generator=generator)) * shape[-1] ** -0.5 / 700
        of_blocks = (scales / 2 / of_matrix[..., None, None]).to(torch.float8_e4m3fn)
        weight = QuantizedWeight.from_nvfp4(data.flatten(-2), of_blocks.to(device), of_matrix.to(device))
        values, scales = e2m1(codes), of_blocks.float() * of_matrix[..., None, None]
    elif format == "INT4":
        values, scales = codes - 8, (scales / 4).to(scale_dtype)
        weight = QuantizedWeight.from_int4(data.flatten(-2).view(torch.int32), scales.to(device), shape)
    else:  # the levels are checked against bitsandbytes' in test_makers.py
        codes[..., 5] = 15
        values, scales = torch.tensor(NF4)[codes], 2 * scales
        weight = encode_nf4((values * scales[..., None]).flatten(-2).to(device))
    return weight, (values.double() * scales[..., None]).flatten(-2).to(device)


def random_weight(format, *shape, device="cpu", block=(128, 128), seed=0, group=32, scale_dtype=torch.bfloat16):
    """A packed weight, and its values in fp64. `block` is for FP8, `group` and `scale_dtype` are for INT4."""
    if format in ("MXFP4", "NVFP4", "INT4", "NF4"):
        return _random_four_bit(format, shape, device, seed, group, scale_dtype)
    if format != "FP8":
        data = random_blocks(format, *shape, seed=seed)
        return QuantizedWeight.from_gguf(data.to(device), format), decode_blocks(format, data).to(device)
    generator = torch.Generator().manual_seed(seed)
    values = (64 * torch.randn(shape, generator=generator)).to(torch.float8_e4m3fn)
    row, column = torch.arange(shape[-2]) // block[0], torch.arange(shape[-1]) // block[1]
    scales = (0.2 + torch.rand(*shape[:-2], row[-1] + 1, column[-1] + 1, generator=generator)) / 48 * shape[-1] ** -0.5
    exact = values.double() * scales[..., row[:, None], column]
    return QuantizedWeight.from_fp8(values.to(device), scales.to(device), block), exact.to(device)


def normal(*shape, device="cpu", dtype=torch.float32, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def rounded_to_fp8(x):
    """With an fp32 scale for each row and 128 channels."""
    groups = F.pad(x.float(), (0, -x.shape[1] % 128)).unflatten(1, (-1, 128)).cpu()
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-20) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(1)[:, : x.shape[1]].to(x.device)


def experts_case(formats, tokens, hidden, width, experts, top_k, device, dtype=torch.float32, gated=True, bias=False):
    """The operator's arguments, and the same in fp64. Gate and up are encoded apart, and some ids are out of range."""
    first = [random_weight(formats[0], experts, width, hidden, device=device, seed=seed) for seed in range(1 + gated)]
    down, exact_down = random_weight(formats[1], experts, hidden, width, device=device, seed=2)
    ids = normal(tokens, experts, seed=3).topk(top_k).indices
    ids[2::5, 0], ids[3::7, -1] = -1, experts
    case = {
        "x": normal(tokens, hidden, device=device, dtype=dtype),
        "ids": ids.to(device),
        "weights": normal(tokens, top_k, device=device, seed=4).abs(),
    }
    if bias:
        case["gate_up_bias"] = normal(experts, (1 + gated) * width, device=device, dtype=dtype, seed=5)
        case["down_bias"] = normal(experts, hidden, device=device, dtype=dtype, seed=6)
    exact = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in case.items()}
    case |= {"gate_up_proj": QuantizedWeight.cat([packed for packed, _ in first]), "down_proj": down}
    return case, exact | {"gate_up_proj": torch.cat([values for _, values in first], 1), "down_proj": exact_down}


def check_experts(case, exact, **activation):
    out = quantized_experts(**case, **activation, fp8_activations=False)
    assert out.dtype == case["x"].dtype
    assert_near(out, experts_loop(**exact, **activation))
    return out
