"""Adapters for another base model of the same shape."""

import shutil

import pytest
import torch
import transformers

from ep_moe import add_lora, export_adapters, load_adapters, save_adapters
from ep_moe.training.adapters import adapter_settings
from tests.tiny_models import tiny_model


def _tuned():
    """As after a short full fine-tuning."""
    model = tiny_model("qwen3_moe")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.03 * torch.randn_like(parameter))
    return model


@pytest.mark.parametrize("write", [save_adapters, lambda path, model: export_adapters(model, path)])
def test_our_files_know_their_base_in_any_dtype(tmp_path, write):
    write(path := tmp_path / "adapters", add_lora(tiny_model("qwen3_moe"), 2, targets=["experts", "mlp.gate"]))
    for dtype in (torch.bfloat16, torch.float16):
        assert adapter_settings(load_adapters(path, tiny_model("qwen3_moe").to(dtype)))
    with pytest.raises(ValueError, match=r"trained on other base weights.*check_base=False"):
        load_adapters(path, other := _tuned())
    assert adapter_settings(other) is None
    assert adapter_settings(load_adapters(path, other, check_base=False))


def test_pefts_folder_is_checked_against_the_base_that_it_names(tmp_path, recwarn):
    peft = pytest.importorskip("peft")

    def load(name):
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)

    tiny_model("qwen3_moe").save_pretrained(tmp_path / "base")
    _tuned().save_pretrained(tmp_path / "tuned")
    shutil.copytree(tmp_path / "base", tmp_path / "copy")
    peft.get_peft_model(load("base"), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "peft")
    assert adapter_settings(load_adapters(tmp_path / "peft", load("copy")))
    assert not [each for each in recwarn if "to compare" in str(each.message)]
    with pytest.raises(ValueError, match=r"other base weights \('.*base'\)"):
        load_adapters(tmp_path / "peft", load("tuned"))
    shutil.rmtree(tmp_path / "base")
    with pytest.warns(UserWarning, match=r"is for '.*base', which is not here to compare with '.*copy'"):
        load_adapters(tmp_path / "peft", load("copy"))
