import pytest

from ep_moe.hf.quantization import quantization_of
from tests.tiny_models import tiny_config
from tests.training.quantized_checkpoints import FP8, INT4, INT4_WEIGHTS


def int4(group=None, **weights):
    return INT4 | {"config_groups": {"group_0": {"weights": INT4_WEIGHTS | weights, **(group or {})}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method is 'gptq'"),
        ({"quant_method": "awq"}, "quant_method is 'awq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_method is 'modelopt'"),
        ({"load_in_4bit": True}, "quant_method is None"),
        (FP8 | {"weight_block_size": None}, "weight_block_size is None"),
        (FP8 | {"weight_block_size": [128, 0]}, r"weight_block_size is \[128, 0\]"),
        (FP8 | {"activation_scheme": "static"}, "activation_scheme is 'static'"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (INT4 | {"format": "nvfp4-pack-quantized"}, "format is 'nvfp4-pack-quantized'"),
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
    assert quantization_of(tiny_config("qwen3_moe", quantization_config=int4(actorder=order))) == ("INT4", (1, 32))
