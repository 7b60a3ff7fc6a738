"""MXFP4, NVFP4, INT4 and mixed-precision safetensors in the Engine, against transformers on a widened copy."""

import pytest
import torch
import transformers

from ep_moe import Engine
from ep_moe.hf.packed_slices import PackedSlice
from ep_moe.models.loading import loader
from tests.models.test_quantized import assert_runs_as
from tests.models.tiny import engine_of, model_of
from tests.packed_layouts import MIXED, MODELOPT, int4, mxfp4, quantize_folder
from tests.training.export.folders import settings, stored
from tests.training.quantized_checkpoints import INT4, MXFP4, write

pytestmark = pytest.mark.usefixtures("poisoned")
_SIZES = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
_QWEN = {"moe_intermediate_size": 32, "head_dim": 16, "mlp_only_layers": [0]}
KINDS = {
    "modelopt": ("qwen3_moe", _QWEN, MODELOPT),
    "mixed": ("qwen3_moe", _QWEN, MIXED),
    "int4": ("qwen3_moe", _QWEN, (INT4, {r"experts.*weight": int4})),
    "mxfp4": ("gpt_oss", {"layer_types": ["sliding_attention", "full_attention"]}, (MXFP4, {r"experts.*proj$": mxfp4})),
}


def save_packed(folder, kind):
    family, sizes, quantization = KINDS[kind]
    model_of(family, **_SIZES | sizes).save_pretrained(folder)
    return quantize_folder(folder, *quantization)


def widened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "wide", experts_implementation="eager")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: save_packed(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


def _changed(source, folder, changes):
    tensors = {name: each for name, each in (stored(source) | changes).items() if each is not None}
    return write(folder, tensors, settings(source))


def test_every_layout_of_compressed_tensors_in_one_model(folders, device):
    engine, model = engine_of(folders["mixed"], device), widened(folders["mixed"])
    assert_runs_as(engine, model)
    layer = engine._model.layers[1]
    assert layer.mlp.experts.down_proj.format == "NVFP4"
    assert [run.weight.format for run in layer.self_attn.qkv_proj.runs] == ["FP8", "INT4"]
    with pytest.raises(ValueError, match=r"the Engine's layers\.0\.self_attn\.qkv_proj is quantised"):
        engine.update_weights(pair for pair in model.named_parameters() if "self_attn" in pair[0])


def test_scales_of_the_kv_cache_and_skipped_tensors_of_any_format_have_no_effect(folders, tmp_path, monkeypatch):
    extra = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(0.1), "mtp.fc.weight_scale_inv": torch.ones(1, 1)}
    load = loader.load

    def skipping(model, *rest):
        model.unused = [r"^mtp\."]
        load(model, *rest)

    monkeypatch.setattr("ep_moe.engine.build.load", skipping)
    assert_runs_as(engine_of(_changed(folders["modelopt"], tmp_path, extra), "cpu"), widened(folders["modelopt"]))


_UP, _FUSED = "model.layers.1.mlp.experts.7.up_proj.weight", "model.layers.1.mlp.experts.down_proj"
_Q = "model.layers.1.self_attn.q_proj.weight"


def _e4m3(*shape):
    return torch.ones(shape).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("int4", {f"{_UP}_shape": torch.tensor([64, 32])}, rf"{_UP}_shape holds \[64, 32\], expected \[32, 64\]"),
        ("int4", {f"{_UP}_shape": None}, f"lacks {_UP}_shape"),
        ("int4", {f"{_UP}_scale": torch.ones(32, 1)}, rf"{_UP}_scale has shape \[32, 1\], expected \[32, 2\]"),
        ("int4", {f"{_UP}_zero_point": torch.ones(4, 2).int()}, f"{_UP}_zero_point, which belongs to no weight"),
        ("modelopt", {f"{_UP}_scale": _e4m3(32, 2)}, rf"{_UP}_scale has shape \[32, 2\], expected \[32, 4\]"),
        ("modelopt", {f"{_UP}_scale": torch.ones(32, 4)}, f"{_UP}_scale has dtype F32"),
        ("modelopt", {f"{_UP}_scale_2": torch.ones(2)}, rf"{_UP}_scale_2 has shape \[2\], expected \[\] or \[1\]"),
        ("modelopt", {f"{_UP}_scale_2": None}, f"lacks {_UP}_scale_2"),
        ("modelopt", {_UP: torch.ones(32, 24).byte()}, rf"{_UP} is NVFP4 of shape \[32, 24\]"),
        ("modelopt", {_UP.replace("weight", "pre_quant_scale"): torch.ones(64)}, "pre_quant_scale, which belongs"),
        ("mixed", {f"{_UP}_global_scale": None}, f"lacks {_UP}_global_scale"),
        ("mixed", {f"{_Q}_scale": torch.ones(1, 64)}, rf"{_Q}_scale has shape \[1, 64\], expected \[64, 1\] or"),
        ("mxfp4", {f"{_FUSED}_scales": torch.ones(8, 64, 2).byte()}, f"{_FUSED}_scales has shape"),
    ],
)
def test_a_wrong_tensor_is_named_before_any_weight_is_read(folders, tmp_path, monkeypatch, kind, changes, cause):
    monkeypatch.setattr(PackedSlice, "packed", lambda *_: pytest.fail("a packed weight was read"))
    monkeypatch.setattr(loader, "allocate", lambda *_: pytest.fail("a plain weight was read"))
    with pytest.raises(ValueError, match=f"in '{tmp_path}', .*{cause}"):
        Engine.from_pretrained(_changed(folders[kind], tmp_path, changes))


def test_experts_whose_blocks_lie_along_the_wrong_axis_are_refused(folders, tmp_path):
    tensors = stored(folders["mxfp4"] / "wide") | {_FUSED: _e4m3(8, 32, 64), f"{_FUSED}_scale_inv": torch.ones(8, 1, 1)}
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    with pytest.raises(ValueError, match=f"{_FUSED} is FP8, packed along the wrong axis"):
        Engine.from_pretrained(write(tmp_path, tensors, settings(folders["mxfp4"]) | fp8))
