"""Packed weights: decoding, encoding, cutting and joining."""

import pytest
import torch

from ep_moe.kernels.quant import QuantizedWeight, encode_fp8, encode_q8_0
from ep_moe.kernels.quant import weight as weight_module
from tests.kernels.quant.cases import FORMATS, decode_blocks, normal, random_blocks, random_weight

ONES = torch.ones(576, 256).to(torch.float8_e4m3fn)
SCALES = torch.arange(1.0, 6)[:, None].repeat(1, 2)


def _assert_holds(weight, exact):
    assert weight.shape == exact.shape
    assert torch.equal(weight.dequantize(), exact.float())


@pytest.mark.parametrize("format", FORMATS)
def test_decoding_follows_the_definition_in_any_batches(device, format, monkeypatch):
    monkeypatch.setattr(weight_module, "_BYTES_AT_ONCE", 9000)
    weight, exact = random_weight(format, 3, 37, 512, device=device, block=(16, 48))
    _assert_holds(weight, exact)
    assert torch.equal(weight.dequantize(torch.bfloat16), exact.float().bfloat16())


@pytest.mark.parametrize("format", ["Q8_0", "Q4_K", "Q6_K"])
def test_decoding_equals_the_gguf_packages_at_the_same_size(format):
    gguf = pytest.importorskip("gguf")
    data = random_blocks(format, 2, 37, 768)
    weight = QuantizedWeight.from_gguf(data, format)
    expected = torch.from_numpy(gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[format]))
    assert torch.equal(weight.dequantize(), expected)
    assert weight.nbytes == data.nbytes


def test_q8_0_encoding_equals_the_gguf_packages():
    gguf = pytest.importorskip("gguf")
    weight = normal(2, 300, 96).bfloat16()
    weight[0, 0, :32], weight[0, 1, :4] = 0, torch.tensor([127, 0.5, -2.5, 1.5])
    expected = gguf.quantize(weight.float().numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert torch.equal(encode_q8_0(weight), torch.from_numpy(expected))


def test_q8_0_encoding_is_within_half_a_step(device):
    weight = normal(9, 96, device=device)
    weight[0] = 0
    error = (decode_blocks("Q8_0", encode_q8_0(weight).cpu()) - weight.cpu()).view(9, 3, 32).abs()
    assert (error <= weight.cpu().view(9, 3, 32).abs().amax(2, keepdim=True) * (0.5 / 127 + 2**-11)).all()


@pytest.mark.parametrize("ue8m0", [False, True])
def test_fp8_encoding_scales_each_block_by_its_largest(ue8m0):
    weight = normal(2, 70, 50)
    weight[1, :32, :16], weight[0, 0, 0] = 0, 448
    values, scales = encode_fp8(weight, (32, 16), ue8m0=ue8m0)
    largest = torch.tensor([[[b.abs().max() for b in band.split(16, 1)] for band in m.split(32)] for m in weight])
    expected = (largest / 448).where(largest > 0, 1)
    assert torch.equal(scales, expected.log2().ceil().exp2() if ue8m0 else expected)
    error = QuantizedWeight.from_fp8(values, scales, [32, 16]).dequantize() - weight
    assert (error.abs() <= weight.abs() / 16 + 2**-10).all()


def test_the_last_fp8_block_may_be_partial():
    rows = QuantizedWeight.from_fp8(ONES, SCALES).dequantize()
    assert [rows[row].unique().tolist() for row in (127, 128, 511, slice(512, 576))] == [[1], [2], [4], [5]]
    with pytest.raises(ValueError, match=r"scale_inv.* has shape \[4, 2\], expected \[5, 2\]"):
        QuantizedWeight.from_fp8(ONES, SCALES[:4])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_a_scale_of_one_byte_is_an_exponent(device, dtype):
    exponents = torch.tensor([[127, 128], [120, 1], [254, 126], [130, 0], [127, 127]], dtype=torch.uint8)
    weight = QuantizedWeight.from_fp8(ONES.to(device), exponents.view(dtype).to(device))
    assert torch.equal(weight.dequantize()[::128, ::128].cpu(), (2 ** (exponents.double() - 127)).float())


@pytest.mark.parametrize("format", FORMATS)
def test_rows_and_experts_are_selected_as_copies(device, format):
    weight, exact = random_weight(format, 3, 70, 256, device=device, block=(32, 128))
    index = torch.tensor([69, 0, 33, 33], device=device)
    for rows in (index, [5, 64], [], slice(32, None), slice(8, 67), slice(3, 60, 7), slice(9, 2)):
        _assert_holds(weight.select_rows(rows), exact[:, rows])
    for experts in ([2, 0], [], slice(1, 3), index[1:2]):
        _assert_holds(weight.select_experts(experts), exact[experts])
    for part in (weight.select_experts(slice(0, 1)), weight.select_rows(slice(0, 32))):
        assert part.values.untyped_storage().nbytes() + part.scales.untyped_storage().nbytes() == part.nbytes


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("sizes", "fp8_rows"), [((128, 256, 70), 128), ((192, 192), 64), ((17, 130, 3), 1)])
def test_joined_parts_keep_their_own_scales(format, sizes, fp8_rows):
    parts, exact = zip(*(random_weight(format, n, 256, seed=seed) for seed, n in enumerate(sizes)), strict=True)
    joined, backwards = QuantizedWeight.cat(parts), QuantizedWeight.cat(parts[::-1])
    assert joined.block_size[0] == (fp8_rows if format == "FP8" else 1)
    _assert_holds(joined, torch.cat(exact))
    _assert_holds(QuantizedWeight.stack([joined, backwards]), torch.stack([torch.cat(exact), torch.cat(exact[::-1])]))


def test_bad_input_is_named():
    fp8, gguf, cat = QuantizedWeight.from_fp8, QuantizedWeight.from_gguf, QuantizedWeight.cat
    whole, data = fp8(ONES, SCALES), random_blocks("Q4_K", 4, 256)
    q4_k = gguf(data, "Q4_K")
    for call, message in [
        (lambda: fp8(ONES.float(), SCALES), "weight has dtype torch.float32"),
        (lambda: fp8(ONES[0], SCALES), r"weight has shape \[256\]"),
        (lambda: fp8(ONES, SCALES.int()), "scale_inv has dtype"),
        (lambda: fp8(ONES, SCALES / 0), "scale_inv holds NaN or inf"),
        (lambda: fp8(ONES, torch.full((5, 2), 255, dtype=torch.uint8)), "scale_inv holds NaN"),
        (lambda: fp8(torch.full((576, 256), 0x7F, dtype=torch.uint8).view(ONES.dtype), SCALES), "weight holds NaN"),
        (lambda: fp8(torch.full((576, 256), 0xFF, dtype=torch.uint8).view(ONES.dtype), SCALES), "weight holds NaN"),
        (lambda: fp8(ONES, SCALES, (128,)), r"block_size is \(128,\)"),
        (lambda: fp8(ONES, SCALES, (128, 0)), "block_size is 0"),
        (lambda: gguf(data, "Q5_K"), "format is 'Q5_K'"),
        (lambda: gguf(data[:, :-1], "Q4_K"), "rows of 143 bytes, expected whole Q4_K blocks of 144"),
        (lambda: cat([q4_k, random_weight("Q6_K", 4, 256)[0]]), r"weights\[1\] is Q6_K.*expected Q4_K"),
        (lambda: cat([q4_k, random_weight("Q4_K", 4, 512)[0]]), r"weights\[1\] has shape \[4, 512\]"),
        (lambda: cat([]), "number of weights is 0"),
        (lambda: QuantizedWeight.stack([whole, whole.select_rows([0])]), r"expected \[576, 256\]"),
        (lambda: whole.select_rows([576]), "rows is 576"),
        (lambda: whole.select_rows(torch.tensor([-1])), "rows has an entry outside 0 to 575"),
        (lambda: whole.select_experts([0]), r"expected \[experts, out, in\]"),
        (lambda: whole.dequantize(torch.int8), "dtype is torch.int8"),
        (lambda: encode_q8_0(torch.ones(2, 48)), "rows of 48"),
        (lambda: encode_q8_0(torch.full((2, 32), 1e7)), "scales are fp16"),
        (lambda: encode_fp8(torch.full((2, 2), torch.nan)), "weight holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
