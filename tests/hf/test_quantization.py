import pytest
import torch

from ep_moe.hf.files import stored_tensors
from ep_moe.hf.packed_slices import plain_slices
from ep_moe.hf.quantization import quantization_of
from tests.kernels.quant.cases import normal
from tests.packed_layouts import MODELOPT
from tests.tiny_models import tiny_config
from tests.training.quantized_checkpoints import FP8, INT4, INT4_WEIGHTS, write


def int4(group=None, **weights):
    return INT4 | {"config_groups": {"group_0": {"weights": INT4_WEIGHTS | weights, **(group or {})}}}


def mixed(layer):
    return MODELOPT[0] | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": layer}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method is 'gptq'"),
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        (MODELOPT[0] | {"group_size": 32}, "group_size is 32"),
        (MODELOPT[0] | {"quant_algo": "MIXED_PRECISION"}, "no quantized_layers"),
        (mixed({"quant_algo": "MXFP8"}), r"quantized_layers\.lm_head\.quant_algo is 'MXFP8'"),
        (mixed("FP8"), r"quantized_layers\.lm_head is 'FP8', expected a table"),
        (INT4 | {"format": "mixed-precision"}, r"group_0\.format is None"),
        (INT4 | {"format": "mxfp4-pack-quantized"}, "format is 'mxfp4-pack-quantized'"),
        ({"load_in_4bit": True}, "quant_method is None"),
        (FP8 | {"weight_block_size": None}, "weight_block_size is None"),
        (FP8 | {"weight_block_size": [128, 0]}, r"weight_block_size is \[128, 0\]"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme is 'static'"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (INT4 | {"format": "nvfp4-pack-quantized"}, "type is 'int'"),
        (INT4 | {"transform_config": {"config_groups": {}}}, "transform_config is"),
        (INT4 | {"config_groups": None}, "no config_groups"),
        (int4(symmetric=False), r"group_0\.weights\.symmetric is False"),
        (int4(actorder="group"), "actorder is 'group'"),
        (int4(num_bits=8), "num_bits is 8"),
        (int4(group_size=16), "group_size is 16"),
        (int4({"input_activations": {"num_bits": 8}}), "input_activations is"),
    ],
)
def test_an_unknown_quantisation_is_refused_by_its_setting(settings, message):
    with pytest.raises(ValueError, match=message):
        quantization_of(tiny_config("qwen3_moe", quantization_config=settings))


@pytest.mark.parametrize("order", ["weight", "static"])
def test_an_order_that_only_calibration_used_is_accepted(order):
    assert quantization_of(tiny_config("qwen3_moe", quantization_config=int4(actorder=order))).format == "INT4"


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_wrote_widens_to_what_it_decodes(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme, weight = preset_name_to_scheme(preset, ["Linear"]), normal(256, 384)
    format = "float-quantized" if "FP8" in preset else "nvfp4-pack-quantized"
    grid = {"FP8": (1,), "FP8_DYNAMIC": (256, 1), "FP8_BLOCK": (2, 3)}.get(preset, (256, 24))
    scales = {"weight_scale": (1 + normal(*grid).abs()) / (128 if "FP8" in preset else 1 / 32)}
    scales |= {} if "FP8" in preset else {"weight_global_scale": torch.tensor([77.7])}
    compressor = BaseCompressor.get_value_from_registry(format)
    tensors = compressor.compress({"weight": weight, **scales}, scheme)
    settings = INT4 | {"format": format, "config_groups": {"group_0": scheme.model_dump(mode="json")}}
    write(tmp_path, {f"up.{name}": tensor for name, tensor in tensors.items()}, {})
    with stored_tensors(str(tmp_path)) as stored:
        plain = plain_slices(stored, quantization_of(tiny_config("qwen3_moe", quantization_config=settings)))
        expected = compressor.decompress(tensors, scheme)["weight"]
        assert torch.equal(plain["up.weight"].packed(weight.device).dequantize(expected.dtype), expected)
