"""Each format's decoding against its maker's own, on random blocks, and what the constructors refuse."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from ep_moe.kernels.quant import QuantizedWeight, encode_fp8, encode_nf4
from ep_moe.kernels.quant import weight as weight_module
from tests.kernels.quant.cases import normal, random_weight


def _bytes(*shape, below=256):
    return torch.randint(below, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def _e4m3(*shape, below=127):
    return _bytes(*shape, below=below).view(torch.float8_e4m3fn)


@pytest.mark.parametrize("groups", [3, 6, 8])
def test_mxfp4_equals_transformers(groups):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = _bytes(3, 100, groups, 16), _bytes(3, 100, groups, below=253)
    for dtype in (torch.float32, torch.bfloat16):
        expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype).mT
        assert torch.equal(QuantizedWeight.from_mxfp4(blocks, scales).dequantize(dtype), expected)


def test_nvfp4_equals_what_modelopt_decoded():
    """The file holds `NVFP4QTensor.quantize` of a matrix, and its `dequantize` in fp32, by nvidia-modelopt 0.49."""
    stored = load_file(Path(__file__).with_name("modelopt-nvfp4.safetensors"))
    weight = QuantizedWeight.from_nvfp4(stored["weight"], stored["weight_scale"], stored["weight_scale_2"])
    assert torch.equal(weight.dequantize(), stored["decoded"])


def test_fp8_equals_transformers():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    values, scales = (64 * normal(256, 384)).to(torch.float8_e4m3fn), normal(2, 3).abs()
    (expected,) = Fp8Dequantize(None).convert({"up.weight": [values], "up.weight_scale_inv": [scales]})["up.weight"]
    assert torch.equal(QuantizedWeight.from_fp8(values, scales).dequantize(expected.dtype), expected)


@pytest.mark.parametrize(
    ("columns", "group", "dtype"), [(96, 32, torch.bfloat16), (256, 128, torch.float16), (192, 192, torch.float32)]
)
def test_int4_equals_compressed_tensors(columns, group, dtype):
    compressors = pytest.importorskip("compressed_tensors.compressors")
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    strategy = {"strategy": "channel"} if group == columns else {"strategy": "group", "group_size": group}
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, symmetric=True, **strategy))
    stored = {
        "weight_packed": _bytes(37, columns // 2).view(torch.int32),
        "weight_scale": normal(37, columns // group, dtype=dtype),
        "weight_shape": torch.tensor([37, columns]),
    }
    weight = QuantizedWeight.from_int4(*stored.values())
    assert torch.equal(
        weight.dequantize(dtype), compressors.PackedQuantizationCompressor.decompress(stored, scheme)["weight"]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_equals_bitsandbytes(dtype, monkeypatch):
    bnb = pytest.importorskip("bitsandbytes.functional")
    monkeypatch.setattr(weight_module, "_BYTES_AT_ONCE", 9000)
    weight = normal(3, 192, 400, dtype=dtype).mT
    weight[0, 0, :64] = 0
    with torch.compiler.set_stance("force_eager"):
        packed, state = bnb.quantize_4bit(weight.flatten(0, 1), blocksize=64, quant_type="nf4")
        expected = bnb.dequantize_4bit(packed, state).view(weight.shape)
    for source in (weight, weight.contiguous()):
        assert torch.equal(encode_nf4(source).dequantize(dtype), expected)
    assert encode_nf4(weight).nbytes == packed.nbytes + state.absmax.nbytes


def test_meta_tensors_give_the_shapes_of_real_ones():
    for build, tensors in [
        (QuantizedWeight.from_mxfp4, (_bytes(2, 5, 3, 16), _bytes(2, 5, 3, below=200))),
        (lambda *parts: QuantizedWeight.from_int4(*parts, (5, 64)), (_bytes(2, 5, 8).int(), normal(2, 5, 2))),
        (QuantizedWeight.from_nvfp4, (_bytes(2, 5, 48), _e4m3(2, 5, 6), normal(2))),
        (encode_nf4, (normal(2, 5, 64),)),
        (lambda weight: QuantizedWeight.from_fp8(*encode_fp8(weight)), (normal(2, 5, 64),)),
    ]:
        real, meta = build(*tensors), build(*(tensor.to("meta") for tensor in tensors))
        assert (meta.values.shape, meta.scales.shape) == (real.values.shape, real.scales.shape)
        assert QuantizedWeight.cat([meta, meta]).select_experts([1]).dequantize().shape == (1, 10, real.shape[2])


def test_bad_input_is_named():
    mxfp4, int4 = QuantizedWeight.from_mxfp4, QuantizedWeight.from_int4
    blocks, exponents, words, scales = _bytes(2, 5, 3, 16), _bytes(2, 5, 3, below=200), _bytes(5, 8).int(), normal(5, 2)
    nvfp4, codes, one = QuantizedWeight.from_nvfp4, _bytes(5, 32), torch.tensor(1.0)
    for call, message in [
        (lambda: nvfp4(codes[:, :24], _e4m3(5, 3), one), "in a multiple of 32"),
        (lambda: nvfp4(codes, _e4m3(5, 2), one), r"weight_scale, for a weight \[5, 32\], has shape \[5, 2\]"),
        (lambda: nvfp4(codes, _bytes(5, 4), one), "weight_scale has dtype"),
        (lambda: nvfp4(codes, _e4m3(5, 4, below=256), one), "weight_scale holds NaN or a negative"),
        (lambda: nvfp4(codes, _e4m3(5, 4), normal(5)), r"weight_scale_2 has shape \[5\]"),
        (lambda: nvfp4(codes, _e4m3(5, 4), one / 0), "weight_scale_2 holds NaN"),
        (lambda: mxfp4(blocks, exponents[..., :2]), r"blocks, for scales \[2, 5, 2\], has shape \[2, 5, 3, 16\]"),
        (lambda: mxfp4(blocks.int(), exponents), "blocks has dtype"),
        (lambda: mxfp4(blocks, exponents.float()), "scales has dtype"),
        (lambda: mxfp4(blocks, exponents | 255), "scales holds 255"),
        (lambda: int4(words, scales, (5, 32)), r"shape is \[5, 32\] and weight_packed \[5, 8\]"),
        (lambda: int4(words[:, :6], scales, (5, 48)), "in a multiple of 32"),
        (lambda: int4(words.long(), scales, (5, 64)), "weight_packed has dtype"),
        (lambda: int4(words, scales[:4], (5, 64)), r"weight_scale has shape \[4, 2\]"),
        (lambda: int4(words, normal(5, 4), (5, 64)), r"weight_scale has shape \[5, 4\], expected to cut rows of 64"),
        (lambda: int4(words, scales / 0, (5, 64)), "weight_scale holds NaN"),
        (lambda: QuantizedWeight.cat([int4(words, scales, (5, 64)), random_weight("INT4", 5, 64)[0]]), "bf16 scales"),
        (lambda: encode_nf4(normal(2, 96)), "rows of 96, expected a multiple of 64"),
        (lambda: encode_nf4(normal(2, 64).log()), "weight holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
